"""vLLM's real engine, loaders and FP8 layers on the CPU. The oracle is an engine that loaded a checkpoint cold."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import requests
import torch

from fp8sync.adapters.checkpoint import CheckpointSource
from fp8sync.adapters.models import families, parallel
from fp8sync.adapters.models.config import ModelConfig
from fp8sync.adapters.serving.routes import Routes
from fp8sync.adapters.tensors import TensorSource
from fp8sync.adapters.vllm import VllmLLM, VllmServer
from fp8sync.bridge import Bridge, InputError, RefusedError, VerificationError
from tests.support.commands import fp8sync
from tests.support.stack.engines import AlwaysPaused, InProcess, Server, cold_loads
from tests.support.stack.processes import alone
from tests.support.stack.versions import (
    a_b_a,
    config_for,
    learned_regions,
    refused_at_connect,
    tensors_of,
    two_versions,
    wrong_digests,
)


@pytest.mark.newest_vllm
@pytest.mark.parametrize(
    ("family", "changes"), [("qwen3", {"tie_word_embeddings": True}), ("qwen3_moe", {}), ("llama", {})]
)
def test_each_sync_into_an_llm_equals_a_cold_load(tmp_path, family, changes):
    """From a dummy start, at the same addresses, and with no hit in the old version's prefix cache."""
    colds = cold_loads(two_versions(tmp_path, family, **changes))
    assert colds[0][1] != colds[1][1]
    report = alone(a_b_a, tmp_path, colds, True)
    assert report.engines[0].notes == ()


def _refusals(folder):
    tensors, config = tensors_of(folder / "a"), config_for(folder / "a")
    engine = InProcess(folder / "bf16", config)
    Bridge(TensorSource(tensors), [VllmLLM(engine.llm)]).sync()
    before, expert = engine.inspect("bits"), "model.layers.1.mlp.experts.2.down_proj.weight"

    def refused(kind, match, *removed, **added):
        changed = {name: t for name, t in (tensors_of(folder / "b") | added).items() if name not in removed}
        with pytest.raises(kind, match=match):
            Bridge(TensorSource(changed), [VllmLLM(engine.llm)]).sync()
        assert engine.inspect("bits") == before

    refused(InputError, f"{expert}_scale_inv is missing", f"{expert}_scale_inv")
    refused(RefusedError, "layers.1.mlp.experts.2.down_proj is missing", expert, f"{expert}_scale_inv")
    key = "model.layers.0.self_attn.k_proj.weight"
    refused(RefusedError, r"qkv_proj.weight gets only .*q_proj.weight, .*v_proj.weight", key, f"{key}_scale_inv")
    refused(RefusedError, "model.norm.weight gets nothing", "model.norm.weight")
    refused(RefusedError, "model.layers.0.stray.weight", **{"model.layers.0.stray.weight": torch.ones(3)})
    refused(RefusedError, r"lm_head.weight \[900, 384\]", **{"lm_head.weight": tensors["lm_head.weight"][:900]})
    engine.inspect("poison")
    assert Bridge(TensorSource(tensors), [VllmLLM(engine.llm)]).sync().version == 2
    assert engine.inspect("bits") == before


@pytest.mark.oldest_versions
def test_a_model_that_does_not_fill_the_engine_changes_nothing(tmp_path):
    """A scale, an expert, a fused part or a norm is missing; a tensor is extra; the vocabulary is too short."""
    two_versions(tmp_path, "qwen3_moe")
    alone(_refusals, tmp_path)


def test_a_router_in_fp8_is_reported_at_connect_time(tmp_path):
    """The router is missing from the engine's ignore list, and the error says how to mend that."""
    two_versions(tmp_path, "qwen3_moe")
    quantization = config_for(tmp_path / "a") | {"ignored_layers": ["lm_head"]}
    alone(refused_at_connect, tmp_path, quantization, "router model.layers.0.mlp.gate in FP8.*ignored_layers")


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("moe")
    versions = two_versions(folder, "qwen3_moe", num_key_value_heads=1)
    return folder, dict(zip("ab", cold_loads(versions), strict=True))


@pytest.fixture(scope="module")
def server(moe):
    with Server(moe[0] / "bf16", config_for(moe[0] / "a")) as server:
        yield server.ready()


def send(server, folder, handle=VllmServer, **options):
    with Bridge(CheckpointSource(folder), [handle(server.url)], **options) as bridge:
        return bridge.sync()


with_and_without_a_pause = pytest.mark.parametrize("handle", [AlwaysPaused, VllmServer])


@pytest.mark.oldest_versions
@with_and_without_a_pause
def test_a_server_is_written_cleared_and_left_running(moe, server, handle):
    folder, colds = moe
    for name in "aba":
        send(server, folder / name, handle)
        assert server.inspect("bits") == colds[name][0] and not server.paused
        assert server.generate() == colds[name][1] and server.cached_tokens == 0


@contextlib.contextmanager
def routes_called(before_a_loan=lambda: None):
    routes = []
    request = Routes.request

    def spy(engine, method, route, timeout, body=None):
        routes.append(route.partition("?")[0])
        if body and body["init_info"]["loan"]:
            before_a_loan()
        return request(engine, method, route, timeout, body)

    with mock.patch.object(Routes, "request", spy):
        yield routes


LOAN = "/init_weight_transfer_engine"


@pytest.mark.oldest_versions
def test_an_idle_server_takes_one_call(moe, server):
    folder, colds = moe
    send(server, folder / "a")
    server.generate()
    with Bridge(CheckpointSource(folder / "b"), [VllmServer(server.url)]) as bridge, routes_called() as routes:
        bridge.sync()
    assert routes == [LOAN] and not server.paused
    assert server.generate() == colds["b"][1] and server.cached_tokens == 0


@pytest.mark.oldest_versions
@pytest.mark.parametrize("late", [False, True])
def test_a_request_under_way_gets_its_pause_however_late_it_came(moe, server, late):
    """With `wait`, all its tokens are the old version's. A `late` one comes after the engine was seen idle."""
    folder, colds = moe
    send(server, folder / "a")
    expected = server.generate([5, 6, 7], 150)
    asked = []

    def ask_once():
        if not asked:
            asked.append(server.start_generating([5, 6, 7], 150))

    with Bridge(CheckpointSource(folder / "b"), [VllmServer(server.url)], in_flight="wait") as bridge:
        if not late:
            ask_once()
        with routes_called(ask_once) as routes:
            bridge.sync()
    if late:
        assert routes.pop(0) == LOAN  # the try without a pause
    assert routes == ["/is_paused", "/sleep", LOAN, "/wake_up"]
    assert list(asked[0]) == expected[0]
    assert server.generate() == colds["b"][1]


@pytest.mark.oldest_versions
def test_a_request_that_makes_progress_may_outlast_the_timeout(moe, server):
    folder, colds = moe
    send(server, folder / "a")
    expected, _ = server.generate([5, 6, 7], 20)
    with Bridge(CheckpointSource(folder / "b"), [VllmServer(server.url)], in_flight="wait", timeout=2) as bridge:
        with server.slowed(seconds_a_step=0.3):
            tokens = server.start_generating([5, 6, 7], 20)
            report = bridge.sync()
    assert report.engines[0].paused_seconds > 4
    assert list(tokens) == expected
    assert server.inspect("bits") == colds["b"][0] and not server.paused


@pytest.mark.oldest_versions
@pytest.mark.parametrize("is_paused", [False, True])
def test_a_caller_who_pauses_gets_no_pause_or_resume_yet_no_cached_token_survives(moe, server, is_paused):
    folder, colds = moe
    send(server, folder / "a")
    server.generate()
    assert server.generate() == colds["a"][1] and server.cached_tokens > 0
    if is_paused:
        server.post("/pause?mode=keep&clear_cache=false")
    with routes_called() as routes:
        send(server, folder / "b", pause="caller")
    assert set(routes) == {LOAN, "/get_world_size"}
    assert server.paused == is_paused
    server.post("/resume")
    assert server.inspect("bits") == colds["b"][0]
    assert server.generate() == colds["b"][1] and server.cached_tokens == 0


def test_a_subclass_keeps_its_pause(moe, server):
    folder, colds = moe
    with routes_called() as routes:
        send(server, folder / "a", AlwaysPaused)
    assert "/sleep" in routes
    assert server.inspect("bits") == colds["a"][0]


@with_and_without_a_pause
def test_a_pause_by_someone_else_stays(moe, server, handle):
    folder, colds = moe
    send(server, folder / "a")
    server.generate()
    server.post("/pause?mode=keep&clear_cache=false")
    send(server, folder / "b", handle)
    assert server.paused
    server.post("/resume")
    assert server.generate() == colds["b"][1] and server.cached_tokens == 0


def test_the_command_sends_to_a_server(moe, server):
    folder, colds = moe
    before = fp8sync("status", server.url, "--json").json()
    lines = fp8sync("send", folder / "a", folder / "b", "--to", server.url, "--json").lines()
    assert [line["version"] for line in lines] == [before["version"] + 1, before["version"] + 2]
    assert server.inspect("bits") == colds["b"][0]


@pytest.mark.oldest_versions
@with_and_without_a_pause
def test_a_partly_written_server_serves_nothing_until_healed(moe, server, handle):
    folder, colds = moe
    version = send(server, folder / "a").version
    with wrong_digests(), pytest.raises(VerificationError):
        send(server, folder / "b", handle)
    status = fp8sync("status", server.url, "--json", status=1).json()
    assert (status["version"], status["whole"]) == (version, False)
    assert server.paused
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(server.generate)
        for route in ("/resume", "/wake_up"):
            server.post(route)
            with pytest.raises(requests.Timeout):
                server.generate(timeout=1)
        assert send(server, folder / "a", handle).version == version + 1
        assert waiting.result() == colds["a"][1] and not server.paused
    assert server.inspect("bits") == colds["a"][0]


def test_a_staged_sync_that_fails_leaves_the_old_version_serving(moe, server):
    folder, colds = moe
    send(server, folder / "a", staged=True)
    with wrong_digests(), pytest.raises(VerificationError):
        send(server, folder / "b", staged=True)
    assert server.generate() == colds["a"][1]


@pytest.mark.parametrize("in_flight", ["keep", "wait"])
def test_requests_during_syncs_are_not_lost_and_see_whole_versions(moe, server, in_flight):
    """A request for one token is one forward pass, so its answer must be that of one version."""
    folder, _ = moe
    live, expected, stop = tensors_of(folder / "a"), [], threading.Event()

    def ask():
        answers = []
        while not stop.is_set():
            answers.append(server.generate([5, 6, 7], 1))
        return answers

    with (
        Bridge(TensorSource(live), [VllmServer(server.url)], in_flight=in_flight) as bridge,
        ThreadPoolExecutor() as pool,
    ):

        def sync(name):
            live.update(tensors_of(folder / name))
            bridge.sync()

        for name in "ab":
            sync(name)
            expected.append(server.generate([5, 6, 7], 1))
        asking = pool.submit(ask)
        for name in "ab" * 4:
            sync(name)
            time.sleep(0.2)
        stop.set()
    assert {str(answer) for answer in asking.result()} == set(map(str, expected))


def _sharded(folder, sizes, other_url):
    from tests.support.regions import assert_same_regions

    engine = InProcess(folder / "bf16", config_for(folder / "a"), **sizes)
    engine.inspect("poison")
    with Bridge(CheckpointSource(folder / "b"), [VllmLLM(engine.llm), VllmServer(other_url)]) as bridge:
        report = bridge.sync()
    tp = sizes.get("tensor_parallel_size", 1)
    rollout = parallel.RolloutSizes(tp, ep=tp if sizes.get("enable_expert_parallel") else 1)
    predicted = list(parallel.layouts(families.describe(ModelConfig.read(folder / "a")), rollout))
    for regions, learned in zip(predicted, engine.llm.collective_rpc(learned_regions), strict=True):
        assert_same_regions(regions, learned)
    shards = sum(region.box.nbytes(region.spec.format) for regions in predicted for region in regions)
    assert not report.failed and report.engines[0].bytes_received == shards
    return engine.inspect("bits"), engine.generate()


@pytest.mark.parametrize("expert_parallel", [None, True])
def test_two_engines_of_different_layouts_in_one_sync(moe, server, expert_parallel):
    """The one KV head reaches both ranks, and another rank's experts do not count as missing."""
    folder, colds = moe
    send(server, folder / "a")
    sizes = {"tensor_parallel_size": 2, "enable_expert_parallel": expert_parallel}
    assert [alone(_sharded, folder, sizes, server.url)] == cold_loads([folder / "b"], **sizes)
    assert server.inspect("bits") == colds["b"][0]
