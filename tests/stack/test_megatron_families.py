"""Families with sparse attention, stacked experts or a vision tower: from Megatron, against their checkpoints."""

import pytest
import torch

from fp8sync.adapters.megatron import MegatronSource
from fp8sync.bridge import Bridge, Remote
from tests.stack import megatron_zoo
from tests.support import oracle
from tests.support.rigs import Collector
from tests.support.stack.processes import Ranks, alone


@pytest.mark.parametrize("model_type", ["glm_moe_dsa", "gemma3_text", "gpt_oss", "qwen3_5"])
def test_bf16_parameters_equal_the_checkpoint(model_type):
    assert alone(megatron_zoo.judge, model_type) == "equal"


def test_a_model_that_borrows_another_familys_class_is_refused():
    verdict = alone(megatron_zoo.judge, "shieldgemma2")
    assert verdict.startswith("refused") and "gemma3's class" in verdict


def test_the_comparison_notices_a_transposed_a_missing_and_a_surplus_tensor():
    square = torch.arange(4.0).view(2, 2)
    found = megatron_zoo.differences({"a": square.T, "c": square}, {"a": square, "b": square})
    assert found == ["b is missing", "c is not in the checkpoint", "a differs"]


def _sync(folder, fp8_modules, settings, address):
    """`fp8_modules` are parts of the names of the modules that store FP8."""
    trainer = megatron_zoo.load(folder, fp8=lambda name: any(part in name for part in fp8_modules), **settings)
    with Bridge(MegatronSource(trainer.model, trainer.bridge), [Remote(address)]) as bridge:
        return bridge.sync()


def _received(folder, ranks, fp8_modules, settings):
    with Collector() as collector:
        reports = Ranks(ranks, _sync, folder, fp8_modules, settings, collector.address).results()
    assert reports[0].exact
    return collector.latest


def _quantize(tensor):
    """A matrix, or each of a stack."""
    if tensor.dim() == 2:
        return oracle.quantize(tensor)
    data, scales = zip(*map(oracle.quantize, tensor), strict=True)
    return torch.stack(data), torch.stack(scales)


def _assert_checkpoint_arrived(received, checkpoint, fp8_tensors):
    """Matrices whose names contain one of `fp8_tensors` must be quantized, and all else must be as it was."""
    expected = megatron_zoo.single_experts(checkpoint, received)
    for name, tensor in list(expected.items()):
        if tensor.dim() > 1 and "bias" not in name and any(part in name for part in fp8_tensors):
            expected[name], expected[f"{name}_scale_inv"] = _quantize(tensor)
    assert megatron_zoo.differences(received, expected) == []


@pytest.mark.parametrize(
    ("model_type", "ranks", "settings", "changes", "fp8_modules", "fp8_tensors"),
    [
        ("glm_moe_dsa", 2, {"tp": 2, "ep": 2, "etp": 1}, {"intermediate_size": 512}, [], []),
        (
            "glm_moe_dsa", 2, {"tp": 2}, {"intermediate_size": 512, "moe_intermediate_size": 512},
            ["linear_"], ["proj", "wq_b", "wk"],
        ),
        ("qwen3_vl_moe", 2, {"tp": 2}, {"moe_intermediate_size": 768}, [".experts."], [".experts."]),
        ("qwen3_5_moe", 1, {}, {}, [".experts."], [".experts."]),
        ("minimax_m2", 1, {}, {}, [".experts."], [".experts."]),
        ("gemma4", 1, {}, {}, [".experts."], [".experts."]),
        ("gpt_oss", 2, {"ep": 2}, {}, [".experts.linear_fc2"], [".experts.down_proj"]),
    ],
    ids=str,
)  # fmt: skip
def test_sharded_and_fp8_parameters_equal_the_checkpoint(
    tmp_path, model_type, ranks, settings, changes, fp8_modules, fp8_tensors
):
    checkpoint = megatron_zoo.write(tmp_path, model_type, **changes)
    _assert_checkpoint_arrived(_received(tmp_path, ranks, fp8_modules, settings), checkpoint, fp8_tensors)


def _gpt_oss_after_a_step(folder):
    trainer = megatron_zoo.load(folder, fp8=lambda name: ".experts.linear_fc1" in name)
    source = MegatronSource(trainer.model, trainer.bridge)
    trainer.step()  # halves each FP8 weight, and changes its sign
    return dict(source), source.layout().notes


def test_fp8_experts_whose_gate_and_up_columns_alternate_are_dequantized_on_each_sync(tmp_path):
    name = "model.layers.1.mlp.experts.gate_up_proj"
    stack = megatron_zoo.write(tmp_path, "gpt_oss")[name]
    offered, notes = alone(_gpt_oss_after_a_step, tmp_path)
    for first_column in (0, 1):
        expected = oracle.dequantize(*_quantize(stack[..., first_column::2])) * -0.5
        assert torch.equal(offered[name][..., first_column::2], expected.bfloat16())
    assert sum(note.startswith(f"{name} ") for note in notes) == 1
