"""One server with an API key, from its start on dummy weights to a trainer that dies. The tests share it, in order."""

import asyncio
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import requests

from fp8sync.adapters.checkpoint import CheckpointSource
from fp8sync.adapters.serving.access import credentials
from fp8sync.adapters.vllm import VllmLLM, VllmServer
from fp8sync.bridge import (
    Bridge,
    InputError,
    Network,
    Options,
    PeerError,
    RefusedError,
    Remote,
    VerificationError,
    status_of,
)
from tests.support.commands import fp8sync
from tests.support.stack.engines import AlwaysPaused, Server, settings
from tests.support.stack.processes import Ranks, alone
from tests.support.stack.versions import config_for, two_versions, wrong_digests

pytestmark = [pytest.mark.oldest_versions, pytest.mark.newest_vllm]
KEY = "short"
SECRET = "sixteen letters or more"
PROMPT = [5, 6, 7]


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return two_versions(tmp_path_factory.mktemp("weights"), "qwen3")[0]


@pytest.fixture(scope="module")
def server(weights):
    with Server(weights.parent / "bf16", config_for(weights), api_key=KEY) as server:
        yield server.ready()


def sync(server, weights):
    with Bridge(CheckpointSource(weights), [VllmServer(server.url, api_key=KEY)]) as bridge:
        return bridge.sync()


def readiness(server):
    """Asked as a router does, with no key."""
    answer = requests.get(f"{server.url}/ready", timeout=60)
    assert answer.status_code == (200 if answer.json()["ready"] else 503)
    return answer.json().get("reason", "ready")


def test_requests_wait_for_the_first_sync_and_the_server_says_that_it_is_not_ready(server, weights):
    assert "dummy weights" in readiness(server)
    assert requests.get(f"{server.url}/health_generate", timeout=60).status_code == 503
    assert fp8sync("status", server.url, "--api-key", KEY, "--json", "--timeout=60", status=1).json()["dummy"]
    with ThreadPoolExecutor(1) as pool:
        early = pool.submit(server.generate, PROMPT)
        for route in ("/pause?mode=keep", "/resume", "/sleep?level=0&mode=keep", "/wake_up"):  # as frameworks do
            server.post(route)
        with pytest.raises(requests.Timeout):
            server.generate(PROMPT, timeout=2)
        assert not early.done() and not server.paused
        fp8sync("send", weights, "--to", server.url, "--api-key", KEY)
        assert early.result() == server.generate(PROMPT)
    assert readiness(server) == "ready"
    assert status_of(VllmServer(server.url, api_key=KEY)).version == 1


def test_a_server_is_not_ready_between_a_failed_write_and_the_next_sync(server, weights):
    with wrong_digests(), pytest.raises(VerificationError):
        sync(server, weights)
    assert "partly written" in readiness(server)
    sync(server, weights)
    assert readiness(server) == "ready"


def test_no_route_that_changes_the_engine_answers_without_the_key(server):
    paths = requests.get(f"{server.url}/openapi.json", timeout=60).json()["paths"]
    changing = re.compile("pause|resume|sleep|wake|weight|rpc|reset|release|abort|server_info|world_size|render")
    routes = [(method, path) for path in paths if changing.search(path) for method in paths[path]]
    assert {"/pause", "/collective_rpc", "/init_weight_transfer_engine", "/wake_up"} <= {path for _, path in routes}
    for headers in ({}, {"Authorization": "Bearer wrong"}):
        for method, path in routes:
            assert requests.request(method, server.url + path, headers=headers, timeout=60).status_code == 401, path
    assert not server.paused
    for route in ("/health", "/metrics", "/version"):
        assert requests.get(server.url + route, timeout=60).ok


def test_neither_the_server_nor_its_receiver_takes_weights_without_the_key(server, weights, monkeypatch):
    with pytest.raises(InputError, match=r"401.*API key"):
        Bridge(CheckpointSource(weights), [VllmServer(server.url)]).sync()
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    engine = VllmServer(server.url)
    version = status_of(engine).version
    receiver = Remote(*engine.locate(Network(), 60))
    with pytest.raises(PeerError):
        status_of(receiver, Options(timeout=1))
    with pytest.raises(PeerError):
        Bridge(CheckpointSource(weights), [receiver], timeout=1).sync()
    assert status_of(engine).version == version


class _Doomed(AlwaysPaused):
    def __init__(self, url, has_paused, operators_route):
        super().__init__(url, api_key=KEY)
        self._has_paused, self._operators_route = has_paused, operators_route
        self._send, self._routes.request = self._routes.request, self._die_at_sleep

    def _die_at_sleep(self, method, route, timeout, body=None):
        if not route.startswith("/sleep"):
            return self._send(method, route, timeout, body)
        if self._has_paused:
            self._send(method, route, timeout)
        if self._operators_route:
            self._send("POST", self._operators_route, timeout)
        os._exit(9)


def _die_at_the_pause(url, folder, has_paused, operators_route):
    Bridge(CheckpointSource(folder), [_Doomed(url, has_paused, operators_route)]).sync()


def kill_trainer(server, weights, has_paused, operators_route=None):
    """A trainer dies just before or just after its pause. An operator may call a route in its last moment."""
    ranks = Ranks(1, _die_at_the_pause, server.url, weights, has_paused, operators_route)
    (trainer,) = ranks.processes
    trainer.join(120)
    assert trainer.exitcode == 9


def test_a_whole_server_serves_again_after_the_trainer_that_paused_it_has_died(server, weights):
    sync(server, weights)
    expected = server.generate(PROMPT)
    kill_trainer(server, weights, has_paused=True)
    assert server.generate(PROMPT) == expected and not server.paused


@pytest.mark.parametrize("has_paused", [False, True])
def test_an_operators_pause_outlasts_the_trainer_and_the_next_ones_sync(server, weights, has_paused):
    kill_trainer(server, weights, has_paused, "/pause?mode=keep&clear_cache=false")
    time.sleep(2)  # the receiver sees at once that the trainer is gone
    assert server.paused
    sync(server, weights)
    assert server.paused
    server.post("/resume")


def test_an_operators_pause_in_the_middle_of_a_sync_stays(server, weights):
    class Overlapped(VllmServer):
        def resume(self, timeout):
            server.post("/pause?mode=keep&clear_cache=false")
            super().resume(timeout)

    with Bridge(CheckpointSource(weights), [Overlapped(server.url, api_key=KEY)]) as bridge:
        bridge.sync()
    assert server.paused
    server.post("/resume")
    assert server.generate(PROMPT)


def test_a_running_engine_has_no_file_that_a_kill_could_leave(server):
    import psutil

    maps = "".join(Path(f"/proc/{child.pid}/maps").read_text() for child in psutil.Process(server.pid).children())
    assert set(re.findall(r"(\S*)fp8sync-guard", maps)) == {"/memfd:"}


def _generate_around_the_first_sync(weights):
    from vllm import LLM, SamplingParams

    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="1")  # as vLLM has it by default
    llm = LLM(str(weights.parent / "bf16"), **settings(config_for(weights)))
    request = (
        {"prompt_token_ids": PROMPT},
        SamplingParams(temperature=0, max_tokens=6, detokenize=False, ignore_eos=True),
    )
    with pytest.raises(RefusedError, match="dummy weights"):
        llm.generate(*request)
    Bridge(CheckpointSource(weights), [VllmLLM(llm)]).sync()
    (result,) = llm.generate(*request)
    return list(result.outputs[0].token_ids)


def test_an_llm_whose_core_has_its_own_process_raises_until_its_first_sync(server, weights):
    sync(server, weights)
    assert alone(_generate_around_the_first_sync, weights) == server.generate(PROMPT)[0]


def status_through_the_gate(route, headers, api_keys=None):
    from fp8sync.adapters.vllm.gate import Gate

    async def vllm(scope, receive, send):
        await send({"status": 200})

    app = SimpleNamespace(state=SimpleNamespace(args=SimpleNamespace(api_key=api_keys)))
    raw_headers = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
    scope = {"type": "http", "method": "POST", "path": route, "root_path": "/base", "headers": raw_headers, "app": app}
    send = mock.AsyncMock()
    asyncio.run(Gate(vllm)(scope, None, send))
    return send.call_args_list[0].args[0]["status"]


def test_the_gate_takes_the_secret_its_proof_or_any_key_and_leaves_clients_routes_to_vllm(monkeypatch):
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    assert status_through_the_gate("/pause", {}) == 200
    assert status_through_the_gate("/pause", {"Authorization": "bearer b"}, ["a", "b"]) == 200
    with monkeypatch.context() as patch:
        patch.setenv("VLLM_API_KEY", KEY)
        assert status_through_the_gate("/pause", {}) == 401
        assert status_through_the_gate("/pause", credentials(KEY, Network())) == 200
    monkeypatch.setenv("FP8SYNC_SECRET", SECRET)
    for route in ("/pause", "/base/pause", "/v1x", "/v1/completions/render", "/inference/v1/generate", "/new"):
        assert status_through_the_gate(route, {}) == 401
        assert status_through_the_gate(route, credentials("é", Network(secret=SECRET[::-1]))) == 401
    proof = credentials(None, Network())
    assert SECRET not in str(proof)
    for headers in (proof, {"Authorization": f"Bearer {SECRET}"}):
        assert status_through_the_gate("/pause", headers) == 200
    for route in ("/v1/completions", "/base/v1/completions", "/tokenize"):
        assert status_through_the_gate(route, {}) == 200
