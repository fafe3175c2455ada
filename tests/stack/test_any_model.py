"""`config` and `check` for models outside the table of families, held against transformers and vLLM."""

import json
import os
import re
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

from fp8sync.adapters.models import meta
from fp8sync.adapters.models.check import check
from fp8sync.adapters.models.config import ModelConfig
from fp8sync.adapters.models.parallel import RolloutSizes, TrainerSizes
from fp8sync.adapters.models.quantization import quantization_config
from fp8sync.bridge import InputError
from tests.stack import architectures, engines, gpu_only, processes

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


def _held_in_fp8(folder, quantizations):
    """For each quantization_config, the modules that have an FP8 parameter in the model that vLLM builds."""
    from vllm import ModelRegistry, distributed
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    gpu_only.install()
    (name,) = ModelConfig.read(folder).raw["architectures"]
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())  # spares a subprocess
    found = []
    for quantization in quantizations:
        config = EngineArgs(str(folder), **engines.settings(quantization, enable_prefix_caching=False))
        config = config.create_engine_config()
        with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
            if not found:
                distributed.init_distributed_environment(1, 0, os.environ["RENDEZVOUS"], 0, "gloo")
                distributed.ensure_model_parallel_initialized(1, 1)
            with torch.device("meta"):
                model = initialize_model(vllm_config=config)
        names = [name for name, tensor in model.named_parameters() if tensor.dtype == torch.float8_e4m3fn]
        found.append({re.sub(r"(\.routed_experts)?\.\w+$", "", name) for name in names})
    return found


@pytest.mark.parametrize("model_type", QUANTIZED)
def test_vllm_quantizes_what_is_off_the_list_and_nothing_on_it(tmp_path, model_type):
    specs = meta.checkpoint_specs(write_config(tmp_path, model_type))
    lists = [quantization_config(specs), quantization_config(specs, ["*"])]
    ((usual, with_all_ignored),) = processes.Ranks(1, _held_in_fp8, tmp_path, lists).results()
    assert {module.rpartition(".")[2] for module in usual} == QUANTIZED[model_type]
    assert not [module for module in usual if re.search("vision|visual", module)]
    assert not with_all_ignored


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
