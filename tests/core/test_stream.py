"""A source over a stream of named tensors."""

import itertools

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from fp8sync.adapters.checkpoint import export_checkpoint
from fp8sync.adapters.stream import StreamSource
from fp8sync.adapters.tensors import ShardSink, shards_of
from fp8sync.bridge import Bridge, DivergedError, InputError, Receiver, Remote, status_of
from tests.support import oracle
from tests.support.commands import read_checkpoint
from tests.support.rigs import Collector, on_ranks


def weights(seed):
    generator = torch.Generator().manual_seed(seed)
    tensors = {f"{layer}.o_proj.weight": oracle.blocky(384, 256, generator).float() * 1.001 for layer in range(6)}
    return tensors | {"norm.weight": torch.randn(77, generator=generator)}


class Trainer:
    """Yields copies, as a gather would, and counts its passes and the copies that are alive at once."""

    def __init__(self, tensors):
        self.tensors, self.passes, self.most_alive = tensors, 0, 0

    def stream(self):
        made = []
        for name, tensor in self.tensors.items():
            copy = tensor.mT.contiguous().mT.clone() if name.startswith("0.") else tensor.clone()  # any strides will do
            made.append(StorageWeakRef(copy.untyped_storage()))
            self.most_alive = max(self.most_alive, sum(not storage.expired() for storage in made))
            yield name, copy
            del copy
        self.passes += 1


@pytest.fixture
def engine():
    served = oracle.quantize_all(weights(9))
    with Receiver(ShardSink(shards_of(served))) as receiver:
        engine = Remote(receiver.address)
        engine.served = served
        yield engine


def test_one_pass_serves_all_engines_and_keeps_no_tensor(engine):
    trainer = Trainer(weights(0))
    with Collector() as collector, Bridge(StreamSource(trainer.stream), [engine]) as bridge:
        bridge.sync()
        bridge.add(collector.engine)
        for seed, sync in ((1, bridge.sync), (2, lambda: bridge.start_sync().result())):
            trainer.tensors, trainer.passes = weights(seed), 0
            report = sync()
            assert trainer.passes == 1
            oracle.assert_same(engine.served, oracle.quantize_all(weights(seed)))
            oracle.assert_same(collector.latest, weights(seed))
    assert trainer.most_alive <= 2
    assert set(report.converted.values()) == {"quantized"}


def test_fp8_tensors_and_their_scales_may_come_in_any_order():
    trainer = Trainer(oracle.small_model(0))
    with Collector() as collector, Bridge(StreamSource(trainer.stream), [collector.engine]) as bridge:
        trainer.tensors = dict(reversed(oracle.small_model(1).items()))
        assert bridge.sync().exact
    oracle.assert_same(collector.latest, oracle.small_model(1))


def test_ranks_share_the_sending_and_each_reads_its_stream_to_the_end(engine, tmp_path):
    def sync(group):
        trainer = Trainer(weights(1))
        source = StreamSource(trainer.stream, group=group)
        with Bridge(source, [engine]) as bridge:
            report = bridge.sync()
        export_checkpoint(source, tmp_path / "exported")
        return trainer.passes, report.bytes_by_rank

    for passes, bytes_by_rank in on_ranks(3, sync):
        assert passes == 3  # to learn, to sync and to export
        assert max(bytes_by_rank) < 1.2 * min(bytes_by_rank)
    oracle.assert_same(engine.served, oracle.quantize_all(weights(1)))
    oracle.assert_same(read_checkpoint(tmp_path / "exported"), oracle.quantize_all(weights(1)))


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"3.o_proj.weight": None}, InputError),
        ({"3.o_proj.weight": torch.ones(384, 128)}, InputError),
        ({"3.o_proj.weight": torch.ones(384, 256).half()}, InputError),
        ({"3.o_proj.weight.new": torch.ones(1)}, InputError),
        ({"3.o_proj.weight": torch.full((384, 256), torch.inf)}, DivergedError),
        ({"3.o_proj.weight": torch.full((384, 256), torch.nan)}, DivergedError),
    ],
)
def test_a_stream_that_changes_or_diverges_is_refused_before_the_engine_is_touched(engine, changes, error):
    trainer = Trainer(weights(0))
    with Bridge(StreamSource(trainer.stream), [engine]) as bridge:
        bridge.sync()
        trainer.tensors = {name: tensor for name, tensor in (weights(1) | changes).items() if tensor is not None}
        with pytest.raises(error, match=r"3\.o_proj\.weight"):
            bridge.sync()
        assert status_of(engine).whole
        oracle.assert_same(engine.served, oracle.quantize_all(weights(0)))
        trainer.tensors = weights(2)
        bridge.sync()
    oracle.assert_same(engine.served, oracle.quantize_all(weights(2)))


def test_streams_that_cannot_be_used_are_named():
    with pytest.raises(InputError, match="pass the function"):
        StreamSource(iter(weights(0).items()))
    for pairs, reason in (([], "empty"), ([("w", torch.ones(1))] * 2, "w twice"), ([("w", 1.0)], "not a plain tensor")):
        with pytest.raises(InputError, match=reason):
            StreamSource(pairs.copy).layout()


@pytest.mark.parametrize(("elements", "last"), [(1, 100), (1 << 36, 8)])
def test_a_stream_that_never_ends_is_stopped_at_the_limits(monkeypatch, elements, last):
    monkeypatch.setattr("fp8sync.adapters.stream.MAX_TENSORS", 100)
    tensor = torch.ones(1).expand(elements)
    with pytest.raises(InputError, match=f"100 tensors or 2 TiB at w{last}: does it never end"):
        StreamSource(lambda: ((f"w{number}", tensor) for number in itertools.count())).layout()
