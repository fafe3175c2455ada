"""Ranks that offer the same tensor must hold the same values."""

import pytest
import torch

from fp8sync.adapters.checkpoint import export_checkpoint
from fp8sync.adapters.stream import StreamSource
from fp8sync.adapters.tensors import Shard, ShardSink, ShardSource, TensorSource, shards_of
from fp8sync.bridge import Bridge, Receiver, RefusedError, Remote, status_of
from fp8sync.bridge.formats import FP32, Box, Region, TensorSpec
from tests.support import oracle
from tests.support.rigs import Collector, on_ranks


def weights():
    generator = torch.Generator().manual_seed(0)
    data, scales = oracle.quantize(oracle.blocky(512, 256, generator))
    plain = {"embed.weight": torch.randn(700, 33, generator=generator), "steps": torch.arange(5)}
    return {"q.weight": data, "q.weight_scale_inv": scales, **plain}


def in_memory(tensors, group):
    return TensorSource(tensors, group=group)


def streamed(tensors, group):
    return StreamSource(tensors.items, group=group)


def flip_the_last_bit(tensor):
    tensor.view(torch.uint8).view(-1)[-tensor.itemsize] ^= 1


@pytest.mark.parametrize("method", ["sync", "start_sync"])
@pytest.mark.parametrize("source", [in_memory, streamed])
def test_one_bit_on_one_rank_is_refused_on_all_before_the_write(source, method):
    served = {name: torch.zeros_like(tensor) for name, tensor in weights().items()}

    def work(group):
        tensors = weights()
        with Bridge(source(tensors, group), [Remote(receiver.address)]) as bridge:
            sync = bridge.sync if method == "sync" else lambda: bridge.start_sync().result()
            for version, (name, tensor) in enumerate(tensors.items()):
                culprit = 1 + version % 2
                if group.rank() == culprit:
                    flip_the_last_bit(tensor)
                with pytest.raises(
                    RefusedError, match=rf"of {name.removesuffix('_scale_inv')} \(ranks 0 and {culprit}\)\."
                ):
                    sync()
                status = status_of(Remote(receiver.address))
                assert status.whole and status.version == version
                if group.rank() == culprit:
                    flip_the_last_bit(tensor)
                assert sync().verified

    with Receiver(ShardSink(shards_of(served))) as receiver:
        assert on_ranks(3, work) == [None] * 3
    oracle.assert_same(served, weights())


@pytest.mark.parametrize("drifted", [None, 3])
def test_each_shard_is_compared_among_its_own_holders_for_an_engine_that_joins_late(drifted):
    spec = TensorSpec("w", (4, 8), FP32)

    def work(group):
        half = group.rank() % 2
        values = torch.full((2, 8), half + 0.5 * (group.rank() == drifted))
        source = ShardSource([Shard(Region(spec, Box(2 * half, 0, 2 * half + 2, 8)), values)], group=group)
        with Bridge(source, [first.engine]) as bridge:
            bridge.remove(first.engine)
            bridge.add(collector.engine)
            return bridge.sync()

    with Collector() as first, Collector() as collector:
        results = on_ranks(4, work)
    if drifted is None:
        assert collector.latest["w"][:, 0].tolist() == [0, 0, 1, 1]
    else:
        assert all(isinstance(each, RefusedError) and "w (ranks 1 and 3)" in str(each) for each in results)
        assert not collector.versions


def test_a_tensor_that_the_engine_does_not_take_may_differ():
    served = {"w": torch.zeros(8)}

    def work(group):
        source = TensorSource({"w": torch.ones(8), "counter": torch.tensor([group.rank()])}, group=group)
        with Bridge(source, [Remote(receiver.address)]) as bridge:
            return bridge.sync().left_out

    with Receiver(ShardSink(shards_of(served))) as receiver:
        assert on_ranks(2, work) == [["counter"]] * 2
    assert served["w"].eq(1).all()


def test_an_export_of_unequal_replicas_is_refused(tmp_path):
    def work(group):
        tensors = {"o_proj.weight": torch.full((256, 128), float(group.rank()))}
        export_checkpoint(TensorSource(tensors, group=group), tmp_path / "out")

    assert all(isinstance(each, RefusedError) and "o_proj" in str(each) for each in on_ranks(2, work))
    assert not (tmp_path / "out").exists()
