"""The NCCL link's schedule, with a stand-in for NCCL itself. tests/gpu runs the real one."""

import threading
from unittest import mock

import msgspec
import pytest

from fp8sync.adapters.tensors import TensorSource
from fp8sync.bridge import Bridge, Remote, SyncError
from fp8sync.transport import nccl, site
from fp8sync.transport.errors import TransportError
from tests.support import oracle
from tests.support.layouts import check_random_sync
from tests.support.rigs import Collector, become, on_ranks

pytestmark = pytest.mark.usefixtures("a_gpu_and_a_machine_each")


@pytest.mark.parametrize("seed", range(12))
def test_random_layouts_arrive_and_replicas_cost_the_trainer_nothing(seed):
    one, three = (check_random_sync(seed, None, replicas, timeout=10) for replicas in (1, 3))
    assert three.engines[0].links == ("nccl",)
    assert three.bytes_by_rank == one.bytes_by_rank and three.bytes_sent == 3 * one.bytes_sent


@pytest.mark.parametrize("method", ["sync", "start_sync"])
def test_links_mix_and_a_failing_relay_does_not_stop_the_engines_behind_it(method):
    tensors = oracle.small_model(0)
    with Collector() as first, Collector() as second, Collector() as third, Collector() as apart:
        engines = [first.engine, second.engine, third.engine, Remote(apart.address, link="tcp")]
        with Bridge(TensorSource(tensors), engines, timeout=5) as bridge:
            assert [engine.links for engine in bridge.sync().engines] == [("nccl",)] * 3 + [("tcp",)]
            second.receiver._syncs.session._update.exchange = lambda *_: second.receiver.stop() or 1 / 0
            become(tensors, 1)
            report = bridge.sync() if method == "sync" else bridge.start_sync().result()
    assert list(report.failed) == [second.address]
    for collector in (first, third, apart):
        oracle.assert_same(collector.versions[2], tensors)


def _sites(monkeypatch, trainer, engine):
    """Gives the two sides' sites these fields."""
    here = site.here

    def with_fields(device):
        is_engine = threading.current_thread().name == "fp8sync-receiver"
        return msgspec.structs.replace(here(device), **engine if is_engine else trainer)

    monkeypatch.setattr(site, "here", with_fields)


@pytest.mark.parametrize("cause", ["versions", "blocking", "communicator"])
def test_nccl_that_cannot_work_is_found_at_connect_and_gives_way_unless_forced(monkeypatch, cause):
    reason = {
        "versions": "NCCL 2.28.9 and the engine 2.27.3",
        "blocking": "NCCL_COMM_BLOCKING",
        "communicator": "no IB",
    }
    if cause == "versions":
        _sites(monkeypatch, {"nccl": "2.28.9"}, {"nccl": "2.27.3"})
    elif cause == "blocking":
        monkeypatch.setenv("NCCL_COMM_BLOCKING", "1")
        _sites(monkeypatch, {"nccl_fault": nccl.fault()}, {})
    else:
        monkeypatch.setattr(nccl, "Communicator", mock.Mock(side_effect=TransportError("NCCL: no IB")))
    source = TensorSource(oracle.small_model(0))
    with Collector() as collector, mock.patch.object(collector.receiver.sink, "begin") as begin:
        with pytest.raises(SyncError, match=reason[cause]), Bridge(source, [collector.engine], link="nccl"):
            pass
        with Bridge(source, [collector.engine]) as bridge:
            (report,) = bridge.sync().engines
    assert report.links == ("tcp",) and reason[cause] in report.notes[0] and begin.call_count == 1
    oracle.assert_same(collector.latest, oracle.small_model(0))


def test_start_sync_does_not_leave_an_exchange_running_beside_the_trainers_collectives():
    def work(group):
        with Bridge(TensorSource(oracle.small_model(0), group=group), [collector.engine]) as bridge:
            future = bridge.start_sync()
            return future.done(), future.result().engines[0]

    with Collector() as collector:
        for is_done, engine in on_ranks(2, work):
            assert is_done and engine.links == ("nccl",) and "start_sync waited" in engine.notes[-1]
    oracle.assert_same(collector.latest, oracle.small_model(0))
