"""An engine's pause state is left as it was found just before the write."""

import threading
import time
from unittest import mock

import pytest

from fp8sync.adapters.tensors import TensorSource
from fp8sync.bridge import Bridge, Options, SyncError, SyncTimeout, status_of
from fp8sync.bridge.links import tcp
from fp8sync.bridge.protocol.messages import Done
from fp8sync.transport.channel import Listener
from tests.support import oracle
from tests.support.rigs import become, comes_true
from tests.support.serving import assert_serves, engine_here


@pytest.fixture
def engine(tmp_path):
    with engine_here(tmp_path, ranks=2) as engine:
        yield engine


def bridge_to(engine, tensors=None, **options):
    return Bridge(TensorSource(tensors or oracle.small_model(0)), [engine], **options)


@pytest.mark.parametrize("same_bridge", [True, False])
def test_an_operators_pause_after_a_failed_sync_stays(engine, same_bridge):
    with bridge_to(engine) as bridge:
        failing = [mock.patch.object(rank.sink, "begin", side_effect=OSError("injected")) for rank in engine.receivers]
        with failing[0], failing[1], pytest.raises(SyncError, match="injected"):
            bridge.sync()
        assert engine.calls[-1] == "resume" and not engine.paused
        engine.paused = True
        (bridge if same_bridge else bridge_to(engine)).sync()
    assert engine.paused
    assert_serves(engine, 0)


@pytest.mark.parametrize("at_first", [True, False])
def test_a_pause_or_resume_during_a_staged_transfer_counts(engine, at_first):
    engine.paused, pack = at_first, tcp._Sender.pack

    def operator_steps_in(*arguments):
        engine.paused = not at_first
        return pack(*arguments)

    with (
        mock.patch.object(tcp._Sender, "pack", operator_steps_in),
        bridge_to(engine, link="tcp", staged=True) as bridge,
    ):
        bridge.sync()
    assert engine.paused == (not at_first) and ("resume" in engine.calls) == at_first
    assert_serves(engine, 0)


def test_a_resume_that_fails_leaves_the_engine_updated_and_still_paused(engine):
    tensors = oracle.small_model(0)
    with bridge_to(engine, tensors) as bridge:
        with mock.patch.object(engine, "resume", side_effect=OSError("injected")):
            report = bridge.sync()
        assert not report.failed and report.version == 1 and report.engines[0].still_paused and engine.paused
        assert "still paused: OSError: injected" in report.engines[0].notes[0]
        assert_serves(engine, 0)
        become(tensors, 1)
        assert not bridge.sync().engines[0].still_paused and not engine.paused
    assert_serves(engine, 1)


@pytest.mark.parametrize("instead", [None, Done("Commit")])
def test_a_lost_answer_to_the_record_of_a_resume_does_not_fail_the_next_sync(engine, instead):
    tensors, send, lost = oracle.small_model(0), Listener.send, []

    def lose_it(listener, peer, message):
        if message == Done("Pausing") and "resume" in engine.calls and not lost:
            lost.append(message)
            message = instead
        if message is not None:
            send(listener, peer, message)

    with mock.patch.object(Listener, "send", lose_it), bridge_to(engine, tensors, timeout=1) as bridge:
        assert bridge.sync().version == 1 and lost
        become(tensors, 1)
        assert bridge.sync().version == 2 and not engine.paused
    assert_serves(engine, 1)


@pytest.mark.parametrize("may_overlap", [True, False])
def test_the_answer_to_a_loan_is_awaited_unless_the_handles_calls_may_overlap(engine, may_overlap):
    tensors, lend, resumed = oracle.small_model(0), engine.lend, threading.Event()

    def answer_late(loan):
        lend(loan)
        resumed.wait(5 if may_overlap else 0.3)
        engine.calls.append("answered")

    engine.calls_may_overlap = may_overlap
    with bridge_to(engine, tensors) as bridge:
        bridge.sync()
        become(tensors, 1)
        with mock.patch.object(engine, "lend", answer_late):
            bridge.sync()
        assert engine.calls[-2:] == (["lend", "resume"] if may_overlap else ["answered", "resume"])
        resumed.set()
    assert_serves(engine, 1)


def test_where_the_caller_pauses_the_bridge_only_clears_and_writes(engine):
    engine.paused = True
    with bridge_to(engine, pause="caller") as bridge:
        engine.calls.clear()
        bridge.sync()
        assert engine.calls == ["clear_caches", "lend"]
        with mock.patch.object(engine.receivers[0].sink, "finish", side_effect=OSError("injected")):
            with pytest.raises(SyncError, match="injected"):
                bridge.sync()
        bridge.sync()
    assert engine.paused and not {"pause", "resume", "is_running"} & set(engine.calls)
    assert_serves(engine, 0)


def test_waiting_for_requests_may_outlast_the_timeout_while_they_make_progress(engine):
    timeout = 2
    requests_take = 3.5 * timeout
    pause = engine.pause
    engine.pause = lambda *arguments: time.sleep(requests_take) or pause(*arguments)
    engine.receivers[0].sink.steps = time.monotonic_ns
    with bridge_to(engine, in_flight="wait", timeout=timeout) as bridge:
        assert bridge.sync().seconds > requests_take
    assert not engine.paused
    assert_serves(engine, 0)


@pytest.mark.parametrize(("in_flight", "match"), [("wait", "no progress"), ("keep", "no answer")])
def test_a_pause_that_lands_after_the_sync_has_given_up_is_lifted(engine, in_flight, match):
    pause = engine.pause
    requests_end, has_paused = threading.Event(), threading.Event()

    def pause_late(*arguments):
        requests_end.wait(60)
        pause(*arguments)
        has_paused.set()

    engine.pause = pause_late
    engine.receivers[0].sink.steps = lambda: 7
    with bridge_to(engine, in_flight=in_flight, timeout=2) as bridge:
        with pytest.raises(SyncTimeout, match=match):
            bridge.sync()
        requests_end.set()
        assert has_paused.wait(60) and comes_true(lambda: not engine.paused)
        assert_serves(engine, 99)
        bridge.sync()
    assert not engine.paused
    assert_serves(engine, 0)


def test_an_engine_whose_trainer_cannot_resume_it_serves_again_by_itself(engine):
    with bridge_to(engine, timeout=2) as bridge, mock.patch.object(engine, "resume", side_effect=OSError("injected")):
        assert bridge.sync().engines[0].still_paused
        assert comes_true(lambda: not engine.paused)
        time.sleep(1)  # the other rank tries too
        engine.paused = True  # as an operator may
        assert not bridge.sync().engines[0].still_paused and engine.paused
    assert_serves(engine, 0)


def test_the_step_is_the_trainers_own_label(engine):
    with bridge_to(engine) as bridge:
        for version, step in enumerate([100, 100, 3, None], 1):
            report = bridge.sync(step=step) if version % 2 else bridge.start_sync(step=step).result()
            status = status_of(engine, Options())
            assert (report.version, report.step) == (status.version, status.step) == (version, step)
    assert_serves(engine, 0)
