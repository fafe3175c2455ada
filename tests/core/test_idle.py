"""An engine that has no work is written with no pause."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from fp8sync.adapters.tensors import TensorSource, shards_of
from fp8sync.bridge import Bridge, DivergedError, PeerError, Receiver, RefusedError, Remote, SyncError, status_of
from fp8sync.bridge.payload.route import Route
from fp8sync.bridge.plan.comparison import Comparison
from fp8sync.bridge.protocol import messages as m
from fp8sync.bridge.protocol.peer import Peer
from fp8sync.bridge.receiver import engine_thread, steps
from fp8sync.bridge.sender.leader import pausing
from tests.support import oracle
from tests.support.rigs import IdleSink


class Recorded(Remote):
    """Ranks, and the calls that were made. `arrive` names the ranks that find work by the time of a loan."""

    skips_idle_pause = True

    def __init__(self, ranks):
        self.memory = [oracle.small_model(9) for _ in range(ranks)]
        self.ranks = [Receiver(IdleSink(shards_of(memory)), borrows=True).start() for memory in self.memory]
        self.calls, self.arrive = [], ()
        self.asked, self.returned = threading.Event(), threading.Event()  # of an early loan
        self.running, self.looked = True, threading.Event()
        super().__init__(*(rank.address for rank in self.ranks))

    def is_running(self, timeout):
        self.calls.append("is_running")
        answer = self.running
        self.looked.set()
        return answer

    def pause(self, running, in_flight, timeout):
        self.calls.append("pause")

    def lend(self, loan):
        self.calls.append("lend")
        is_early = loan.startswith(m.EARLY_LOAN)
        if is_early:
            self.asked.set()
        for index in self.arrive:
            self.ranks[index].sink.busy = True
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda rank: rank.lend(loan), self.ranks))
        if is_early:
            self.returned.set()

    def require(self, event):
        assert event.wait(30)

    def resume(self, timeout):
        self.calls.append("resume")

    def calls_of_a_sync(self, bridge, seed):
        self.calls.clear()
        bridge.source.tensors.update(oracle.small_model(seed))
        bridge.sync()
        for memory in self.memory:
            oracle.assert_same(memory, oracle.small_model(seed))
        return self.calls


@pytest.fixture
def engine(request):
    engine = Recorded(getattr(request, "param", 2))
    yield engine
    for rank in engine.ranks:
        rank.close()


also_with_one_rank = pytest.mark.parametrize("engine", [1, 2], indirect=True)
PAUSED = ["is_running", "pause", "lend", "resume"]


def test_only_an_engine_with_work_is_paused(engine):
    with Bridge(TensorSource(oracle.small_model(0)), [engine]) as bridge:
        assert engine.calls_of_a_sync(bridge, 1) == ["lend"]
        engine.ranks[1].sink.busy = True
        assert engine.calls_of_a_sync(bridge, 2) == PAUSED
        engine.ranks[1].sink.busy = False
        assert engine.calls_of_a_sync(bridge, 3) == ["lend"]


def test_work_that_arrives_before_the_loan_brings_the_pause_back(engine):
    with Bridge(TensorSource(oracle.small_model(0)), [engine]) as bridge:
        engine.arrive = 0, 1
        assert engine.calls_of_a_sync(bridge, 1) == ["lend", *PAUSED]


def test_ranks_that_disagree_fail_the_sync_and_the_next_one_heals(engine):
    with Bridge(TensorSource(oracle.small_model(0)), [engine]) as bridge:
        engine.arrive = (1,)
        with pytest.raises(PeerError, match="disagree"):
            bridge.sync()
        assert not status_of(engine).whole
        assert engine.calls_of_a_sync(bridge, 1) == ["lend", *PAUSED]  # the first loan is for planning
        assert status_of(engine).whole


def test_a_pause_left_by_a_failed_sync_is_lifted_by_one_that_needs_none(engine):
    sink = engine.ranks[0].sink
    with Bridge(TensorSource(oracle.small_model(0)), [engine]) as bridge:
        sink.busy = True
        with mock.patch.object(sink, "finish", side_effect=OSError("injected")), pytest.raises(SyncError):
            bridge.sync()
        assert "resume" not in engine.calls
        sink.busy = False
        assert engine.calls_of_a_sync(bridge, 1) == ["lend", "lend", "resume"]
        assert engine.calls_of_a_sync(bridge, 2) == ["lend"]


@pytest.mark.parametrize(("skips", "staged"), [(False, False), (True, True)])
def test_other_engines_and_staged_syncs_always_pause(engine, skips, staged):
    engine.skips_idle_pause = skips
    with Bridge(TensorSource(oracle.small_model(0)), [engine], staged=staged) as bridge:
        assert engine.calls_of_a_sync(bridge, 1) == PAUSED


@contextlib.contextmanager
def after_an_idle_sync(engine):
    """A bridge whose next sync asks for the engine's threads early."""
    engine.calls_may_overlap = True
    with Bridge(TensorSource(oracle.small_model(0)), [engine]) as bridge:
        bridge.sync()
        yield bridge


def while_preparing(event):
    prepare = Route.prepare

    def delayed(*arguments, **keywords):
        event()
        prepare(*arguments, **keywords)

    return mock.patch.object(Route, "prepare", delayed)


@contextlib.contextmanager
def patient():
    """So that a busy machine can neither end an early loan nor outdate an early look."""
    with mock.patch.object(engine_thread, "_EARLY_SECONDS", 60), mock.patch.object(pausing, "_FRESH_SECONDS", 60):
        yield


@also_with_one_rank
def test_an_engine_that_was_idle_lends_its_threads_while_the_trainer_prepares(engine):
    with patient(), after_an_idle_sync(engine) as bridge:
        with while_preparing(lambda: engine.require(engine.asked)):
            assert engine.calls_of_a_sync(bridge, 1) == ["lend"]


@also_with_one_rank
def test_an_early_loan_ends_by_itself_if_the_trainer_is_slow_and_is_then_made_again(engine):
    with after_an_idle_sync(engine) as bridge:
        with while_preparing(lambda: engine.require(engine.returned)):
            assert engine.calls_of_a_sync(bridge, 1) == ["lend", "lend"]


@pytest.mark.parametrize(("engine", "busy_ranks"), [(1, (0,)), (2, (0,)), (2, (0, 1))], indirect=["engine"])
def test_an_engine_that_has_found_work_is_paused_after_all_and_not_asked_early_next_time(engine, busy_ranks):
    with patient(), after_an_idle_sync(engine) as bridge:
        for index in busy_ranks:
            engine.ranks[index].sink.busy = True
        with while_preparing(lambda: engine.require(engine.asked)):
            assert engine.calls_of_a_sync(bridge, 1) == ["lend", *PAUSED]
        assert engine.calls_of_a_sync(bridge, 2) == PAUSED


@also_with_one_rank
def test_a_trainer_that_diverges_leaves_an_early_loan_to_end_and_the_engine_whole(engine):
    with after_an_idle_sync(engine) as bridge:
        bridge.source.tensors["embed.weight"][0, 0] = float("nan")
        with pytest.raises(DivergedError):
            bridge.sync()
        engine.require(engine.returned)
        assert status_of(engine).whole
        for memory in engine.memory:
            oracle.assert_same(memory, oracle.small_model(0))

        bridge.source.tensors.update(oracle.small_model(1))
        assert bridge.start_sync().result().version == 2  # it asks for no early loan, and must not count on that one
        for memory in engine.memory:
            oracle.assert_same(memory, oracle.small_model(1))


@pytest.mark.parametrize(("engine", "joined"), [(1, True), (2, False)], indirect=["engine"])
def test_an_engine_of_one_rank_begins_and_opens_in_one_round_trip(engine, joined):
    with patient(), after_an_idle_sync(engine) as bridge:
        with mock.patch.object(Peer, "pipeline", autospec=True, side_effect=Peer.pipeline) as pipeline:
            assert engine.calls_of_a_sync(bridge, 1) == ["lend"]
    assert any(isinstance(call.args[1], m.Begin) for call in pipeline.call_args_list) == joined


@also_with_one_rank
def test_work_that_comes_between_the_answer_to_begin_and_the_early_loan_brings_the_pause_back(engine):
    lend, answered = engine.lend, threading.Semaphore(0)
    begin = steps.RULES[m.Begin]

    def noting_the_answer(*arguments):
        ready = begin.handler(*arguments)
        answered.release()
        return ready

    def lend_late(loan):
        if loan.startswith(m.EARLY_LOAN):
            assert all(answered.acquire(timeout=30) for _ in engine.ranks)
            engine.arrive = range(len(engine.ranks))
        lend(loan)

    with after_an_idle_sync(engine) as bridge:
        engine.lend = lend_late
        with mock.patch.dict(steps.RULES, {m.Begin: begin._replace(handler=noting_the_answer)}):
            assert engine.calls_of_a_sync(bridge, 1) == ["lend", *PAUSED]


@also_with_one_rank
def test_an_engine_that_refuses_to_begin_is_not_opened(engine):
    with patient(), after_an_idle_sync(engine) as bridge:
        with mock.patch.object(Comparison, "require_equal", side_effect=RefusedError("injected")):
            with pytest.raises(RefusedError, match="injected"):
                bridge.sync()
        assert status_of(engine).whole
        assert "pause" not in engine.calls_of_a_sync(bridge, 1)


@contextlib.contextmanager
def after_a_paused_sync(engine):
    """A bridge whose next sync asks early whether the engine runs."""
    engine.ranks[0].sink.busy = True
    with after_an_idle_sync(engine) as bridge:
        engine.looked.clear()
        yield bridge


def test_an_engine_that_had_work_says_whether_it_runs_while_the_trainer_prepares(engine):
    with patient(), after_a_paused_sync(engine) as bridge:
        with while_preparing(lambda: engine.require(engine.looked)):
            assert engine.calls_of_a_sync(bridge, 1) == PAUSED


def test_a_pause_that_is_set_while_a_slow_trainer_prepares_is_not_lifted(engine):
    def pause_and_stall():
        engine.require(engine.looked)
        engine.running = False
        time.sleep(2 * pausing._FRESH_SECONDS)

    with after_a_paused_sync(engine) as bridge, while_preparing(pause_and_stall):
        assert "resume" not in engine.calls_of_a_sync(bridge, 1)


def test_a_pause_that_is_set_between_two_syncs_is_not_lifted_though_the_first_left_its_answer_unused(engine):
    with patient(), after_a_paused_sync(engine) as bridge:
        bridge.source.tensors["embed.weight"][0, 0] = float("nan")
        with pytest.raises(DivergedError):
            bridge.sync()
        engine.require(engine.looked)
        engine.running = False
        assert "resume" not in engine.calls_of_a_sync(bridge, 1)


@also_with_one_rank
def test_an_idle_engine_that_the_caller_pauses_lends_early_and_a_busy_one_has_its_caches_cleared(engine):
    engine.calls_may_overlap = True
    engine.clear_caches = lambda timeout: engine.calls.append("clear_caches")
    with patient(), Bridge(TensorSource(oracle.small_model(0)), [engine], pause="caller") as bridge:
        bridge.sync()
        with while_preparing(lambda: engine.require(engine.asked)):
            assert engine.calls_of_a_sync(bridge, 1) == ["lend"]
            engine.ranks[0].sink.busy = True
            engine.asked.clear()
            assert engine.calls_of_a_sync(bridge, 2) == ["lend", "clear_caches", "lend"]


@pytest.mark.parametrize("is_busy", [False, True])
def test_after_a_failed_loan_the_receivers_do_not_wait_out_their_timeout(engine, caplog, is_busy):
    for rank in engine.ranks:
        rank.sink.busy = is_busy
    with Bridge(TensorSource(oracle.small_model(0)), [engine], timeout=3) as bridge:
        bridge.sync()
        failing = mock.patch.object(engine, "lend", side_effect=PeerError("the GPU is full"))
        with failing, pytest.raises(PeerError, match="the GPU is full"):
            bridge.sync()
        assert caplog.text.count("the trainer has ended the session") == len(engine.ranks)
        assert "stayed busy" not in caplog.text
        assert not is_busy or engine.calls[-1] == "resume"
        assert bridge.sync().engines[0].version == 2
