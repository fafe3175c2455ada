"""Engines that share their GPUs with a trainer on several machines, with stand-ins for NCCL and the CUDA driver.

Each trainer rank claims a machine and a GPU of its own. tests/gpu runs the real libraries.
"""

import contextlib
import random
import secrets
import threading
from unittest import mock

import pytest

from fp8sync.adapters.tensors import ShardSink, ShardSource
from fp8sync.bridge import Bridge, InputError, PeerError, Receiver, Remote, SyncError, VerificationError
from fp8sync.bridge.formats import BF16, FP8, Box, Region, TensorSpec
from fp8sync.bridge.links import forward_rounds
from fp8sync.bridge.payload import buckets
from fp8sync.bridge.plan import planner
from fp8sync.bridge.sender.sync import Sync
from fp8sync.transport import cuda_ipc, nccl, site
from fp8sync.transport.errors import TransportError
from tests.support import oracle
from tests.support.layouts import (
    assert_same_shard,
    poisoned,
    random_layout,
    random_specs,
    random_values,
    sliced,
    tensors_in,
)
from tests.support.nccl_driver import Communicator
from tests.support.rigs import on_ranks

STAGING_BYTES = 1 << 20
SPECS = [TensorSpec("fp8", (768, 1024), FP8), TensorSpec("plain", (768, 700), BF16)]
FORWARDED = ("cuda_ipc", "nccl_forward")


def site_of(machine, process):
    return site.Site(f"host {machine}", f"{process} {machine}", f"gpu {machine}", (f"gpu {machine}",), "2.28.9")


def on_one_machine(gpu, process):
    return site.Site("host", f"{process} {gpu}", f"gpu {gpu}", (f"gpu {gpu}",), "2.28.9")


@pytest.fixture(autouse=True)
def machines(monkeypatch, driver):
    """Each thread has its own site. As on a GPU, slots stay readable through a mapping after they are freed."""
    run, free, freed = Sync.run, cuda_ipc.free, []

    def run_on_its_machine(sync, call):
        threading.current_thread().site = site_of(sync._team.rank, "trainer")
        return run(sync, call)

    monkeypatch.setattr(Sync, "run", run_on_its_machine)
    monkeypatch.setattr(site, "here", lambda device: threading.current_thread().site)
    monkeypatch.setattr(cuda_ipc, "free", lambda memory: freed.append(driver.slots[memory.base]) or free(memory))
    monkeypatch.setattr(nccl, "Communicator", mock.Mock(side_effect=Communicator))
    monkeypatch.setattr(nccl, "new_id", lambda: secrets.token_bytes(128))


class Engine(contextlib.AbstractContextManager):
    """Has a rank on each of `machines`. With "trainer" for `process`, it shares the processes of the trainer."""

    def __init__(self, layout, machines=None, process="engine"):
        self.shards = [[poisoned(region) for region in rank] for rank in layout]
        self.receivers = [Receiver(ShardSink(shards)).start() for shards in self.shards]
        for receiver, machine in zip(self.receivers, machines or range(len(layout)), strict=True):
            receiver._thread.site = site_of(machine, process)
        self.remote = Remote(*(receiver.address for receiver in self.receivers))

    @property
    def versions(self):
        return {receiver.status.version for receiver in self.receivers}

    def holds(self, tensors):
        for shard in (shard for rank in self.shards for shard in rank):
            assert_same_shard(shard, sliced(tensors, shard.region))

    def __exit__(self, *_):
        for receiver in self.receivers:
            receiver.close()


def by_rows(specs=SPECS):
    return [[Region(s, Box(256 * rank, 0, 256 * rank + 256, s.shape[1])) for s in specs] for rank in range(3)]


def whole(ranks=3, specs=SPECS):
    """Each rank wants everything, and so several frames from each trainer rank."""
    return [[Region(spec, spec.box) for spec in specs]] * ranks


def train(tensors, engines, calls, layout=None, **options):
    """Make each of `calls` on all trainer ranks. Yields, after each, the report or error that all ranks must share.

    A call is a function of the bridge.
    """
    layout = layout or by_rows()
    turn, results = threading.Barrier(len(layout) + 1, timeout=60), {}

    def work(group):
        rank = group.rank()
        source = ShardSource([sliced(tensors, region) for region in layout[rank]], group=group)
        bridge = Bridge(source, [engine.remote for engine in engines], staging_bytes=STAGING_BYTES, **options)
        with contextlib.closing(bridge):
            for call in calls:
                turn.wait()
                try:
                    results[rank] = call(bridge)
                except SyncError as error:
                    results[rank] = error
                turn.wait()
            turn.wait()

    ranks = threading.Thread(target=on_ranks, args=(len(layout), work))
    ranks.start()
    try:
        for _ in calls:
            turn.wait(), turn.wait()
            outcomes = {repr(getattr(result, "engines", result)) for result in results.values()}
            assert len(outcomes) == 1, outcomes
            yield results[0]
    finally:
        turn.abort()
        ranks.join()


def step(tensors, seed, specs=SPECS):
    for name, values in random_values(specs, seed).items():
        tensors[name].copy_(values)


def test_no_rank_has_two_flows_one_way_in_a_round_and_large_flows_share_their_rounds():
    """Each of eight ranks has small flows to all others, and a large one that reaches a different number ahead."""
    large = [forward_rounds.Flow("large", 0, sender, 7 - sender, 1000) for sender in range(8)]
    small = [
        forward_rounds.Flow("small", 0, sender, to, 1 + to) for sender in range(8) for to in range(8) if sender != to
    ]
    rounds = forward_rounds.deal(small + large, 8)
    assert rounds == forward_rounds.deal(large + small[::-1], 8) and {rounds[flow] for flow in large} == {0}
    for end in (0, 1):
        assert len({(flow.ends[end], number) for flow, number in rounds.items()}) == len(large + small)


@pytest.mark.parametrize("seed", range(4))
def test_random_layouts_arrive_in_colocated_engines_and_in_one_on_gpus_of_its_own(seed):
    chance = random.Random(seed)
    specs, ranks = random_specs(chance), chance.randint(2, 4)
    tensors = random_values(specs, seed)
    trainer = random_layout(chance, specs, ranks)
    layout = random_layout(chance, specs, chance.randint(1, ranks))
    with (
        Engine(layout, chance.sample(range(ranks), len(layout))) as first,
        Engine(layout, chance.sample(range(ranks), len(layout)), ["engine", "trainer"][seed % 2]) as replica,
        Engine(whole(1, specs), ["apart"]) as apart,
    ):
        engines = [first, replica, apart]
        for number, report in enumerate(train(tensors, engines, [Bridge.sync] * 2, trainer, staged=seed % 3 == 0)):
            assert report.verified and not report.failed
            links = {link for engine in report.engines for link in engine.links}
            assert "nccl_forward" in links and "tcp" not in links and report.engines[2].links == ("nccl",)
            for engine, engine_report in zip(engines, report.engines, strict=True):
                engine.holds(tensors)
                held = [tensor for rank in engine.shards for shard in rank for tensor in tensors_in(shard)]
                assert engine_report.bytes_received == sum(tensor.nbytes for tensor in held)
            step(tensors, 100 + number, specs)


@pytest.mark.parametrize(("process", "near_link"), [("engine", "cuda_ipc"), ("trainer", "local")])
def test_every_rank_sends_and_forwards_within_its_bound_on_one_communicator(driver, process, near_link):
    tensors, sizes, post = random_values(SPECS, 0), [], Communicator.post

    def measured(communicator, transfers):
        sizes.extend(transfer.size for transfer in transfers)
        post(communicator, transfers)

    with Engine(whole(), process=process) as engine, mock.patch.object(Communicator, "post", measured):
        for report in train(tensors, [engine], [Bridge.sync] * 2):
            assert report.engines[0].links == (near_link, "nccl_forward")
            assert sum(report.bytes_by_rank) == report.bytes_sent == 3 * sum(t.nbytes for t in tensors.values())
            assert all(len(slots) <= STAGING_BYTES // 2 for slots in driver.slots.values())
            engine.holds(tensors)
            step(tensors, 1)
    assert max(sizes) <= STAGING_BYTES // 4 and nccl.Communicator.call_count == 3
    assert not driver.slots and not driver.mapped


def test_replicas_get_weights_that_are_quantized_a_bucket_at_a_time(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 200_000)
    monkeypatch.setattr(planner, "MOST_QUANTIZED_VALUES", 128 * 2048)
    master, served = ([TensorSpec("a.proj.weight", (768, 2048), kind)] for kind in (BF16, FP8))
    tensors = random_values(master, 0)

    def start_sync(bridge):
        future = bridge.start_sync()
        assert future.done(), "NCCL would run beside the collectives of training"
        return future.result()

    with Engine(whole(2, served)) as one, Engine(whole(2, served), [1, 2]) as other:
        for report in train(tensors, [one, other], [Bridge.sync, start_sync], by_rows(master)):
            assert [engine.links for engine in report.engines] == [FORWARDED] * 2 and report.verified
            one.holds(oracle.quantize_all(tensors))
            other.holds(oracle.quantize_all(tensors))
            step(tensors, 1, master)
    assert "start_sync waited" in report.engines[0].notes[-1]


def test_ranks_of_one_machine_that_each_see_one_gpu_send_nothing_through_the_host(monkeypatch):
    """As in verl. Shared memory could join them all."""
    monkeypatch.setitem(globals(), "site_of", on_one_machine)
    tensors = random_values(SPECS, 0)
    with Engine(whole()) as engine:
        engine.remote.networked = False  # as vLLM's handles are
        (report,) = train(tensors, [engine], [Bridge.sync])
    assert report.engines[0].links == FORWARDED
    engine.holds(tensors)


def test_deltas_keep_tcp():
    tensors = random_values(SPECS, 0)
    with Engine(whole()) as engine:
        (report,) = train(tensors, [engine], [Bridge.sync], delta=True)
    assert report.engines[0].links == ("cuda_ipc", "tcp") and "cannot work" not in str(report.engines[0].notes)
    engine.holds(tensors)


def test_forcing_it_is_refused_where_no_trainer_rank_is_on_the_engines_gpu():
    tensors = random_values(SPECS, 0)
    with Engine(whole(1), ["apart"]) as engine:
        (error,) = train(tensors, [engine], [Bridge.sync], link="nccl_forward")
    assert isinstance(error, InputError) and "nccl_forward link cannot join" in str(error)


@pytest.mark.parametrize("cause", ["communicator", "slots"])
def test_what_cannot_work_is_found_while_the_engine_serves_and_gives_way_unless_forced(monkeypatch, cause):
    """One rank's communicator fails while the others wait for it, with a timeout that would outlast the test."""

    def fail_on_one_rank(unique, rank, *arguments):
        if rank == 1:
            raise TransportError("no luck")
        return Communicator(unique, rank, *arguments)

    if cause == "communicator":
        nccl.Communicator.side_effect = fail_on_one_rank
    else:
        monkeypatch.setattr(cuda_ipc, "allocate", mock.Mock(side_effect=TransportError("no luck")))
    tensors = random_values(SPECS, 0)
    with Engine(whole()) as engine, mock.patch.object(engine.receivers[0].sink, "begin") as begin:
        (error,) = train(tensors, [engine], [Bridge.sync], link="nccl_forward", timeout=600)
        assert isinstance(error, PeerError) and "no luck" in str(error) and not begin.called
        (report,) = train(tensors, [engine], [Bridge.sync], timeout=600)
    assert report.engines[0].links == ("cuda_ipc", "tcp") and begin.call_count == 1
    assert "nccl_forward link cannot work" in report.engines[0].notes[0] and "no luck" in report.engines[0].notes[0]
    engine.holds(tensors)


@pytest.mark.parametrize("fault", ["raises", "damages"])
def test_a_fault_of_a_rank_in_the_exchange_is_one_error_on_all_and_the_next_sync_heals(fault):
    tensors, pack = random_values(SPECS, 0), forward_rounds.FlowRounds._pack

    def faulty(exchange, turns, number, payloads):
        pack(exchange, turns, number, payloads)
        if exchange._rank == 2 and number == 2:
            if fault == "raises":
                raise TransportError("no luck")
            exchange._slots[number % forward_rounds.SLOTS, 5] ^= 1

    with Engine(whole()) as engine:
        syncs = train(tensors, [engine], [Bridge.sync] * 2, timeout=600)
        with mock.patch.object(forward_rounds.FlowRounds, "_pack", faulty):
            error = next(syncs)
        if fault == "raises":
            assert isinstance(error, PeerError) and "trainer rank 2: no luck" in str(error)
        else:
            assert isinstance(error, VerificationError)
        assert engine.versions == {0} and not any(receiver.status.whole for receiver in engine.receivers)
        (report,) = syncs
    assert report.engines[0].links == FORWARDED and engine.versions == {1}
    engine.holds(tensors)


@pytest.mark.parametrize("fault", ["fails to open", "raises", "freezes"])
def test_a_receivers_fault_leaves_the_other_engine_on_its_gpu_alone_and_the_next_sync_heals(fault):
    tensors, thaw = random_values(SPECS, 0), threading.Event()

    def faulty(*_):
        if fault == "freezes":
            thaw.wait(60)
        raise PeerError("no luck")

    with Engine(whole()) as broken, Engine(whole()) as sound:
        syncs = train(tensors, [broken, sound], [Bridge.sync] * 3, timeout=2 if fault == "freezes" else 600)
        assert not next(syncs).failed
        step(tensors, 1)
        receiver = broken.receivers[1]
        place = (
            (receiver.sink, "begin")
            if fault == "fails to open"
            else (receiver._syncs.session._update.inflows[0], "take")
        )
        with mock.patch.object(*place, faulty):
            report = next(syncs)
        thaw.set()
        assert ("timed out" if fault == "freezes" else "no luck") in report.engines[0].error
        assert broken.versions == {1} and sound.versions == {2}
        assert fault == "freezes" or nccl.Communicator.call_count == 3, "the exchange was not repeated"
        sound.holds(tensors)
        step(tensors, 2)
        (report,) = syncs
    assert [engine.links for engine in report.engines] == [FORWARDED] * 2
    broken.holds(tensors)
    sound.holds(tensors)


def test_a_trainer_rank_that_is_interrupted_in_the_exchange_ends_the_call_on_all_and_the_next_sync_heals():
    tensors, take_turn = random_values(SPECS, 0), forward_rounds.FlowRounds.take_turn

    def interrupted(exchange, turns, number, *arguments):
        if exchange._rank == 1 and number == 1:
            raise KeyboardInterrupt
        take_turn(exchange, turns, number, *arguments)

    def sync(bridge):
        try:
            return bridge.sync()
        except KeyboardInterrupt:
            return SyncError("trainer rank 1 was interrupted")  # what the other ranks must raise

    with Engine(whole()) as engine:
        syncs = train(tensors, [engine], [sync] * 2, timeout=600)
        with mock.patch.object(forward_rounds.FlowRounds, "take_turn", interrupted):
            assert isinstance(next(syncs), SyncError) and engine.versions == {0}
        (report,) = syncs
    assert report.engines[0].links == FORWARDED
    engine.holds(tensors)
