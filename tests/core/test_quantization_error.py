"""The report's quantization error, against the oracle's over all the weights."""

import pytest
import torch

from fp8sync import Bridge, Receiver, Remote, TensorSource
from fp8sync.adapters.tensors import Shard, ShardSink
from fp8sync.bridge.formats import Format, Region, TensorSpec
from tests.support import oracle_formats
from tests.support.rigs import Collector

SHAPE = 256, 1536


def weights(heavy_tails=False):
    generator = torch.Generator().manual_seed(0)
    draws = (torch.randn(SHAPE, generator=generator) ** (5 if heavy_tails else 1) for _ in range(12))
    return {f"layers.{layer}.weight": draw.bfloat16() for layer, draw in enumerate(draws)}


def error_by_oracle(format, tensors):
    rounded = [oracle_formats.dequantize(format, oracle_formats.quantize(format, each)) for each in tensors.values()]
    exact = torch.cat(list(tensors.values())).float()
    return float((torch.cat(rounded) - exact).norm() / exact.norm())


def receiver_in(format, names):
    specs = [TensorSpec(name, SHAPE, Format.named(format)) for name in names]
    planes = [[torch.zeros(each.shape, dtype=each.torch_dtype) for each in spec.file_tensors] for spec in specs]
    return Receiver(ShardSink([Shard(Region(spec, spec.box), *own) for spec, own in zip(specs, planes, strict=True)]))


@pytest.mark.parametrize("format", ["fp8-tensor", "fp8-channel", "mxfp8", "nvfp4", "mxfp4"])
def test_it_is_the_error_of_all_the_weights(format):
    tensors = weights()
    with receiver_in(format, tensors) as receiver, Bridge(TensorSource(tensors), [Remote(receiver.address)]) as bridge:
        reports = [bridge.sync(), bridge.sync()]
    for report in reports:
        assert report.metrics()["fp8sync/quantization_error"] == pytest.approx(error_by_oracle(format, tensors), 0.03)


def test_it_follows_the_weights_within_eight_syncs():
    tensors = weights()
    with receiver_in("mxfp4", tensors) as receiver, Bridge(TensorSource(tensors), [Remote(receiver.address)]) as bridge:
        before = bridge.sync().quantization_error
        for name, tensor in weights(heavy_tails=True).items():
            tensors[name].copy_(tensor)
        *_, last = [bridge.sync().quantization_error for _ in range(8)]
    assert last == pytest.approx(error_by_oracle("mxfp4", tensors), 0.02) != before


def test_it_is_zero_where_nothing_is_quantized():
    with Collector() as collector, Bridge(TensorSource(weights()), [collector.engine]) as bridge:
        assert bridge.sync().quantization_error == 0
