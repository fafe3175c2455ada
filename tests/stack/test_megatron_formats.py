"""Real Megatron modules in the other formats: Transformer Engine's tensors go as they are, and BF16 is quantized."""

import functools
from unittest import mock

import pytest
import torch

from fp8sync.adapters.checkpoint import export_checkpoint
from fp8sync.adapters.megatron import MegatronSource
from fp8sync.bridge import Bridge, InputError, RefusedError, Remote
from tests.stack import megatron_zoo
from tests.support import oracle, oracle_formats
from tests.support.commands import read_checkpoint
from tests.support.rigs import Collector
from tests.support.stack import quantized, tiny
from tests.support.stack.processes import Ranks, alone
from tests.support.stack.trainer import Trainer

AMAX = 1.75  # above every weight, as if the ranks had reduced theirs
SUFFIXES = ("", "_scale", "_scale_2")


def _sync(folder, format, amax, settings, address):
    trainer = Trainer(folder, fp8=False, **settings)
    trainer.store_as(format, amax)
    with Bridge(MegatronSource(trainer.model, trainer.bridge), [Remote(address)]) as bridge:
        try:
            return bridge.sync()
        except RefusedError as error:
            return error


def _expected(tensors, format):
    expected = dict(tensors)
    for name in (name for name in tensors if "_proj" in name):
        for suffix, plane in zip(SUFFIXES, oracle_formats.quantize(format, tensors[name], AMAX), strict=False):
            expected[name + suffix] = plane.squeeze()
    return expected


@pytest.mark.parametrize("format", ["fp8-tensor", "mxfp8", "nvfp4"])
def test_two_tensor_parallel_ranks_give_the_quantized_checkpoint(tmp_path, format):
    """Its heads of 64 would straddle the blocks of blockwise FP8."""
    tensors = tiny.write(tmp_path, "qwen3_moe", **tiny.HEAD_64)
    with Collector() as collector:
        report, _ = Ranks(2, _sync, tmp_path, format, AMAX, {"tp": 2}, collector.address).results()
    assert report.exact and report.verified
    oracle.assert_same(collector.latest, _expected(tensors, format))


def test_shards_that_each_have_their_own_tensor_scale_are_not_joined(tmp_path):
    tiny.write(tmp_path, "qwen3")
    with Collector() as collector:
        errors = Ranks(2, _sync, tmp_path, "nvfp4", None, {"tp": 2}, collector.address).results()
    assert all(isinstance(error, RefusedError) and "another of its shards" in str(error) for error in errors)
    assert not collector.versions


def _export_each_format(folder):
    trainer = Trainer(folder / "bf16", fp8=False, tp=2, ep=2, etp=1)
    for format in oracle_formats.NAMES:
        export_checkpoint(MegatronSource(trainer.model, trainer.bridge), folder / format, format=format)
    trainer.store_as("nvfp4", AMAX)
    export_checkpoint(MegatronSource(trainer.model, trainer.bridge), folder / "held")


def test_two_ranks_export_each_format_from_bf16_and_their_own_as_it_is(tmp_path):
    tensors = tiny.write(tmp_path / "bf16", "qwen3_moe")
    Ranks(2, _export_each_format, tmp_path).results()
    for format in oracle_formats.NAMES:
        expected, _ = quantized.quantize(tensors, format)
        oracle.assert_same(read_checkpoint(tmp_path / format), expected)
    oracle.assert_same(read_checkpoint(tmp_path / "held"), _expected(tensors, "nvfp4"))


def _transposed_stack(folder):
    name = "model.language_model.layers.1.mlp.experts.gate_up_proj"
    stack = megatron_zoo.write(folder, "qwen3_vl_moe")[name]
    trainer = megatron_zoo.load(folder, fp8=False)
    trainer.store_as("mxfp8")
    offered = dict(MegatronSource(trainer.model, trainer.bridge))
    data, scales = zip(*(oracle_formats.quantize("mxfp8", matrix.T) for matrix in stack), strict=True)
    assert oracle.same_bits(offered[name], torch.stack(data))
    assert oracle.same_bits(offered[name + "_scale"], torch.stack(scales))


def test_experts_that_the_checkpoint_stacks_transposed_keep_their_blocks_along_the_inputs(tmp_path):
    alone(_transposed_stack, tmp_path)


def _holds_nvfp4_against_the_librarys_dequantize(trainer):
    """That needs a Blackwell GPU, so the oracle stands in for it."""

    def dequantize(tensor, dtype, largest_scale=None):
        rows, cols = tensor.shape
        scales = tensor._rowwise_scale_inv[:rows, : cols // 16].view(oracle.E4M3)
        overall = tensor._amax_rowwise / (6 * (largest_scale or getattr(tensor, "_nvfp4_e4m3_max", 448)))
        return oracle_formats.dequantize("nvfp4", [tensor._rowwise_data, scales, overall])

    kind = type(trainer.model[0].module.decoder.layers[1].mlp.linear_fc2.weight)
    with mock.patch("fp8sync.adapters.megatron.sample._can_dequantize", lambda *_: True):
        with mock.patch.object(kind, "dequantize", dequantize):
            MegatronSource(trainer.model, trainer.bridge).layout()
        with mock.patch.object(kind, "dequantize", functools.partialmethod(dequantize, largest_scale=448)):
            with pytest.raises(InputError, match=r"layers.1.mlp.linear_fc2.weight is a variant of nvfp4"):
                MegatronSource(trainer.model, trainer.bridge).layout()


def _follows_and_refuses(folder):
    from megatron.core.distributed import DistributedDataParallelConfig

    trainer = Trainer(folder, fp8=False)
    trainer.store_as("nvfp4", AMAX)
    source = MegatronSource(trainer.model, trainer.bridge)
    weight = trainer.model[0].module.decoder.layers[1].mlp.linear_fc2.weight
    weight._amax_rowwise = torch.tensor([2688.0 * 3])
    assert dict(source)["model.layers.1.mlp.down_proj.weight_scale_2"] == 3
    weight._amax_rowwise, weight._nvfp4_e4m3_max = torch.tensor([6.0 * 256 * 5]), 256  # "four over six"
    assert dict(source)["model.layers.1.mlp.down_proj.weight_scale_2"] == 5
    _holds_nvfp4_against_the_librarys_dequantize(trainer)
    weight._with_gemm_swizzled_scales = True
    with pytest.raises(InputError, match=r"scales of .*layers.1.mlp.linear_fc2.weight are swizzled"):
        source.layout()

    def refuses(match, **settings):
        config = DistributedDataParallelConfig(use_distributed_optimizer=True, fp8_param_gather=True, **settings)
        with mock.patch.object(trainer.model[0], "ddp_config", config, create=True):
            with pytest.raises(InputError, match=match):
                MegatronSource(trainer.model, trainer.bridge)

    weight._with_gemm_swizzled_scales = False
    refuses("fp4_param_gather=True")
    for module, key in trainer._fp8_slots():
        module._parameters[key] = torch.nn.Parameter(torch.ones(module._parameters[key].shape, dtype=torch.bfloat16))
    trainer.store_as("mxfp8")
    refuses("gradients or zeros", reuse_grad_buf_for_mxfp8_param_ag=True, overlap_param_gather=True)


def test_a_new_amax_is_followed_and_what_would_be_misread_is_refused(tmp_path):
    tiny.write(tmp_path, "qwen3")
    alone(_follows_and_refuses, tmp_path)
