"""`config` and `check` for models outside the table of families, held against transformers and vLLM."""

import json
import os
import re
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

from fp8sync.adapters.models.config import ModelConfig
from fp8sync.adapters.models.parallel import RolloutSizes, TrainerSizes
from fp8sync.adapters.models.quantization import quantization_config
from fp8sync.adapters.preview import meta
from fp8sync.adapters.preview.check import check
from fp8sync.adapters.preview.engine_config import quantization_config_of
from fp8sync.bridge import InputError
from fp8sync.bridge.formats import TensorSpec
from tests.support.oracle_formats import NAMES
from tests.support.stack import architectures, cpu_formats, engines, gpu_only, processes, quantized

ATTENTION = {"qkv_proj", "o_proj"}
MLP = {"gate_up_proj", "down_proj"}
# The layers that vLLM should hold in FP8, by the last part of its names for them.
QUANTIZED = {
    "falcon": {"dense", "dense_h_to_4h", "dense_4h_to_h"},
    "gemma3": ATTENTION | MLP,
    "glm5_next": MLP | {"experts"},
    "glm_moe_dsa": MLP | {"experts", "fused_qkv_a_proj", "q_b_proj", "kv_b_proj", "o_proj", "wq_b"},
    "gpt2": set(),
    "gpt_oss": ATTENTION,
    "granitemoehybrid": ATTENTION | {"experts", "out_proj", "input_linear", "output_linear"},
    "minimax_m2": ATTENTION | {"experts"},
    "qwen3_5_moe": ATTENTION | MLP | {"experts", "in_proj_qkvz", "out_proj"},
    "qwen3_vl_moe": ATTENTION | {"experts"},
}
CHANGES = {"gpt2": {"activation_function": "gelu"}}  # its own needs a compiled operator


def write_config(folder, model_type, **changes):
    raw = architectures.tiny_config(model_type, **CHANGES.get(model_type, {}) | changes) | {"dtype": "bfloat16"}
    Path(folder, "config.json").write_text(json.dumps(raw))
    return ModelConfig.read(folder)


def _held_quantized(folder, quantizations, device="meta"):
    """For each quantization_config, the modules that have a quantized parameter in the model that vLLM builds."""
    from vllm import ModelRegistry, distributed
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    gpu_only.install()
    cpu_formats.install()
    (name,) = ModelConfig.read(folder).raw["architectures"]
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())  # spares a subprocess
    found = []
    for quantization in quantizations:
        config = EngineArgs(str(folder), **engines.settings(quantization, enable_prefix_caching=False))
        config = config.create_engine_config()
        with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
            if not torch.distributed.is_initialized():
                distributed.init_distributed_environment(1, 0, os.environ["RENDEZVOUS"], 0, "gloo")
                distributed.ensure_model_parallel_initialized(1, 1)
            with torch.device(device):
                model = initialize_model(vllm_config=config)
        names = [name for name, tensor in model.named_parameters() if tensor.element_size() == 1]
        found.append({re.sub(r"(\.routed_experts)?\.\w+$", "", name) for name in names})
    return found


@pytest.mark.parametrize("model_type", QUANTIZED)
def test_vllm_quantizes_what_is_off_the_list_and_nothing_on_it(tmp_path, model_type):
    specs = meta.checkpoint_specs(write_config(tmp_path, model_type))
    lists = [quantization_config(specs), quantization_config(specs, ["*"])]
    ((usual, with_all_ignored),) = processes.Ranks(1, _held_quantized, tmp_path, lists).results()
    assert {module.rpartition(".")[2] for module in usual} == QUANTIZED[model_type]
    assert not [module for module in usual if re.search("vision|visual", module)]
    assert not with_all_ignored


@pytest.mark.parametrize(
    "model_type",
    [
        name if name in ("glm_moe_dsa", "minimax_m2") else pytest.param(name, marks=pytest.mark.exhaustive)
        for name in QUANTIZED
    ],
)
def test_the_list_holds_in_every_formats_spelling(tmp_path, model_type):
    specs = meta.checkpoint_specs(write_config(tmp_path, model_type))
    usual = QUANTIZED[model_type]
    first_layer = r"re:.*\b(layers|h)\.0\."
    cases = []  # each config, the kinds of layer that it quantizes, and the names that it must leave alone
    for format in NAMES if usual else ():
        kinds = {"experts"} if (model_type, format) == ("gpt_oss", "mxfp4") else usual
        cases.append((quantization_config(specs, format=format), kinds, "vision|visual"))
        if kinds != usual:  # that method of vLLM's reads no list for its experts
            with pytest.raises(InputError, match=r"layers.0.mlp.experts cannot be left out"):
                quantization_config(specs, [first_layer], format=format)
            continue
        cases.append((quantization_config(specs, [first_layer], format=format), None, r"\.0\."))
        if "experts" in usual:
            cases.append((quantization_config(specs, format=format, only="experts"), {"experts"}, "shared"))
            cases.append((quantization_config(specs, ["experts", "*_linear"], format=format), None, r"\.experts"))
    found = processes.alone(_held_quantized, tmp_path, [config for config, _, _ in cases])
    for modules, (config, kinds, left_alone) in zip(found, cases, strict=True):
        assert modules and not [module for module in modules if re.search(left_alone, module)], config
        assert kinds in (None, {module.rpartition(".")[2] for module in modules}), config


def _held_with_all_ignored(folder, model_types):
    held = {}
    for model_type in model_types:
        (folder / model_type).mkdir()
        specs = meta.checkpoint_specs(write_config(folder / model_type, model_type))
        if model_type.endswith("_thinker"):  # it is published as a part of a larger model
            specs = [TensorSpec(f"thinker.{spec.name}", spec.shape, spec.format) for spec in specs]
        device = "cpu" if "gemma3n" in model_type else "meta"  # it computes as it is built
        (held[model_type],) = _held_quantized(folder / model_type, [quantization_config(specs, ["*"])], device)
    return held


def test_the_list_holds_where_vllm_has_its_own_names_for_layers(tmp_path):
    model_types = [
        "falcon_h1",
        "gemma3n_text",
        "paligemma",
        "shieldgemma2",
        "blip-2",
        "glm_ocr",
        "qwen2_5_omni_thinker",
    ]
    held = processes.alone(_held_with_all_ignored, tmp_path, model_types)
    assert held == {model_type: set() for model_type in model_types}


def test_a_models_own_patterns_hold_on_fused_layers(tmp_path):
    """vLLM alone takes no glob in Quark's and compressed-tensors' lists, nor one for a fused layer's parts."""
    raw = write_config(tmp_path, "glm_moe_dsa").raw
    patterns = ["*.q_a_proj", "*.kv_a_proj_with_mqa", "*.shared_experts.*", "*.indexer.*", "*.mlp.gate", "lm_head"]
    configs = []
    for name in ("mxfp4 Quark", "nvfp4 W4A4", "nvfp4 compressed", "fp8-tensor static"):
        spelling = quantized.SPELLINGS[name]
        own = {"quantization_config": spelling.config | {spelling.exclusions: patterns}}
        (tmp_path / "config.json").write_text(json.dumps(raw | own))
        configs.append(quantization_config_of(str(tmp_path)))
    for modules in processes.alone(_held_quantized, tmp_path, configs):
        assert {each.rpartition(".")[2] for each in modules} == QUANTIZED["glm_moe_dsa"] - {"fused_qkv_a_proj", "wq_b"}
        assert not [module for module in modules if "shared" in module]


@pytest.mark.parametrize("model_type", ["mixtral", "mamba2"])
def test_a_config_alone_gives_the_tensors_that_are_saved(tmp_path, model_type):
    architectures.write(tmp_path, model_type)
    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        saved = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    assert {spec.name: spec.shape for spec in meta.checkpoint_specs(ModelConfig.read(tmp_path))} == saved


def test_a_verdict_on_mixtral_names_its_assumptions_and_the_sizes_that_work(tmp_path):
    config = write_config(tmp_path, "mixtral", intermediate_size=256, head_dim=128)
    assert check(config, TrainerSizes(tp=2, ep=2), RolloutSizes(tp=2)).exact
    verdict = check(config, TrainerSizes(), RolloutSizes(tp=4))
    assert {tensor.split(".")[-2] for tensor, _ in verdict.problems} == {"w1", "w2", "w3"}
    assert "tp 1 or 2 would work" in verdict.problems[0].reason
    assert any("cut by columns" in line and "experts.w2" in line for line in verdict.assumptions)


def test_code_that_comes_with_a_model_is_never_run(tmp_path):
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    raw = write_config(tmp_path, "mixtral").raw | {"auto_map": {"AutoConfig": "custom.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(raw))
    check(ModelConfig.read(tmp_path), TrainerSizes(), RolloutSizes())
    (tmp_path / "config.json").write_text(json.dumps(raw | {"model_type": "custom"}))
    with pytest.raises(InputError, match="runs no code"):
        check(ModelConfig.read(tmp_path), TrainerSizes(), RolloutSizes())
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "match"),
    [({"hidden_size": "256"}, "cannot build.*hidden_size"), ({"num_hidden_layers": 1 << 24}, "over the limit")],
)
def test_settings_that_cannot_be_built_are_named(tmp_path, changes, match):
    config = ModelConfig(write_config(tmp_path, "mixtral").raw | changes)
    with pytest.raises(InputError, match=match):
        check(config, TrainerSizes(), RolloutSizes())
