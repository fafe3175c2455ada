"""Requests and streaming-input sessions that hold KV blocks across a sync, on vLLM's real scheduler, step by step."""

from unittest import mock

import pytest

from fp8sync.adapters.vllm import VllmLLM
from fp8sync.bridge import InputError, RefusedError, SyncError, status_of
from tests.support.stack.engines import PROMPT, InProcess, cold_loads
from tests.support.stack.processes import alone
from tests.support.stack.sessions import Requests, assert_recomputed, computing, sync
from tests.support.stack.versions import config_for, two_versions

NEXT_INPUT = [7, 8, 9]


class Session:
    """Talks to the engine's core, since only the asynchronous front end offers sessions."""

    def __init__(self, engine, name):
        self._core = engine.llm.llm_engine.engine_core.engine_core
        self._name = name

    def say(self, tokens):
        from vllm import SamplingParams
        from vllm.v1.request import Request

        sampling = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
        hasher = self._core.request_block_hasher
        self._core.add_request(Request(self._name, list(tokens), sampling, None, block_hasher=hasher, resumable=True))

    def answer(self):
        """Run the engine until it has nothing to do. Returns the tokens that it made."""
        tokens = []
        while self._core.scheduler.has_requests():
            outputs, _ = self._core.step_fn()
            for batch in (outputs or {}).values():
                tokens += [token for output in batch.outputs for token in output.new_token_ids]
        return tokens

    def close(self):
        self._core.abort_requests([self._name])


def assert_refuses(engine, reason):
    with pytest.raises(RefusedError, match=reason):
        engine.generate()


def _dummy_weights_give_no_token(engine, folder, cold):
    assert_refuses(engine, "dummy weights")
    status = status_of(VllmLLM(engine.llm))
    assert (status.version, status.whole, status.dummy) == (0, True, True)
    sync(engine, folder / "b", in_flight="continue")
    assert engine.generate() == cold[1] and not status_of(VllmLLM(engine.llm)).dummy


def _discarded_weights_give_no_token(engine, folder, cold):
    sync(engine, folder / "b")
    engine.llm.sleep(level=1), engine.llm.wake_up()
    assert engine.generate() == cold[1]
    engine.llm.sleep(level=2), engine.llm.wake_up()
    assert_refuses(engine, "a sleep discarded")
    sync(engine, folder / "b")
    assert engine.generate() == cold[1]


def _sessions_compute_their_history_again(engine, folder, cold):
    sync(engine, folder / "a")
    prompts = {"eager": PROMPT[::-1], "silent": PROMPT}
    sessions = {name: Session(engine, name) for name in prompts}
    histories = {}
    for name, session in sessions.items():
        session.say(prompts[name])
        histories[name] = prompts[name] + session.answer()[:-1] + NEXT_INPUT  # vLLM drops a turn's last token

    sync(engine, folder / "b")

    # One session has its next input when the scheduler learns of the sync. The other is still waiting for it.
    answers = {}
    sessions["eager"].say(NEXT_INPUT)
    answers["eager"] = sessions["eager"].answer()
    assert (engine.inspect("bits"), engine.generate()) == cold
    assert engine.cached_tokens == 0
    sessions["silent"].say(NEXT_INPUT)
    answers["silent"] = sessions["silent"].answer()

    for name, history in histories.items():
        assert engine.llm.reset_prefix_cache(reset_running_requests=True)
        tokens, _ = engine.generate(history)
        assert engine.cached_tokens == 0
        assert answers[name] == tokens
        sessions[name].close()


def _a_session_continues(engine, folder, cold):
    sync(engine, folder / "a")
    session = Session(engine, "continuing")
    session.say(PROMPT)
    session.answer()
    sync(engine, folder / "b", in_flight="continue")
    engine.inspect("record_passes")
    session.say(NEXT_INPUT)
    assert len(session.answer()) == 6
    assert engine.inspect("passes")[0][0][0] == len(NEXT_INPUT)
    assert engine.generate() == cold[1] and engine.cached_tokens == 0
    session.close()


def _the_same_weights_change_no_answer(engine, folder, _):
    """So the cache that was kept is intact."""
    sync(engine, folder / "a")
    expected = engine.generate(tokens=10)
    sync(engine, folder / "a")
    requests = Requests(engine)
    requests.start("running", PROMPT, 10)
    sync(engine, folder / "a", in_flight="continue")
    requests.run()
    assert requests.answer("running") == expected


def _blocks_filled_after_the_sync_are_hidden_too(engine, folder, cold):
    """The short request fills even its first block only after the sync."""
    sync(engine, folder / "a")
    requests = Requests(engine)
    prompts = {"long": PROMPT, "short": [5, 6, 7]}
    with computing(engine, tokens=sum(len(prompt) + 39 for prompt in prompts.values())):
        for name, prompt in prompts.items():
            requests.start(name, prompt, 40)
        sync(engine, folder / "b", in_flight="continue")
        requests.run()
    for name, prompt in prompts.items():
        assert len(requests.tokens(name)) == 40
        engine.generate(prompt + requests.tokens(name), 1)
        assert engine.cached_tokens == 0
    assert engine.generate()[0] == cold[1][0] and engine.cached_tokens > 0, "the new version's blocks are not shared"


def _a_waiting_request_is_a_new_one(engine, folder, cold):
    """It was queued, and hashed, while its prompt was in the cache. Each sync hides the blocks of the one before."""
    requests = Requests(engine)
    for name in ("first", "second"):
        sync(engine, folder / "a", in_flight="continue")
        engine.generate()
        requests.add(name, PROMPT, 6)
        sync(engine, folder / "b", in_flight="continue")
        requests.run()
        assert requests.answer(name) == cold[1] and requests.cached(name) == 0


def _clients_salts_still_part_them(engine, folder, _):
    sync(engine, folder / "a", in_flight="continue")
    requests = Requests(engine)
    for name, salt in (("one", "x"), ("other", "y"), ("one again", "x")):
        requests.add(name, PROMPT, 1, cache_salt=salt)
        requests.run()
    assert requests.cached("one") == requests.cached("other") == 0 < requests.cached("one again")


def _a_preempted_request_finds_no_old_block(engine, folder, _):
    """vLLM preempts when it is short of blocks. Here it is told once that there are none."""
    sync(engine, folder / "a")
    requests = Requests(engine)
    requests.start("running", PROMPT, 8)
    sync(engine, folder / "b", in_flight="continue")
    manager = engine.llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_manager
    manager.allocate_slots = lambda *_, **__: delattr(manager, "allocate_slots")
    assert_recomputed(engine, requests)


def _after_a_failure(engine, folder, cold):
    """The cache is kept only if both the sync that failed and the one that heals say so."""
    for failing, healing in (("continue", "continue"), ("continue", "keep"), ("keep", "continue")):
        sync(engine, folder / "a")
        requests = Requests(engine)
        requests.start("running", PROMPT, 8)
        failure = mock.patch("fp8sync.adapters.vllm.worker.sink.VllmSink.finish", side_effect=SyncError("too late"))
        with failure, pytest.raises(SyncError, match="too late"):
            sync(engine, folder / "b", in_flight=failing)
        assert_refuses(engine, "partly written")
        with pytest.raises(RefusedError, match="partly written"):
            requests.run()
        sync(engine, folder / "b", in_flight=healing)
        if failing == healing:
            engine.inspect("record_passes")
            requests.run()
            assert {count for count, _, _ in engine.inspect("passes")[0]} == {1}
            assert engine.generate() == cold[1] and engine.cached_tokens == 0
        else:
            assert_recomputed(engine, requests)
        assert len(requests.tokens("running")) == 8


CHECKS = [
    _dummy_weights_give_no_token,  # first, while the engine has them
    _discarded_weights_give_no_token,
    _sessions_compute_their_history_again,
    _a_session_continues,
    _the_same_weights_change_no_answer,
    _blocks_filled_after_the_sync_are_hidden_too,
    _a_waiting_request_is_a_new_one,
    _clients_salts_still_part_them,
    _a_preempted_request_finds_no_old_block,
    _after_a_failure,
]


def check_all(folder, cold):
    """They share an engine, which takes longer to start than they take to run."""
    with pytest.raises(InputError, match=r"Scheduler would serve dummy.*derive it from"):
        InProcess(folder / "bf16", config_for(folder / "a"), scheduler_cls="vllm.v1.core.sched.scheduler.Scheduler")
    with pytest.raises(InputError, match="a peer's dummy"):
        InProcess(folder / "bf16", config_for(folder / "a"), load_format="model_share")
    engine = InProcess(folder / "bf16", config_for(folder / "a"), scheduler_cls=None)  # it gets the guard unasked
    for check in CHECKS:
        check(engine, folder, cold)


@pytest.mark.oldest_versions
def test_what_holds_blocks_survives_a_sync_and_no_new_request_gets_an_old_block(tmp_path):
    _, second = two_versions(tmp_path, "qwen3")
    alone(check_all, tmp_path, cold_loads([second])[0])
