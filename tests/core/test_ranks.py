"""Trainer ranks that are slow, that step too early, or that stand on different machines."""

import contextlib
import threading
import time
from datetime import timedelta
from unittest import mock

import msgspec
import pytest
import torch
import torch.distributed as dist

from fp8sync.adapters.tensors import TensorSource
from fp8sync.bridge import Bridge, InputError, Network, Options, Remote, SyncError, status_of
from fp8sync.bridge.sender.agreement import forming
from fp8sync.transport import site
from tests.support import oracle
from tests.support.rigs import Collector, on_ranks


@pytest.mark.parametrize("slow", [0, 2])
def test_a_rank_that_is_alive_is_waited_for_beyond_the_timeout(slow):
    def work(group):
        with Bridge(TensorSource(oracle.small_model(0), group=group), [collector.engine], timeout=2) as bridge:
            if group.rank() == slow:
                time.sleep(5)  # as when it saves a checkpoint
            return bridge.sync().version

    with Collector() as collector:
        assert on_ranks(3, work) == [1, 1, 1]
    oracle.assert_same(collector.latest, oracle.small_model(0))


def test_a_rank_that_has_failed_before_it_could_arrive_is_not_waited_for():
    def work(group):
        with Bridge(TensorSource(oracle.small_model(0), group=group), [collector.engine], timeout=2) as bridge:
            team = bridge._rank.team
            failing = mock.patch.object(team, "_agree", side_effect=OSError("no luck"))
            with failing if group.rank() else contextlib.nullcontext(), pytest.raises(SyncError, match="no luck"):
                bridge.sync()
            both_have_failed.wait(50)
            return bridge.sync().version

    both_have_failed = threading.Barrier(2)
    with Collector() as collector:
        assert on_ranks(2, work) == [1, 1]


def test_that_wait_is_as_long_as_the_trainers_own_groups():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=timedelta(seconds=123))
    try:
        assert forming._timeout_of(dist.group.WORLD) == 123
        assert forming._timeout_of(dist.new_group(timeout=timedelta(seconds=45))) == 45
    finally:
        dist.destroy_process_group()
    assert forming._timeout_of(dist.ProcessGroupGloo(dist.HashStore(), 0, 1, timedelta(seconds=67))) == 67


@pytest.mark.parametrize("method", ["sync", "start_sync"])
def test_a_step_between_the_reading_of_two_layers_fails_the_sync(method):
    tensors = {name: torch.ones(128, 128, dtype=torch.bfloat16) for name in ("a.weight", "b.weight")}
    source = TensorSource(tensors)

    def step():
        for tensor in tensors.values():
            tensor.add_(1)

    with Collector() as collector, Bridge(source, [collector.engine], verify=False) as bridge:
        # The bridge calls this once it has read the weights. With no digests, nothing else would notice.
        with mock.patch.object(source.layout(), "require_unchanged", step):
            with pytest.raises(InputError, match="changed during the sync"):
                getattr(bridge, method)()
        assert not collector.versions
        bridge.sync()
    oracle.assert_same(collector.latest, tensors)


def test_a_sources_own_revision_counts_from_before_its_exchange():
    source, steps = TensorSource(oracle.small_model(0)), []
    source.layout().revision = lambda: len(steps)
    with Collector() as collector, Bridge(source, [collector.engine]) as bridge:
        assert bridge.sync().version == 1
        source.layout().exchange = lambda: steps.append(None)
        with pytest.raises(InputError, match="changed during the sync"):
            bridge.sync()
        assert list(collector.versions) == [1]


def test_inference_tensors_have_no_revision_and_sync():
    with torch.inference_mode():
        tensors = {"w": torch.arange(8.0)}
    with Collector() as collector, Bridge(TensorSource(tensors), [collector.engine]) as bridge:
        bridge.sync()
    oracle.assert_same(collector.latest, tensors)


def test_an_engines_own_secret_reaches_every_rank():
    secret = "an engine's key, not the bridge's"

    def work(group):
        engine = Remote(collector.address)
        engine.secret = secret
        with Bridge(TensorSource(oracle.small_model(0), group=group), [] if group.rank() == 0 else [engine]) as bridge:
            return all(bridge.sync().bytes_by_rank), status_of(engine, Options()).version

    with Collector(network=Network(secret=secret)) as collector:
        assert on_ranks(2, work) == [(True, 1)] * 2
    oracle.assert_same(collector.latest, oracle.small_model(0))


def on_two_machines(work):
    """Each of two ranks claims a loopback of its own."""
    here, ranks = site.here, {}

    def claimed(device):
        return msgspec.structs.replace(here(device), loopback=str(ranks.get(threading.current_thread())))

    def run(group):
        bridge = Bridge(TensorSource(oracle.small_model(0), group=group), [])
        ranks[bridge._worker._thread] = group.rank()
        try:
            return work(group, bridge)
        finally:
            bridge.close()

    with mock.patch.object(site, "here", claimed):
        return on_ranks(2, run)


@pytest.mark.parametrize("on_both", [True, False])
def test_a_receiver_on_another_machines_loopback_is_refused_and_no_other_takes_its_place(on_both):
    def work(group, bridge):
        if on_both or group.rank():
            bridge.add(Remote(collector.address))
        bridge.connect()

    with Collector() as collector:
        errors = on_two_machines(work)
    assert all(isinstance(error, InputError) and "first trainer rank's machine" in str(error) for error in errors)


def test_a_loopback_url_names_one_engine_on_each_machine():
    """Their receivers can be reached from both, as those of a vLLM server can."""

    def work(group, bridge):
        engine = Remote(collectors[group.rank()].address)
        engine.name = "http://localhost:8000"
        bridge.add(engine)
        return [(each.name, each.version) for each in bridge.sync().engines]

    with Collector(f"ipc://@{id(work)}-0") as first, Collector(f"ipc://@{id(work)}-1") as second:
        collectors = [first, second]
        names = on_two_machines(work)
    assert names == [[("http://localhost:8000", 1), ("http://localhost:8000 on rank 1's machine", 1)]] * 2
    for collector in collectors:
        oracle.assert_same(collector.latest, oracle.small_model(0))
