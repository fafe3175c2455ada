"""Tiny random checkpoints, with the names and shapes that transformers gives them."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.support import oracle

BASE = {
    "vocab_size": 1000,
    "hidden_size": 384,  # three blocks, so that Transformer Engine pads the scales
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}
MOE = {"moe_intermediate_size": 256, "num_experts_per_tok": 2, "norm_topk_prob": True}
SHARED = {
    **MOE,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
}
FAMILIES = {
    "llama": {"hidden_size": 512},
    "qwen3": {},
    "qwen3_moe": {**MOE, "num_experts": 4},
    "glm4_moe": {**SHARED, "attention_bias": True, "use_qk_norm": True, "num_nextn_predict_layers": 0},
    "deepseek_v3": {
        **SHARED, "num_key_value_heads": 4, "head_dim": 64, "q_lora_rank": 256, "kv_lora_rank": 512,
        "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "num_nextn_predict_layers": 0,
        "topk_method": "noaux_tc", "scoring_func": "sigmoid",
    },
    "qwen3_next": {
        **MOE, "num_experts": 4, "shared_expert_intermediate_size": 256, "linear_num_key_heads": 2,
        "linear_num_value_heads": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
        "layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2,
    },
}  # fmt: skip
HEAD_64 = {"hidden_size": 256, "num_attention_heads": 8, "head_dim": 64}


def write(folder, family, seed=0, **changes):
    """A BF16 checkpoint. Returns its tensors."""
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = BASE | FAMILIES[family] | changes
    extra = settings.get("num_nextn_predict_layers", 0)
    layers = settings["num_hidden_layers"]
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **settings | {"num_hidden_layers": layers + extra})
    )
    model.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))
    tensors = load_file(folder / "model.safetensors")
    for layer in range(layers, layers + extra):
        hidden = settings["hidden_size"]
        shapes = {
            "enorm": (hidden,),
            "hnorm": (hidden,),
            "shared_head.norm": (hidden,),
            "eh_proj": (hidden, 2 * hidden),
        }
        tensors |= {f"model.layers.{layer}.{name}.weight": torch.empty(shape) for name, shape in shapes.items()}
    tensors = randomize(tensors, seed)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return tensors


def randomize(tensors, seed):
    generator, result = torch.Generator().manual_seed(seed), {}
    for name, tensor in sorted(tensors.items()):
        if name.endswith("e_score_correction_bias"):
            result[name] = 1 + 1e-4 * torch.randperm(len(tensor), generator=generator).float()  # not BF16 numbers
        elif tensor.dim() == 2:
            result[name] = oracle.blocky(*tensor.shape, generator, *((-3, 2) if "proj" in name else (0, 2)))
        else:  # multiples of 1/64 stay exact when a zero-centred norm loses or gains 1
            result[name] = (("norm" in name) + torch.randint(-8, 9, tensor.shape, generator=generator) / 64).bfloat16()
    return result


def quantization_of(tensors):
    """The quantization_config that describes `tensors`."""
    plain = [name for name, tensor in tensors.items() if tensor.dim() > 1 and tensor.dtype == torch.bfloat16]
    ignored = [name.removesuffix(".weight") for name in plain]
    return {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "ignored_layers": ignored,
    }


def save(folder, like, tensors):
    """An FP8 checkpoint of `tensors`, with the config of the checkpoint `like`."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    config = json.loads((like / "config.json").read_text()) | {"quantization_config": quantization_of(tensors)}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(
        {name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors"
    )
    return folder
