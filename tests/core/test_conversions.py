"""Every tensor ends exact, converted or refused, and the report says which."""

import random

import pytest
import torch

from fp8sync.adapters.tensors import Shard
from fp8sync.bridge import RefusedError
from fp8sync.bridge.formats import BF16, E4M3, FP8, FP32, Box, Format, Region, TensorSpec
from fp8sync.bridge.plan.planner import summarize_ways
from tests.support import oracle
from tests.support.layouts import assert_same_shard, poisoned, random_grid, sliced, sync_between


def weight(rows=448, cols=300, seed=0, **magnitudes):
    return oracle.blocky(rows, cols, torch.Generator().manual_seed(seed), **magnitudes)


def whole(shape, format, *tensors):
    """A shard that is all of the tensor "w": the given tensors, or else poison."""
    spec = TensorSpec("w", tuple(shape), format)
    return Shard(Region(spec, spec.box), *tensors) if tensors else poisoned(Region(spec, spec.box))


@pytest.mark.parametrize(("unit", "how"), [(128, "quantized"), (50, "quantized on arrival")])
@pytest.mark.parametrize("seed", range(4))
def test_bf16_shards_become_the_fp8_of_the_whole_tensor(seed, unit, how):
    values = weight(seed=seed)
    spec = TensorSpec("w", values.shape, BF16)
    goal = TensorSpec("w", values.shape, FP8)
    boxes = [Box(0, 0, unit * 2, 300), Box(unit * 2, 0, 448, unit), Box(unit * 2, unit, 448, 300)]
    targets = [poisoned(Region(goal, box)) for box in random_grid(random.Random(seed), goal, 128)]
    report = sync_between([[sliced({"w": values}, Region(spec, box))] for box in boxes], [[targets]], link="tcp")
    data, scales = oracle.quantize(values)
    for shard in targets:
        assert_same_shard(shard, sliced({"w": data, "w_scale_inv": scales}, shard.region))
    # With cuts inside blocks, some targets can still be quantized at the source, and the report names one way.
    assert report.converted["w"].startswith("quantized")
    if unit == 128:
        assert report.converted == {"w": how}
        assert report.bytes_sent == goal.nbytes


def test_fp8_into_bf16_is_dequantized_never_copied():
    data, scales = oracle.quantize(weight())
    target = whole(data.shape, BF16)
    report = sync_between([[whole(data.shape, FP8, data, scales)]], [[[target]]])
    assert report.converted == {"w": "dequantized"} and report.verified
    assert torch.equal(target.data.float(), oracle.dequantize(data, scales))


def test_scales_stored_as_bf16_are_widened_beside_the_same_bytes():
    data, scales = oracle.quantize(weight(), pow2=False)
    source = whole(data.shape, Format(E4M3, (128, 128), "bfloat16"), data, scales.bfloat16())
    target = whole(data.shape, FP8)
    report = sync_between([[source]], [[[target]]])
    assert report.converted == {"w": "scales widened"} and report.verified
    assert oracle.same_bits(target.data, data)
    assert torch.equal(target.scale, scales.bfloat16().float())


def test_floats_are_cast_and_integers_are_not():
    values = weight().float() + 1e-5
    target = whole((448, 300), BF16)
    assert sync_between([[whole(values.shape, FP32, values)]], [[[target]]]).converted == {"w": "cast"}
    assert oracle.same_bits(target.data, values.bfloat16())
    with pytest.raises(RefusedError, match="w: it is int32 in the trainer and bfloat16"):
        sync_between([[whole(values.shape, Format("int32"), values.int())]], [[[target]]])


def unaligned_shards(values, cut=224):
    """The shards of two ranks, and the values that they stand for.

    Each rank's blocks start at its own corner. The scale shapes add up as if they did not.
    """
    spec = TensorSpec("w", values.shape, FP8)
    ranks = []
    for top, bottom in ((0, cut), (cut, len(values))):
        region = Region(spec, Box(top, 0, bottom, values.shape[1]), grid=(top % 128, 0))
        ranks.append([Shard(region, *oracle.quantize(values[top:bottom]))])
    return ranks, torch.cat([oracle.dequantize(shard.data, shard.scale) for (shard,) in ranks])


def test_blocks_that_do_not_line_up_are_refused_before_any_byte_moves():
    """As with heads of 64, or an expert that is cut inside a block."""
    target = whole((448, 300), FP8)
    with pytest.raises(RefusedError, match=r"w: .* at row 224.*regrid=True"):
        sync_between(unaligned_shards(weight())[0], [[[target]]])
    assert (target.data.view(torch.uint8) == 0xFF).all()


def test_regridding_changes_values_only_where_they_underflow():
    shards, values = unaligned_shards(torch.cat([weight(224), weight(224) / 4096]))
    target = whole((448, 300), FP8)
    report = sync_between(shards, [[[target]]], regrid=True)
    change = (oracle.dequantize(target.data, target.scale) - values).abs()
    smallest_normal = oracle.spread(target.scale, values.shape) * 2**-6
    assert change.any()
    assert not change[values.abs() >= smallest_normal].any()
    assert report.converted == {"w": "re-gridded"}
    assert report.engines[0].max_errors == {"w": change.max().item()}


def test_a_tensor_whose_regions_are_converted_in_different_ways_is_reported_by_the_least_mild():
    ways = [("w", "re-gridded"), ("w", "scales widened"), ("v", "quantized"), ("v", "quantized on arrival")]
    assert summarize_ways(ways) == summarize_ways(ways[::-1]) == {"w": "re-gridded", "v": "quantized on arrival"}
