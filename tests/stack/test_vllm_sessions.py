"""Streaming-input sessions, which hold KV blocks between their turns, across a sync on vLLM's real scheduler."""

import pytest

from fp8sync.adapters.checkpoint import CheckpointSource
from fp8sync.adapters.vllm import VllmLLM
from fp8sync.bridge import Bridge
from tests.stack.engines import PROMPT, InProcess, cold_loads
from tests.stack.processes import alone
from tests.stack.test_vllm import config_for, two_versions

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


def _sync_between_turns(folder, cold):
    engine = InProcess(folder / "bf16", config_for(folder / "a"))
    Bridge(CheckpointSource(folder / "a"), [VllmLLM(engine.llm)]).sync()
    prompts = {"eager": PROMPT[::-1], "silent": PROMPT}
    sessions = {name: Session(engine, name) for name in prompts}
    histories = {}
    for name, session in sessions.items():
        session.say(prompts[name])
        histories[name] = prompts[name] + session.answer()[:-1] + NEXT_INPUT  # vLLM drops a turn's last token

    Bridge(CheckpointSource(folder / "b"), [VllmLLM(engine.llm)]).sync()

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


@pytest.mark.oldest_versions
def test_open_sessions_survive_a_sync_and_no_old_block_is_used_again(tmp_path):
    _, second = two_versions(tmp_path, "qwen3")
    alone(_sync_between_turns, tmp_path, cold_loads([second])[0])
