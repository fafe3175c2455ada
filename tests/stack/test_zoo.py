"""A dozen varied architectures go in place, and equal what vLLM's own loader makes of their checkpoints."""

import subprocess
import sys

import pytest
import torch

from fp8sync.adapters.checkpoint import CheckpointSource
from fp8sync.adapters.vllm import VllmLLM, engine_settings
from fp8sync.bridge import Bridge
from tests.stack import zoo
from tests.support import oracle
from tests.support.stack import architectures
from tests.support.stack.format_syncs import rarely
from tests.support.stack.processes import alone

VARIED = [
    "glm_moe_dsa",
    "glm5_next",
    "deepseek_v32",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_vl_moe",
    "gemma3",
    "gemma4",
    "mixtral",
    "minimax_m2",
    "gpt_oss",
    "phi3",
]
UNUSUAL = ["gemma3n_text", "granitemoe", "granitemoehybrid", "hy_v3", "hy_v4", "inkling_mm_model", "mimo_v2_flash"]
UNUSUAL += ["olmo_hybrid", "qwen4_exp", "zamba2", "zaya"]


@pytest.mark.newest_trl
@pytest.mark.newest_vllm
@pytest.mark.parametrize("model_type", VARIED)
def test_a_transformers_model_goes_in_place(model_type):
    assert str(zoo.judge(model_type)) == zoo.IN_PLACE


@pytest.mark.parametrize("model_type", ["deepseek_v4", "kimi_linear", *map(rarely, UNUSUAL)])
def test_all_that_an_engine_holds_equals_a_cold_load_of_an_export(model_type):
    assert str(zoo.judge(model_type, cold=True)) == zoo.IN_PLACE


@pytest.mark.exhaustive
def test_a_stack_that_is_loaded_row_by_row_goes_through_the_loader():
    assert str(zoo.judge("inkling_mm_model", n_routed_experts=48)) == zoo.IN_PLACE


def test_glm5_next_goes_in_place_from_a_checkpoint():
    assert str(zoo.judge("glm5_next", source="checkpoint")) == zoo.IN_PLACE


@pytest.mark.oldest_versions
@pytest.mark.exhaustive
@pytest.mark.parametrize(("model_type", "format"), [("ernie4_5", "nvfp4"), ("qwen3_vl_moe", "mxfp8")])
def test_a_tied_head_and_transposed_stacks_in_other_formats(model_type, format):
    assert str(zoo.judge(model_type, format=format)) == zoo.IN_PLACE


def _differences_after_a_swap(folder, format):
    zoo.allow_on_cpu()
    config = engine_settings(folder, format)["hf_overrides"]["quantization_config"]
    engine = zoo.start_engine(folder, config, all_formats=True)
    Bridge(CheckpointSource(folder), [VllmLLM(engine.llm)]).sync()
    reference = torch.load(folder / "reference.pt")
    assert zoo.decoded_differences(zoo.model_of(engine), reference) == []
    names = [name for name in reference if name.endswith(("qkv_proj.weight", "w2_weight"))]
    for name in names:
        reference[name][..., :2, :] = reference[name][..., :2, :].flip(-2)
    return names, zoo.decoded_differences(zoo.model_of(engine), reference)


def _save_reference(folder):
    zoo.allow_on_cpu()
    architectures.write(folder, "qwen3_moe")
    torch.save(zoo.load_reference(folder), folder / "reference.pt")


@pytest.mark.exhaustive
@pytest.mark.parametrize("format", ["nvfp4", "fp8-channel"])
def test_the_comparison_of_other_formats_sees_two_rows_that_trade_places(tmp_path, format):
    alone(_save_reference, tmp_path)
    changed, found = alone(_differences_after_a_swap, tmp_path, format)
    assert found == changed and len(changed) > 2


@pytest.mark.exhaustive
def test_the_script_counts_its_verdicts():
    run = subprocess.run([sys.executable, "-m", "tests.stack.zoo", "llama"], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "1 in place, 0 post-processed, 0 refused, 0 WRONG, 0 skipped" in run.stdout


def _names_in_the_reference(folder):
    zoo.allow_on_cpu()
    architectures.write(folder, "gemma4")
    return list(zoo.load_reference(folder))


def test_the_reference_has_the_tower_and_persistent_buffers(tmp_path):
    names = alone(_names_in_the_reference, tmp_path)
    assert any("vision_tower" in name for name in names)
    assert any(name.endswith("layer_scalar") for name in names)


def test_the_comparison_sees_one_wrong_bit_in_data_scales_or_a_buffer():
    reference = {"weight": oracle.blocky(256, 256, torch.Generator().manual_seed(0)), "scalar": torch.ones(1)}
    model = torch.nn.Module()
    data, scales = oracle.quantize(reference["weight"])
    model.register_buffer("weight", data)
    model.register_buffer("weight_scale_inv", scales)
    model.register_buffer("scalar", torch.ones(1))
    assert zoo.differences(model, reference) == []
    for name, tensor in model.named_buffers():
        oracle.raw(tensor)[0] ^= 1
        assert zoo.differences(model, reference) == [name.removesuffix("_scale_inv")]
        oracle.raw(tensor)[0] ^= 1
