"""The sender casts, dequantizes and widens scales, so the engine verifies such tensors where they lie."""

import itertools

import pytest
import torch

from fp8sync.adapters.stream import StreamSource
from fp8sync.adapters.tensors import Shard, ShardSink, ShardSource, TensorSource, shards_of
from fp8sync.bridge import Bridge, Receiver, Remote
from fp8sync.bridge.formats import DTYPES, FLOATS, Format, Region, TensorSpec, dtype_name
from fp8sync.bridge.kernels.quantizer import Quantizer
from fp8sync.bridge.payload import buckets
from fp8sync.bridge.plan import planner
from tests import oracle
from tests.core.test_compute_dtype import blank, cut_inside_a_block, masters
from tests.core.test_feeds import Making

WINDOW = 100_000
SHAPES = {"embed.weight": (1100, 200), "norm.weight": (77,), "long.bias": (70_001,), "gain": (), "conv": (6, 1, 4)}
PAIRS = list(itertools.permutations(FLOATS, 2))


@pytest.fixture(params=["at once", "in bands"])
def window(request, monkeypatch):
    if request.param == "in bands":
        monkeypatch.setattr(buckets, "BUCKET_BYTES", WINDOW)
        monkeypatch.setattr(planner, "MOST_QUANTIZED_VALUES", WINDOW // 2)
    return buckets.BUCKET_BYTES


def weights(seed, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator).to(dtype) for name, shape in SHAPES.items()}


def streamed(tensors):
    return StreamSource(tensors.items)


def cast_with_kernel(matrices, dtype, device):
    shards = []
    for number, matrix in enumerate(matrices):
        source, target = (
            TensorSpec(f"{number}{t}", matrix.shape, Format(t)) for t in (dtype_name(matrix.dtype), dtype)
        )
        shards += [Shard(Region(source, source.box), matrix), Shard.empty(Region(target, target.box), matrix.device)]
    layout = ShardSource(shards).layout()
    Quantizer(list(zip(layout.held[::2], layout.held[1::2], strict=True)), layout.device, True).run(layout.locate())
    return [shard.data.cpu() for shard in shards[1::2]]


def check_kernel(device):
    """Ragged and strided matrices, with ties, subnormals, and values that overflow."""
    generator = torch.Generator().manual_seed(0)
    edges = [0.0, -0.0, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11, 1e-40, 3e-8, 65520, -3.4e38, -torch.inf]
    for have, want in PAIRS:
        wide = torch.randn(70, 160, generator=generator) * 2.0 ** torch.randint(-30, 20, (70, 1), generator=generator)
        wide[0, : len(edges)] = torch.tensor(edges)
        wide = wide.to(DTYPES[have]).to(device)
        matrices = [wide, wide[:3, 1:132], wide[:2, :48]]
        for matrix, got in zip(matrices, cast_with_kernel(matrices, want, device), strict=True):
            assert oracle.same_bits(got, matrix.cpu().to(DTYPES[want])), (have, want, matrix.shape)


@pytest.mark.parametrize(("have", "want"), PAIRS)
def test_each_float_type_travels_in_the_engines_and_is_verified(window, arenas, have, want):
    tensors, served = weights(0, DTYPES[have]), weights(9, DTYPES[want])
    with Receiver(ShardSink(shards_of(served))) as receiver:
        with Bridge(TensorSource(tensors), [Remote(receiver.address)], link="tcp") as bridge:
            report = bridge.sync()
    oracle.assert_same(served, {name: tensor.to(DTYPES[want]) for name, tensor in tensors.items()})
    assert report.verified and report.converted == dict.fromkeys(SHAPES, "cast")
    assert report.bytes_sent == sum(tensor.nbytes for tensor in served.values())
    (only_buffer,) = [size for size, _ in arenas if size]
    assert only_buffer <= window


@pytest.mark.parametrize("options", [{}, {"staged": True}, {"link": "tcp", "delta": True}], ids=str)
@pytest.mark.parametrize("source", [TensorSource, Making, streamed])
def test_masters_follow_training_from_each_kind_of_source(window, source, options):
    tensors, served = weights(0), weights(9, torch.bfloat16)
    with Receiver(ShardSink(shards_of(served))) as receiver:
        with Bridge(source(tensors), [Remote(receiver.address)], **options) as bridge:
            for seed, sync in enumerate([bridge.sync, bridge.sync, lambda: bridge.start_sync().result()]):
                tensors.update(weights(seed))
                assert sync().verified
                oracle.assert_same(served, weights(seed, torch.bfloat16))


@pytest.mark.parametrize("source", [TensorSource, streamed])
def test_fp8_is_dequantized_by_the_sender(window, source):
    data, scales = oracle.quantize(oracle.blocky(600, 300, torch.Generator().manual_seed(0)), pow2=False)
    served = {"w": torch.zeros(600, 300, dtype=torch.bfloat16)}
    with Receiver(ShardSink(shards_of(served))) as receiver:
        with Bridge(source({"w": data, "w_scale_inv": scales}), [Remote(receiver.address)]) as bridge:
            assert bridge.sync().verified
    assert oracle.same_bits(served["w"], oracle.dequantize(data, scales).bfloat16())


@pytest.mark.parametrize("source", [TensorSource, streamed])
def test_scales_are_widened_by_the_sender_also_beside_bands(window, source):
    data, scales = oracle.quantize(oracle.blocky(600, 300, torch.Generator().manual_seed(0)))
    tensors = weights(0) | {"w": data, "w_scale_inv": scales.bfloat16()}
    served = weights(9, torch.bfloat16) | {"w": torch.zeros_like(data), "w_scale_inv": torch.zeros_like(scales)}
    with Receiver(ShardSink(shards_of(served))) as receiver:
        with Bridge(source(tensors), [Remote(receiver.address)]) as bridge:
            for factor in (2, 4):
                tensors["w_scale_inv"] *= 2
                assert bridge.sync().verified
                oracle.assert_same(served, weights(0, torch.bfloat16) | {"w": data, "w_scale_inv": scales * factor})


def test_release_frees_the_trainers_window(arenas):
    served = weights(9, torch.bfloat16)
    with Receiver(ShardSink(shards_of(served))) as receiver:
        with Bridge(TensorSource(weights(0)), [Remote(receiver.address)]) as bridge:
            for _ in range(2):
                served["embed.weight"].zero_()
                bridge.sync()
                oracle.assert_same(served, weights(0, torch.bfloat16))
                bridge.release()
                assert {storage.expired() for size, storage in arenas if size} == {True}


def test_an_engine_that_converts_on_arrival_keeps_no_scratch_memory(arenas):
    with Receiver(ShardSink(shards_of(blank()))) as receiver:
        with Bridge(cut_inside_a_block(masters()), [Remote(receiver.address)]) as bridge:
            for _ in range(2):
                bridge.sync()
                assert {storage.expired() for size, storage in arenas if size} == {True}
