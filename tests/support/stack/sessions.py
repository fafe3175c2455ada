"""Requests that are under way in a real server while it is synced."""

import contextlib

from fp8sync.adapters.checkpoint import CheckpointSource
from fp8sync.adapters.vllm import VllmLLM
from fp8sync.bridge import Bridge
from tests.support.stack.engines import PROMPT


class Requests:
    """Ordinary requests, on an engine that runs only as many steps as it is told to."""

    def __init__(self, engine):
        self._engine = engine.llm.llm_engine
        self.outputs = {}

    def add(self, name, prompt, tokens, **more):
        from vllm import SamplingParams

        sampling = SamplingParams(temperature=0, max_tokens=tokens, logprobs=0, detokenize=False, ignore_eos=True)
        self._engine.add_request(name, {"prompt_token_ids": list(prompt), **more}, sampling)

    def run(self, until=lambda: False):
        while self._engine.has_unfinished_requests() and not until():
            self.outputs |= {output.request_id: output for output in self._engine.step()}

    def start(self, name, prompt, tokens):
        self.add(name, prompt, tokens)
        self.run(until=lambda: name in self.outputs)

    def tokens(self, name):
        return list(self.outputs[name].outputs[0].token_ids)

    def answer(self, name):
        """As `InProcess.generate` gives it."""
        steps = zip(self.tokens(name), self.outputs[name].outputs[0].logprobs, strict=True)
        return self.tokens(name), [step[token].logprob for token, step in steps]

    def cached(self, name):
        return self.outputs[name].num_cached_tokens


def sync(engine, folder, **options):
    with Bridge(CheckpointSource(folder), [VllmLLM(engine.llm)], **options) as bridge:
        assert bridge.sync().engines[0].notes == ()


@contextlib.contextmanager
def computing(engine, tokens):
    """Checks that the model is given just so many tokens meanwhile."""
    engine.inspect("record_passes")
    yield
    assert sum(count for count, _, _ in engine.inspect("passes")[0]) == tokens


def assert_recomputed(engine, requests):
    engine.inspect("record_passes")
    requests.run()
    assert engine.inspect("passes")[0][0][0] > len(PROMPT)
