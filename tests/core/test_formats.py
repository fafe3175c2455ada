"""The formats besides blockwise FP8 through whole syncs, against slices of the oracle's planes."""

import random

import pytest
import torch

from fp8sync.adapters.tensors import Shard, ShardSink, ShardSource
from fp8sync.bridge import (
    BF16,
    NVFP4,
    Bridge,
    DivergedError,
    Format,
    Receiver,
    RefusedError,
    Region,
    Remote,
    TensorSpec,
    VerificationError,
    kernels,
)
from fp8sync.bridge.payload import buckets
from fp8sync.bridge.plan import planner
from tests.support import oracle, oracle_formats
from tests.support.layouts import poisoned, random_grid, sync_between
from tests.support.oracle_formats import NAMES
from tests.support.regions import region, weight
from tests.support.rigs import on_ranks

SHARED = ("fp8-tensor", "fp8-channel", "nvfp4")  # the formats with a scale that several shards share


def plain(name, values, box=None):
    place = region(name, values.shape, BF16, box)
    top, left, bottom, right = place.box
    return Shard(place, values.flatten(0, -2)[top:bottom, left:right])


def quantized(name, format, values, box=None, amax=None):
    place = region(name, values.shape, format, box)
    return Shard(place, *oracle_formats.part(format, oracle_formats.quantize(format, values, amax), place.box))


def assert_holds(shard, planes):
    assert len(shard.planes) == len(planes)
    assert all(map(oracle.same_bits, shard.planes, planes)), shard.region


def scatter(chance, spec, ranks, make):
    """The tensor cut at multiples of 32, and each part given to one rank or several."""
    shards = [[] for _ in range(ranks)]
    for box in random_grid(chance, spec, 32):
        for rank in chance.sample(range(ranks), chance.randint(1, ranks)):
            shards[rank].append(make(box))
    return shards


@pytest.mark.parametrize("from_bf16", [False, True])
@pytest.mark.parametrize("format", NAMES)
@pytest.mark.parametrize("seed", range(4))
def test_random_pairs_of_layouts(seed, format, from_bf16, monkeypatch):
    chance = random.Random(f"{seed} {format} {from_bf16}")
    if seed % 2:
        monkeypatch.setattr(buckets, "BUCKET_BYTES", 20_000)
        monkeypatch.setattr(planner, "MOST_QUANTIZED_VALUES", 1)
    values = weight(seed, chance.randint(1, 400), 32 * chance.randint(1, 9))
    spec = TensorSpec("w", tuple(values.shape), Format.named(format))
    make = (lambda box: plain("w", values, box)) if from_bf16 else (lambda box: quantized("w", format, values, box))
    trainer = scatter(chance, spec, chance.randint(1, 3), make)
    engines = [scatter(chance, spec, chance.randint(1, 3), lambda box: poisoned(Region(spec, box))) for _ in range(2)]
    options = [{"link": "local"}, {"link": "shm", "staged": True}, {"link": "tcp", "delta": True}, {"link": "tcp"}]
    report = sync_between(trainer, engines, **options[seed])
    assert report.verified and report.converted == ({"w": "quantized"} if from_bf16 else {})
    for shard in (shard for engine in engines for rank in engine for shard in rank):
        assert_holds(shard, quantized("w", format, values, shard.region.box).planes)


def sync(trainer, engine, fused=(), method="sync", **options):
    """From the shards of each trainer rank into those of one receiver. Returns each rank's report or error."""
    with Receiver(ShardSink(engine, fused=fused)) as receiver:

        def work(group):
            source = ShardSource(trainer[group.rank() if group else 0], group=group)
            with Bridge(source, [Remote(receiver.address)], **options) as bridge:
                return bridge.sync() if method == "sync" else bridge.start_sync().result()

        return on_ranks(len(trainer), work)


def is_untouched(shards):
    return all((oracle.raw(plane) == 0xFF).all() for shard in shards for plane in shard.planes)


@pytest.mark.parametrize("method", ["sync", "start_sync"])
@pytest.mark.parametrize("format", ["fp8-tensor", "nvfp4"])
def test_fused_tensors_on_different_ranks_are_quantized_with_one_scale(format, method):
    weights = {"gate": weight(0), "up": weight(1) * 7, "down": weight(2)}
    engine = [poisoned(region(name, values.shape, format)) for name, values in weights.items()]
    trainer = [[plain("gate", weights["gate"]), plain("down", weights["down"])], [plain("up", weights["up"])]]
    assert all(report.verified for report in sync(trainer, engine, [["gate", "up"]], method))
    for shard, amax in zip(engine, [weights["up"].abs().max()] * 2 + [None], strict=True):
        assert_holds(shard, oracle_formats.quantize(format, weights[shard.region.spec.name], amax))


@pytest.mark.parametrize("format", NAMES)
def test_each_matrix_of_a_stack_has_its_own_scales(format):
    stack = torch.stack([weight(seed, 40) * 4**seed for seed in range(3)])
    target = poisoned(region("experts", stack.shape, format))
    trainer = [[plain("experts", stack, (0, 0, 50, 96))], [plain("experts", stack, (50, 0, 120, 96))]]
    assert sync(trainer, [target])[0].verified
    by_matrix = [oracle_formats.quantize(format, matrix) for matrix in stack]
    assert_holds(target, [torch.cat(planes) for planes in zip(*by_matrix, strict=True)])


@pytest.mark.parametrize("format", NAMES)
def test_a_matrix_that_the_engine_holds_transposed_is_quantized_down_its_columns(format):
    values = weight(0)
    target = poisoned(region("w", values.T.shape, Format.named(format).transposed()))
    trainer = [
        [plain("w", values.T.contiguous(), (0, 0, 32, 64))],
        [plain("w", values.T.contiguous(), (32, 0, 96, 64))],
    ]
    assert sync(trainer, [target])[0].verified
    assert_holds(target, [plane.T for plane in oracle_formats.quantize(format, values)])


def halves_with_their_own_scales(format, values):
    boxes = (0, 0, 64, 64), (0, 64, 64, 96)
    planes = [oracle_formats.quantize(format, values[:, left:right]) for _, left, _, right in boxes]
    shards = [Shard(region("w", values.shape, format, box), *each) for box, each in zip(boxes, planes, strict=True)]
    return [[shard] for shard in shards], torch.cat([oracle_formats.dequantize(format, each) for each in planes], 1)


@pytest.mark.parametrize("format", SHARED)
def test_shards_with_different_scales_are_refused_by_name_or_requantized_on_request(format):
    trainer, decoded = halves_with_their_own_scales(format, weight(0))
    target = poisoned(region("w", decoded.shape, format))
    for error in sync(trainer, [target]):
        assert isinstance(error, RefusedError) and "w has " in str(error) and "another of its shards" in str(error)
    assert is_untouched([target])
    report = sync(trainer, [target], regrid=True)[0]
    served = oracle_formats.dequantize(format, target.planes)
    assert report.converted == {"w": "re-gridded"} and not report.verified
    assert report.engines[0].max_errors["w"] == pytest.approx(float((served - decoded).abs().max()))
    assert (served - decoded).norm() < decoded.norm() * (0.15 if format == "nvfp4" else 0.04)


@pytest.mark.parametrize("format", SHARED)
def test_shards_with_different_scales_go_exactly_to_ranks_that_are_cut_alike(format):
    trainer, _ = halves_with_their_own_scales(format, weight(0))
    engine = [[poisoned(shard.region)] for (shard,) in trainer]
    assert sync_between(trainer, [engine]).exact
    for (target,), (source,) in zip(engine, trainer, strict=True):
        assert_holds(target, source.planes)


def test_fused_tensors_must_have_the_same_scale_in_each_sync():
    q, k = (quantized(name, "nvfp4", weight(seed), amax=2.0) for seed, name in enumerate("qk"))
    engine = [poisoned(q.region), poisoned(k.region)]
    with Receiver(ShardSink(engine, fused=[["q", "k"]])) as receiver:
        with Bridge(ShardSource([q, k]), [Remote(receiver.address)]) as bridge:
            assert bridge.sync().exact
            first = [plane.clone() for plane in k.planes]
            k.tensor_scale.mul_(2)
            with pytest.raises(RefusedError, match=r"k has 0\.00148.*, and q 0\.00074"):
                bridge.sync()
            assert receiver.status.whole
            assert_holds(engine[1], first)
            q.tensor_scale.mul_(2)
            assert bridge.sync().exact
    assert_holds(engine[1], k.planes)


def test_fused_tensors_of_which_only_one_is_quantized_already_are_refused():
    trainer = [quantized("q", "nvfp4", weight(0)), plain("k", weight(1))]
    engine = [poisoned(region(name, (64, 96), "nvfp4")) for name in "qk"]
    (error,) = sync([trainer], engine, [["q", "k"]])
    assert isinstance(error, RefusedError) and "one scale for q, k" in str(error) and is_untouched(engine)


@pytest.mark.parametrize("format", NAMES)
def test_another_format_is_refused_by_name_or_requantized_and_any_is_dequantized(format):
    source = quantized("w", format, weight(0, 128, 128))
    decoded = oracle_formats.dequantize(format, source.planes)
    blockwise, unquantized = (poisoned(region("w", decoded.shape, kind)) for kind in ("fp8-block", BF16))
    (error,) = sync([[source]], [blockwise])
    assert isinstance(error, RefusedError) and f"w: it is {format} in the trainer" in str(error)
    assert sync([[source]], [blockwise], regrid=True)[0].converted == {"w": "re-gridded"}
    assert_holds(blockwise, oracle.quantize(decoded, compute_dtype=torch.float32))
    assert sync([[source]], [unquantized])[0].converted == {"w": "dequantized"}
    assert_holds(unquantized, [decoded.bfloat16()])


def test_a_tensor_scale_that_the_engine_keeps_as_a_divisor():
    values = weight(0)
    data, scales, factor = oracle_formats.quantize("nvfp4", values)
    target = poisoned(region("w", values.shape, Format(NVFP4.dtype, NVFP4.block, NVFP4.scale, "divisor")))
    source = quantized("w", "nvfp4", values)
    (report,) = sync([[source]], [target])
    assert report.converted == {"w": "tensor scale inverted"} and report.verified
    for bad in (torch.inf, -1.0, 1e-40):  # the last has no finite reciprocal
        source.planes[-1].fill_(bad)
        assert isinstance(sync([[source]], [target])[0], DivergedError)
    assert_holds(target, [data, scales, torch.ones(1, 1) / factor])
    assert sync([[plain("w", values)]], [target])[0].verified
    assert_holds(target, [data, scales, torch.full((1, 1), 2688.0) / values.abs().max().float()])


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4", "mxfp4"])
def test_an_engine_that_cuts_a_block_is_refused(format):
    values = weight(0)
    (error,) = sync([[plain("w", values)]], [poisoned(region("w", values.shape, format, (0, 0, 64, 40)))])
    assert isinstance(error, RefusedError) and f"splits the blocks of {format}" in str(error)


PLANES = [(format, index) for format in NAMES for index in range(len(Format.named(format).planes))]
NAN_BYTES = {torch.float8_e4m3fn: [0x7F], torch.uint8: [0xFF], torch.float32: [0, 0, 0xC0, 0x7F]}


@pytest.mark.parametrize(("format", "index"), PLANES)
def test_a_flipped_bit_in_any_plane_fails_the_sync(format, index, monkeypatch):
    source = quantized("w", format, weight(0))
    target, copy = poisoned(source.region), kernels.copy

    def copy_and_flip(*arguments, **keywords):
        copy(*arguments, **keywords)
        target.planes[index].view(torch.uint8)[-1, -1] ^= 1

    monkeypatch.setattr(kernels, "copy", copy_and_flip)
    (error,) = sync([[source]], [target], link="local")
    assert isinstance(error, VerificationError) and "w" in str(error)


@pytest.mark.parametrize(("format", "index"), [each for each in PLANES if each not in (("nvfp4", 0), ("mxfp4", 0))])
def test_a_nan_in_any_plane_that_can_hold_one_leaves_the_engine_untouched(format, index):
    source = quantized("w", format, weight(0))
    nan = torch.tensor(NAN_BYTES[source.planes[index].dtype], dtype=torch.uint8)
    source.planes[index].view(torch.uint8)[-1, -len(nan) :] = nan
    target = poisoned(source.region)
    (error,) = sync([[source]], [target])
    assert isinstance(error, DivergedError) and is_untouched([target])


def test_every_power_of_two_is_a_valid_scale():
    source = quantized("w", "mxfp4", weight(0, 255, 32))
    source.scale[:, 0] = torch.arange(255)
    target = poisoned(source.region)
    assert sync([[source]], [target])[0].exact
    assert_holds(target, source.planes)


@pytest.mark.parametrize("bad", [torch.nan, -torch.inf])
@pytest.mark.parametrize("format", NAMES)
def test_a_diverged_value_in_the_last_bucket_leaves_the_engine_untouched(monkeypatch, format, bad):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 1)
    values = {"v": weight(0), "w": weight(1)}
    values["w"][-1, -1] = bad
    targets = [poisoned(region(name, each.shape, format)) for name, each in values.items()]
    (error,) = sync([[plain(name, each) for name, each in values.items()]], targets)
    assert isinstance(error, DivergedError) and " in w" in str(error)
    assert is_untouched(targets)


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("bad", [torch.nan, -torch.inf])
@pytest.mark.parametrize("format", NAMES)
def test_a_diverged_shard_on_another_rank_is_not_quantized(format, bad, verify):
    values = weight(0)
    values[-1, -1] = bad
    target = poisoned(region("w", values.shape, format))
    for error in sync(
        [[plain("w", values, (0, 0, 32, 96))], [plain("w", values, (32, 0, 64, 96))]], [target], verify=verify
    ):
        assert isinstance(error, DivergedError) and " in w" in str(error)
    assert is_untouched([target])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("format", NAMES)
def test_quantizing_and_dequantizing_equal_the_oracle_on_random_zero_and_extreme_blocks(format, dtype):
    weights = oracle_formats.awkward_weights(dtype)
    stored = Format(str(dtype).removeprefix("torch."))
    trainer = [Shard(region(name, values.shape, stored), values) for name, values in weights.items()]
    engine = [poisoned(region(name, values.shape, format)) for name, values in weights.items()]
    decoded = [poisoned(region(name, values.shape, Format("float32"))) for name, values in weights.items()]
    assert sync([trainer], engine)[0].verified
    for shard, values in zip(engine, weights.values(), strict=True):
        assert_holds(shard, oracle_formats.quantize(format, values))
    if format.startswith("mx") and dtype != torch.float16:  # the largest BF16 has been rounded up to 2 ** 128
        assert isinstance(sync([engine], decoded)[0], DivergedError) and is_untouched(decoded)
        largest = list(weights).index("largest")
        del engine[largest], decoded[largest]
    assert sync([engine], decoded)[0].verified
    for shard, floats in zip(engine, decoded, strict=True):
        assert_holds(floats, [oracle_formats.dequantize(format, shard.planes)])
