"""Several engines, and engines that belong to a trainer rank."""

import threading
import time
from unittest import mock

import pytest

from fp8sync.adapters.tensors import TensorSource
from fp8sync.bridge import Bridge, InputError, Remote, SyncError, SyncTimeout
from fp8sync.bridge.report import Stopwatch
from fp8sync.bridge.sender.handles import Handle
from fp8sync.bridge.sender.leader.session import Session
from tests.support import oracle
from tests.support.rigs import Collector, become, impatient_group, on_ranks
from tests.support.serving import assert_serves, engine_apart, engine_here


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_frozen_engine_keeps_no_healthy_one_waiting(tmp_path, monkeypatch, ranks):
    """The healthy one is back in service before the frozen one times out, and later syncs do not wait for that."""
    timeout, abort, locate = 3, Session.abort, Handle.locate
    when_given_up, patiences = [], []

    def noting_the_healthy_one(session):
        when_given_up.append((healthy.receivers[0].status.version, healthy.paused))
        return abort(session)

    def noting_patience(handle, timeout, patience, *more):
        patiences.append(patience)
        return locate(handle, timeout, patience, *more)

    monkeypatch.setattr(Session, "abort", noting_the_healthy_one)
    monkeypatch.setattr(Handle, "locate", noting_patience)

    def work(group):
        tensors, barrier = oracle.small_model(0), lambda: group and group.barrier().wait()
        with Bridge(TensorSource(tensors, group=group), [frozen, healthy], timeout=timeout) as bridge:
            bridge.sync()
            frozen.freeze(), barrier()
            for seed in (1, 2, 3):
                become(tensors, seed)
                report = bridge.sync()
                assert list(report.failed) == [frozen.name]
                assert_serves(healthy, seed), barrier()
            frozen.thaw()
            time.sleep(1)
            return bridge.sync().failed

    with engine_apart(tmp_path / "frozen") as frozen, engine_here(tmp_path / "healthy") as healthy:
        assert on_ranks(ranks, work) == [{}] * ranks
        assert when_given_up[0] == (2, False)
        assert patiences[:2] == [None, None] and len(patiences) == 5 and max(patiences[2:]) < timeout / 2
        assert_serves(frozen, 3)
        assert not frozen.paused and not healthy.paused


def test_an_engine_that_is_slow_to_plan_holds_up_no_other(tmp_path):
    with engine_here(tmp_path / "slow") as slow, engine_here(tmp_path / "quick") as quick:
        layout, served = slow.receivers[0].sink.layout, threading.Event()
        slow.receivers[0].sink.layout = lambda *arguments: served.wait(20) and layout(*arguments)
        resume = quick.resume
        quick.resume = lambda timeout: resume(timeout) or served.set()
        with Bridge(TensorSource(oracle.small_model(0)), [quick]) as bridge:
            bridge.add(slow)
            assert not bridge.sync().failed
        assert_serves(slow, 0), assert_serves(quick, 0)


def test_a_phase_counts_the_calls_own_time_and_that_of_the_slowest_engine():
    def stopwatch(seconds):
        with mock.patch("fp8sync.bridge.report.time", mock.Mock(perf_counter=mock.Mock(side_effect=[0, 0, seconds]))):
            clock = Stopwatch()
            with clock.phase("prepare"):
                return clock

    call = stopwatch(4)
    for seconds in (2, 1):
        call.include(stopwatch(seconds))
    assert call.phases["prepare"] == 6


def test_with_require_all_one_failure_is_raised_on_every_rank():
    def work(group):
        source = TensorSource(oracle.small_model(0), group=group)
        with Bridge(source, [good.engine, bad.engine], require_all=True) as bridge:
            bridge.sync()

    with Collector() as good, Collector() as bad:
        bad.error = OSError("injected")
        errors = on_ranks(2, work)
    assert all(isinstance(error, SyncError) and f"{bad.address}: OSError: injected" in str(error) for error in errors)
    oracle.assert_same(good.latest, oracle.small_model(0))


def _owned_by(engine, rank, callers):
    """Marks `engine` as in-process, and notes which rank's bridge calls it."""
    engine.in_process, engine.name, pause = True, "the same name on each rank", engine.pause
    engine.pause = lambda *arguments: callers.append(rank) or pause(*arguments)
    return engine


@pytest.mark.parametrize("is_one_engine", [False, True])
def test_each_rank_brings_an_engine_or_a_part_of_one(tmp_path, is_one_engine):
    callers = []

    def work(group):
        with engine_here(tmp_path / str(group.rank())) as engine:
            if is_one_engine:
                engine.part_of, engine.parts = "both", 2
            source = TensorSource(oracle.small_model(0), group=group)
            with Bridge(source, [_owned_by(engine, group.rank(), callers)]) as bridge:
                report = bridge.sync()
            assert_serves(engine, 0)
            return len(report.engines), engine.paused, engine.calls[-4:]

    calls = ["is_running", "pause", "lend", "resume"]
    assert on_ranks(2, work) == [(1 if is_one_engine else 2, False, calls)] * 2
    assert sorted(callers) == [0, 1]


def test_an_engine_of_which_a_part_is_missing_is_named(tmp_path):
    def work(group):
        source = TensorSource(oracle.small_model(0), group=group)
        with Bridge(source, [] if group.rank() else [engine]):
            pass

    with engine_here(tmp_path) as engine:
        engine.in_process, engine.part_of, engine.parts = True, "both", 2
        errors = on_ranks(2, work)
    assert all(isinstance(error, InputError) and "has 2 ranks, but 1" in str(error) for error in errors)


def test_another_ranks_engine_is_resumed_after_a_failure_before_the_write(tmp_path):
    def work(group):
        source = TensorSource(oracle.small_model(0), group=group)
        with Bridge(source, [engine] if group.rank() else []) as bridge:
            bridge.sync()

    with engine_here(tmp_path) as engine:
        with mock.patch.object(engine.receivers[0].sink, "begin", side_effect=OSError("injected")):
            errors = on_ranks(2, work)
        assert all("injected" in str(error) for error in errors) and engine.calls[-1] == "resume"
        assert_serves(engine, 99)


@pytest.mark.parametrize("first_rank_only", [False, True])
def test_ranks_add_remove_and_add_again(first_rank_only):
    def work(group):
        tensors, acts = oracle.small_model(0), not (first_rank_only and group.rank())
        with Bridge(TensorSource(tensors, group=group), [steady.engine, other.engine]) as bridge:
            counts = []
            for seed, change in enumerate((bridge.remove, bridge.add, bridge.remove, bridge.add)):
                if acts:
                    change(Remote(other.address))
                become(tensors, seed)
                counts.append(len(bridge.sync().engines))
            return counts

    with Collector() as steady, Collector() as other:
        assert on_ranks(2, work) == [[1, 2, 1, 2]] * 2
    oracle.assert_same(other.versions[1], oracle.small_model(1))
    oracle.assert_same(other.versions[2], oracle.small_model(3))


@pytest.mark.parametrize("absent", [0, 1])
@impatient_group()
def test_ranks_fall_into_step_after_one_has_missed_a_sync(absent):
    def work(group):
        tensors = oracle.small_model(0)
        with Bridge(TensorSource(tensors, group=group), [collector.engine], timeout=1) as bridge:
            if group.rank() != absent:
                with pytest.raises(SyncTimeout, match=f"trainer rank {absent}"):
                    bridge.sync()
            group.barrier().wait()
            become(tensors, 1)
            return [bridge.sync().version for _ in range(2)]

    with Collector() as collector:
        assert on_ranks(3, work) == [[1, 2]] * 3
    oracle.assert_same(collector.latest, oracle.small_model(1))


def test_ranks_at_different_steps_are_refused():
    def work(group):
        with Bridge(TensorSource(oracle.small_model(group.rank()), group=group), [collector.engine]) as bridge:
            bridge.sync(step=5 + group.rank())

    with Collector() as collector:
        errors = on_ranks(2, work)
    assert all("sync(step=5), and trainer rank 1 sync(step=6)" in str(error) for error in errors)
    assert not collector.versions
