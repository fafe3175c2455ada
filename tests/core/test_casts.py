"""The sender casts, dequantizes and widens scales, so the engine verifies such tensors where they lie."""

import pytest
import torch

from fp8sync.adapters.tensors import ShardSink, TensorSource, shards_of
from fp8sync.bridge import Bridge, Receiver, Remote, SyncError
from fp8sync.bridge.formats import DTYPES
from tests.support import oracle
from tests.support.casts import PAIRS, SHAPES, streamed, weights
from tests.support.feeds import Making
from tests.support.masters import blank, cut_inside_a_block, masters


@pytest.mark.parametrize(("have", "want"), PAIRS)
def test_each_float_type_travels_in_the_engines_and_is_verified(bucket_bytes, arenas, have, want):
    tensors, served = weights(0, DTYPES[have]), weights(9, DTYPES[want])
    with Receiver(ShardSink(shards_of(served))) as receiver:
        with Bridge(TensorSource(tensors), [Remote(receiver.address)], link="tcp") as bridge:
            report = bridge.sync()
    oracle.assert_same(served, {name: tensor.to(DTYPES[want]) for name, tensor in tensors.items()})
    assert report.verified and report.converted == dict.fromkeys(SHAPES, "cast")
    assert report.bytes_sent == sum(tensor.nbytes for tensor in served.values())
    (only_buffer,) = [size for size, _ in arenas if size]
    assert only_buffer <= bucket_bytes


@pytest.mark.parametrize("options", [{}, {"staged": True}, {"link": "tcp", "delta": True}], ids=str)
@pytest.mark.parametrize("source", [TensorSource, Making, streamed])
def test_masters_follow_training_from_each_kind_of_source(bucket_bytes, source, options):
    tensors, served = weights(0), weights(9, torch.bfloat16)
    with Receiver(ShardSink(shards_of(served))) as receiver:
        with Bridge(source(tensors), [Remote(receiver.address)], **options) as bridge:
            for seed, sync in enumerate([bridge.sync, bridge.sync, lambda: bridge.start_sync().result()]):
                tensors.update(weights(seed))
                assert sync().verified
                oracle.assert_same(served, weights(seed, torch.bfloat16))


@pytest.mark.parametrize("source", [TensorSource, streamed])
def test_fp8_is_dequantized_by_the_sender(bucket_bytes, source):
    data, scales = oracle.quantize(oracle.blocky(600, 300, torch.Generator().manual_seed(0)), pow2=False)
    served = {"w": torch.zeros(600, 300, dtype=torch.bfloat16)}
    with Receiver(ShardSink(shards_of(served))) as receiver:
        with Bridge(source({"w": data, "w_scale_inv": scales}), [Remote(receiver.address)]) as bridge:
            assert bridge.sync().verified
    assert oracle.same_bits(served["w"], oracle.dequantize(data, scales).bfloat16())


@pytest.mark.parametrize("source", [TensorSource, streamed])
def test_scales_are_widened_by_the_sender_also_beside_buckets(bucket_bytes, source):
    data, scales = oracle.quantize(oracle.blocky(600, 300, torch.Generator().manual_seed(0)))
    tensors = weights(0) | {"w": data, "w_scale_inv": scales.bfloat16()}
    served = weights(9, torch.bfloat16) | {"w": torch.zeros_like(data), "w_scale_inv": torch.zeros_like(scales)}
    with Receiver(ShardSink(shards_of(served))) as receiver:
        with Bridge(source(tensors), [Remote(receiver.address)]) as bridge:
            for factor in (2, 4):
                tensors["w_scale_inv"] *= 2
                assert bridge.sync().verified
                oracle.assert_same(served, weights(0, torch.bfloat16) | {"w": data, "w_scale_inv": scales * factor})


def test_release_frees_the_trainers_buffer(arenas):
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


@pytest.mark.parametrize("options", [{}, {"verify": False}, {"link": "tcp", "delta": True}], ids=str)
@pytest.mark.parametrize("source", [TensorSource, Making, streamed])
def test_a_table_of_indices_is_narrowed_unless_one_would_change(bucket_bytes, source, options):
    table = torch.arange(-3, 597).view(300, 2) * 3_000_001  # FP32 would round them
    served = {"table": torch.zeros(300, 2, dtype=torch.int32)}
    expected = table.int()
    with Receiver(ShardSink(shards_of(served))) as receiver:
        with Bridge(source({"table": table}), [Remote(receiver.address)], **options) as bridge:
            assert bridge.sync().verified == options.get("verify", True)
            assert torch.equal(served["table"], expected)
            table[7, 1] = 1 << 31
            with pytest.raises(SyncError, match=r"overflow.*table"):
                bridge.sync()
    assert torch.equal(served["table"], expected)
