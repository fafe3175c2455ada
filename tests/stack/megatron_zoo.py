"""Every family that Megatron-Bridge and transformers share, tiny: MegatronSource against the checkpoint it loaded.

    python -m tests.stack.megatron_zoo [MODEL_TYPE ...]

prints one line for each: equal, refused, WRONG, or cannot be built. It fails if any is wrong.
"""

import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from fp8sync.adapters.megatron import MegatronSource
from fp8sync.bridge import SyncError
from tests.support import oracle
from tests.support.stack import architectures
from tests.support.stack.processes import alone
from tests.support.stack.trainer import Trainer

_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 256}
_GEMMA4 = {
    "allow_global_per_layer_attribute_access": True,  # Megatron-Bridge reads the config as older transformers had it
    "per_layer_config": {"1": {"head_dim": 512}},  # and so it assumes this size for global attention
    "attention_k_eq_v": True,
}

# What a tiny config needs before Megatron-Bridge can build and load it.
CONFIG_CHANGES = {
    "deepseek_v4": {"rope_parameters": {"main": _YARN, "compress": _YARN}},
    "ernie4_5_vl_moe": {
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e5, "mrope_section": [11, 11, 10]},
        "moe_intermediate_size": [384, 128],
    },
    "exaone4": {"tie_word_embeddings": True},
    "falcon_h1": {
        "mamba_d_ssm": 512,
        "mamba_n_heads": 8,
        "mamba_d_head": 64,
        "mamba_rms_norm": True,
        "mamba_norm_before_gate": False,
    },
    "gemma3": {"vision_config": {"vision_use_head": False}},
    "gemma4": _GEMMA4,
    "gemma4_text": _GEMMA4,
    "glm4v_moe": {"head_dim": 128, "partial_rotary_factor": 0.5, "use_qk_norm": False},
    "glm_moe_dsa": {"indexer_rope_interleave": True},
    "mistral3": {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.1}, "tie_word_embeddings": False},
    "olmoe": {"num_key_value_heads": 4},
}


def model_types():
    """The model types that transformers can build and Megatron-Bridge has a bridge for."""
    import megatron.bridge
    from transformers.models.auto import modeling_auto

    supported = set(megatron.bridge.AutoBridge.list_supported_models())
    candidates = {*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES}
    candidates |= {*modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}
    found = []
    for model_type in sorted(candidates):
        try:
            name = architectures.class_name(model_type)
        except (KeyError, ImportError):
            continue
        if name in supported:
            found.append(model_type)
    return found


def write(folder, model_type, seed=0, **changes):
    """Saves a tiny checkpoint that Megatron-Bridge can load, and returns its tensors."""
    changes = CONFIG_CHANGES.get(model_type, {}) | changes
    if model_type == "minimax_m3_vl":
        _write_minimax_m3(folder, seed, changes)
    else:
        architectures.write(folder, model_type, seed, **changes)
    return load_file(folder / "model.safetensors")


def _write_minimax_m3(folder, seed, changes):
    """Its projector's sizes are outside the text config, and transformers saves its tower's MLPs as if experts."""
    sizes = {"merged_hidden_size": 1024, "projector_hidden_size": 256}
    model = architectures.build(architectures.tiny_config("minimax_m3_vl", **changes) | sizes)
    architectures.randomize(model, seed)
    model.save_pretrained(folder)
    path = folder / "model.safetensors"
    tensors = {name.replace("block_sparse_moe.fc", "mlp.fc"): tensor for name, tensor in load_file(path).items()}
    path.unlink()  # the tensors are mapped from it
    save_file(tensors, path, {"format": "pt"})


def load(folder, **settings):
    """A trainer with the checkpoint in `folder`."""
    from megatron.core.transformer.enums import AttnBackend

    return Trainer(folder, attention_backend=AttnBackend.auto, **settings)  # some families take no other


def single_experts(tensors, offered):
    """A checkpoint's tensors, with each stack of experts taken apart unless it is among the names `offered`."""
    result = {}
    for name, tensor in tensors.items():
        stack = re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name)
        if stack is None or name in offered:
            result[name] = tensor
            continue
        kinds = stack[2].split("_")
        for number, expert in enumerate(tensor):
            for kind, part in zip(kinds, expert.chunk(len(kinds)), strict=True):
                result[f"{stack[1]}.{number}.{kind}_proj.weight"] = part
    return result


def differences(offered, checkpoint):
    """Words for each way in which the tensors differ. Megatron may keep a tensor in a wider type."""
    expected = single_experts(checkpoint, offered)
    found = [f"{name} is missing" for name in expected if name not in offered]
    found += [f"{name} is not in the checkpoint" for name in offered if name not in expected]
    for name in expected.keys() & offered.keys():
        if not oracle.same_bits(offered[name].to(torch.float64), expected[name].to(torch.float64)):
            found.append(f"{name} differs")
    return found


def judge(model_type):
    """The verdict on one family. It needs a process of its own."""
    with tempfile.TemporaryDirectory() as name:
        try:
            checkpoint = write(Path(name), model_type)
            trainer = load(Path(name), fp8=False)
        except Exception as error:
            return f"cannot be built: {type(error).__name__}: {error}"
        try:
            offered = dict(MegatronSource(trainer.model, trainer.bridge))
        except SyncError as error:
            return f"refused: {error}"
    if found := differences(offered, checkpoint):
        return f"WRONG: {len(found)} tensors: {'; '.join(found[:4])}"
    return "equal"


def main(chosen):
    counts = Counter()
    for model_type in chosen or alone(model_types):
        try:
            verdict = alone(judge, model_type)
        except (AssertionError, EOFError) as crash:
            verdict = f"WRONG: crashed: {str(crash)[-300:]}"
        counts[verdict.partition(":")[0]] += 1
        print(f"{model_type:24}", " ".join(verdict.split())[:400], flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.items()))
    return int(counts["WRONG"] > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
