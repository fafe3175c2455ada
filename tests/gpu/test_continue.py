"""`in_flight="continue"` into a `vllm serve` under load. The oracle is an engine that loaded its weights cold."""

import asyncio
import importlib.util
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import requests

from fp8sync.adapters.tensors import TensorSource
from fp8sync.adapters.vllm import VllmActor, VllmServer
from fp8sync.bridge import Bridge
from tests.support.stack.engines import CUTLASS, PROMPT, Server, cold_loads, settings
from tests.support.stack.gpu_weights import Weights
from tests.support.stack.processes import alone
from tests.support.stack.version_spans import IN_FLIGHT, assert_spans_match_the_weights
from tests.support.stack.versions import config_for, two_versions

PROMPTS = [PROMPT, PROMPT[::-1], PROMPT[1:], [5, 6, 7]]
TOKENS = 100
SECONDS_A_STEP = "0.05"


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """The folder, and what a cold load of the second version answers."""
    folder = tmp_path_factory.mktemp("versions")
    _, second = two_versions(folder, "qwen3")
    return folder, cold_loads([second], **CUTLASS)[0][1]


@pytest.fixture(scope="module", params=["async_scheduling", "no_async_scheduling"])
def server(versions, request):
    """vLLM never schedules asynchronously on the CPU, so there the two are alike."""
    folder, _ = versions
    with Server(folder / "bf16", config_for(folder / "a"), **CUTLASS, **{request.param: True}) as server:
        yield server.ready()


def preemptions(server):
    lines = requests.get(f"{server.url}/metrics", timeout=60).text.splitlines()
    (line,) = (line for line in lines if line.startswith("vllm:num_preemptions_total"))
    return float(line.split()[-1])


@pytest.mark.parametrize("pause", ["bridge", "caller"])
def test_requests_run_on_over_syncs_and_new_ones_get_no_old_block(versions, server, pause):
    folder, cold = versions
    weights = Weights(folder)
    whole_versions = set()
    with Bridge(TensorSource(weights), [VllmServer(server.url)]) as bridge:
        for name in "ba":
            weights.become(name)
            bridge.sync()
            whole_versions |= set(server.inspect("checksum")[0])
    assert len(whole_versions) == 2
    server.generate([9], 1)  # the scheduler takes note of those syncs
    preempted = preemptions(server)

    with Bridge(TensorSource(weights), [VllmServer(server.url)], in_flight="continue", pause=pause) as bridge:
        server.inspect("record_slowly", SECONDS_A_STEP)
        answers = [server.start_generating(prompt, TOKENS) for prompt in PROMPTS]
        tokens = [[] for _ in PROMPTS]
        for name in "bab":
            weights.become(name)
            if pause == "caller":
                server.post("/pause?mode=keep&clear_cache=false")  # as TRL does
            assert bridge.sync().engines[0].notes == ()
            assert server.paused == (pause == "caller")
            if pause == "caller":
                server.post("/resume")
            tokens[-1] += [next(answers[-1]) for _ in range(5)]
        for so_far, answer in zip(tokens, answers, strict=True):
            so_far += answer
    (passes,) = server.inspect("passes")

    assert [len(answer) for answer in tokens] == [TOKENS] * len(PROMPTS), "a request was lost"
    assert preemptions(server) == preempted
    computed = sum(count for count, _, _ in passes)
    assert computed == sum(len(prompt) + TOKENS - 1 for prompt in PROMPTS), "a token was computed twice"
    assert all(before == after for _, before, after in passes), "the weights changed during a forward pass"
    assert {before for _, before, _ in passes} == whole_versions, "a forward pass saw neither version, or one saw none"

    assert server.generate() == cold and server.cached_tokens == 0
    for prompt, answer in zip(PROMPTS[1:], tokens[1:], strict=True):
        server.generate(prompt + answer, 1)
        assert server.cached_tokens == 0
    assert server.generate()[0] == cold[0] and server.cached_tokens > 0


@pytest.mark.parametrize(("in_flight", "pause"), [*((each, "bridge") for each in IN_FLIGHT), ("continue", "caller")])
def test_each_token_has_the_version_that_made_it(versions, server, in_flight, pause):
    assert_spans_match_the_weights(server, versions[0], in_flight, pause)


async def _through_an_actor(folder, cold):
    """The engine is a real `AsyncLLM`. Its event loop stands in for Ray."""
    from vllm import AsyncEngineArgs, SamplingParams
    from vllm.v1.engine.async_llm import AsyncLLM

    arguments = settings(config_for(folder / "a"), **CUTLASS)
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(str(folder / "bf16"), **arguments))
    loop = asyncio.get_running_loop()

    def remote(name):
        method = getattr(engine, name)
        return SimpleNamespace(remote=lambda *a, **k: asyncio.run_coroutine_threadsafe(method(*a, **k), loop))

    def generate(name, tokens):
        sampling = SamplingParams(temperature=0, max_tokens=tokens, detokenize=False, ignore_eos=True)
        return engine.generate({"prompt_token_ids": PROMPT}, sampling, name)

    methods = ("collective_rpc", "reset_prefix_cache", "is_paused", "pause_generation", "resume_generation")
    actor = VllmActor(SimpleNamespace(**{name: remote(name) for name in methods}))
    weights = Weights(folder)
    bridge = Bridge(TensorSource(weights), [actor], in_flight="continue")
    try:
        await asyncio.to_thread(bridge.sync)
        await engine.collective_rpc("inspect_record_slowly", args=(SECONDS_A_STEP,))
        running = generate("running", TOKENS)
        await anext(running)
        weights.become("b")
        assert (await asyncio.to_thread(bridge.sync)).engines[0].notes == ()
        outputs = [output async for output in running]
        assert len(outputs[-1].outputs[0].token_ids) == TOKENS
        (passes,) = await engine.collective_rpc("inspect_passes")
        assert sum(count for count, _, _ in passes) == len(PROMPT) + TOKENS - 1
        assert len({before for _, before, _ in passes}) == 2
        outputs = [output async for output in generate("new", len(cold[0]))]
        assert list(outputs[-1].outputs[0].token_ids) == cold[0] and outputs[-1].num_cached_tokens == 0
    finally:
        await asyncio.to_thread(bridge.close)
        engine.shutdown()


def _run_actor(folder, cold):
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="1")
    with mock.patch("ray.get", lambda future, timeout: future.result(timeout)):
        asyncio.run(_through_an_actor(folder, cold))


@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray")
def test_a_request_runs_on_in_an_actor(versions):
    alone(_run_actor, *versions)
