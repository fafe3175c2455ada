"""A real SGLang engine in service: what it holds back, whom it lets in, and what a dead trainer leaves."""

import contextlib
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest
import requests
import torch

from fp8sync import (
    Bridge,
    CheckpointSource,
    InputError,
    Network,
    RefusedError,
    SglangEngine,
    SglangServer,
    Store,
    status_of,
)
from fp8sync.adapters.sglang import engine_settings
from tests.support import oracle
from tests.support.commands import fp8sync, free_port
from tests.support.snippets import commands
from tests.support.stack import processes, sglang_engines
from tests.support.stack.engines import assert_same_ranks
from tests.support.stack.sglang_engines import ADMIN, PROMPT, Server, cold_loads
from tests.support.stack.sglang_requests import sync, sync_during_a_request
from tests.support.stack.versions import config_for, tensors_of, two_versions, wrong_digests

pytestmark = pytest.mark.sglang
SECRET = "one that is long enough"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sglang")
    two_versions(folder, "qwen3")
    return folder


@pytest.fixture(scope="module")
def colds(folder):
    with cold_loads(folder, generate=True) as results:
        return results()


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder / "bf16", tp_size=2, **ADMIN) as server:
        yield server


def held(pool, server):
    """A request that gets no answer for a while."""
    request = pool.submit(server.generate)
    assert not wait([request], 1.5).done
    return request


def test_requests_wait_for_the_first_sync_whoever_resumes_it(folder, colds):
    with ThreadPoolExecutor() as pool, Server(folder / "bf16", **ADMIN) as server:
        key = "--api-key", server.key
        assert [server.get(route).status_code for route in ("/health", "/health_generate", "/ready")] == [200, 503, 503]
        assert "dummy weights" in fp8sync("status", server.url, *key, status=1).out
        server.post("/continue_generation", {"torch_empty_cache": False})
        request = held(pool, server)
        fp8sync("send", folder / "a", "--to", server.url, *key, "--step", 7)
        assert request.result() == colds["a"][1] and server.about["weight_version"] == "7"
        assert server.get("/ready").ok
        assert "SGLang" in fp8sync("doctor", server.url, *key).out


@pytest.mark.parametrize("in_flight", ["keep", "continue", "wait", "abort"])
@pytest.mark.oldest_sglang
def test_a_sync_during_a_request(server, folder, in_flight):
    sync_during_a_request(server, folder, in_flight)


def _die_in_a_write(url, key, folder):
    def die(done, total):
        if done:
            os.kill(os.getpid(), signal.SIGKILL)

    engine = SglangServer(url, api_key=key)
    Bridge(CheckpointSource(folder), [engine], link="tcp", staged=False, progress=die, timeout=4).sync()


@pytest.mark.oldest_sglang
def test_a_trainer_that_is_killed_in_a_write_leaves_requests_waiting_for_the_next(server, folder):
    sync(server, folder / "a")
    on_a = server.generate()
    with pytest.raises(EOFError):
        processes.alone(_die_in_a_write, server.url, server.key, folder / "b")
    with ThreadPoolExecutor() as pool:
        assert "partly written" in server.get("/ready").json()["reason"]
        assert not status_of(server.handle()).whole
        request = held(pool, server)
        sync(server, folder / "a", in_flight="wait")
        assert request.result() == on_a


@pytest.mark.oldest_sglang
def test_requests_that_a_lost_trainer_had_held_are_let_in(server, folder):
    sync(server, folder / "a")
    on_a = server.generate()
    engine = server.handle()
    with Bridge(CheckpointSource(folder / "b"), [engine], timeout=4), ThreadPoolExecutor() as pool:
        engine.pause(True, "wait", 4)
        request = held(pool, server)
        assert [token for token, _ in request.result()] == [token for token, _ in on_a]


@pytest.mark.oldest_sglang
def test_weights_that_fail_the_read_back_are_not_served(server, folder):
    with wrong_digests(), pytest.raises(Exception, match="differ"):
        sync(server, folder / "b")
    assert server.get("/ready").status_code == 503
    sync(server, folder / "b")
    assert server.get("/ready").ok


@pytest.mark.oldest_sglang
def test_an_operators_pause_outlasts_a_sync(server, folder):
    sync(server, folder / "a")
    server.inspect("record_slowly", 0.05)
    events = server.stream(PROMPT, 40)
    server.post("/pause_generation", {"mode": "in_place"})
    sync(server, folder / "b", in_flight="wait")
    server.inspect("passes")
    server.inspect("record_slowly", 0)
    time.sleep(1)
    assert server.inspect("passes") == [[], []]
    server.post("/continue_generation", {"torch_empty_cache": False})
    assert list(events)[-1]["completion_tokens"] == 40


@pytest.mark.oldest_sglang
def test_sleeping_weights_are_not_written(server, folder):
    sync(server, folder / "a")
    server.post("/release_memory_occupation", {"tags": ["weights"]})
    assert "asleep" in server.get("/ready").json()["reason"]
    with pytest.raises(RefusedError, match="asleep"):
        sync(server, folder / "b")
    server.post("/resume_memory_occupation", {"tags": ["weights"]})
    assert sync(server, folder / "b").verified


@pytest.mark.exhaustive
@pytest.mark.oldest_sglang
def test_replicas_behind_one_front_end_all_get_the_weights(folder, colds):
    with Server(folder / "bf16", dp_size=2) as server:
        sync(server, folder / "a")
        assert_same_ranks(server.inspect("bits"), colds["a"][0] * 2)
        assert server.generate() == server.generate() == colds["a"][1]  # they take turns


@pytest.mark.parametrize("protection", [{"api_key": SECRET}, {"environment": {"FP8SYNC_SECRET": SECRET}}], ids=str)
def test_strangers_cannot_change_the_weights(folder, protection):
    with Server(folder / "bf16", **protection) as server:
        for route in ("fp8sync/call_workers", "update_weights_from_disk", "destroy_weights_update_group"):
            assert requests.post(f"{server.url}/{route}", json={}).status_code == 401
        assert requests.get(f"{server.url}/ready").status_code == 503
        with pytest.raises(InputError, match="401"):
            status_of(SglangServer(server.url))
        network = Network(secret=None if server.key else SECRET)
        assert sync(server, folder / "a", network=network).verified


def test_the_manuals_commands_serve_follow_a_store_and_look_at_an_engine(folder, colds, tmp_path):
    for step, name in ((40, "a"), (41, "b")):
        with Bridge(CheckpointSource(folder / name), [Store(str(tmp_path))]) as bridge:
            bridge.sync(step=step)
    places = {"MODEL": folder / "bf16", "Qwen/Qwen3-8B": folder / "bf16", "s3://bucket/run": tmp_path}
    *serves, _ = commands("docs/sglang.md", places) + commands("docs/store.md", places)
    with contextlib.ExitStack() as stack:
        plain, newest, rolled_back = [stack.push(Server(*words[2:])) for words in serves]
        assert newest.ready().generate() == colds["b"][1] and newest.about["weight_version"] == "41"
        assert rolled_back.ready().generate() == colds["a"][1] and rolled_back.about["weight_version"] == "40"
        places |= {"http://a:8000": plain.ready().url, "http://b:8000": newest.url, "http://127.0.0.1:8000": plain.url}
        fp8sync(*commands("docs/store.md", places)[-1][1:], "--versions=1")
        assert plain.generate() == colds["b"][1]
        status, doctor = (fp8sync(*words[1:]).out for words in commands("docs/troubleshooting.md", places))
        assert "(step 41), whole" in status and "SGLang" in doctor


@pytest.mark.exhaustive
def test_one_engine_relays_to_another(folder, colds):
    with Server(folder / "bf16") as one, Server(folder / "bf16") as other:
        with Bridge(CheckpointSource(folder / "b"), [one.handle(), other.handle()], link="tcp") as bridge:
            report = bridge.sync()
        assert sorted(bool(engine.bytes_relayed) for engine in report.engines) == [False, True]
        assert one.generate() == other.generate() == colds["b"][1]


def _in_process(folder, scratch):
    import sglang

    sglang_engines.with_inspection(Path(scratch))
    settings = sglang_engines.settings(port=free_port()) | engine_settings(folder / "bf16")
    engine = sglang.Engine(model_path=str(folder / "bf16"), **settings)

    def generate():
        sampling = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}
        return engine.generate(input_ids=PROMPT, sampling_params=sampling)["output_ids"]

    with pytest.raises(RefusedError, match=r"call bridge\.sync\(\) first"):
        generate()
    outputs = []
    for name in "ab":
        with Bridge(CheckpointSource(folder / name), [SglangEngine(engine)]) as bridge:
            bridge.sync()
            bridge.sync()
        outputs.append(generate())
    return outputs


@pytest.mark.exhaustive
def test_an_engine_in_the_trainers_process(folder, colds, tmp_path):
    expected = [[token for token, _ in colds[name][1]] for name in "ab"]
    assert processes.alone(_in_process, folder, tmp_path) == expected


@pytest.mark.exhaustive
def test_one_bridge_feeds_vllm_and_sglang(folder, colds):
    from tests.support.stack import engines

    vllms = {"PYTHONPATH": str(Path(os.environ["FP8SYNC_VERL"]).with_name("vllm-0.35.0"))}
    with engines.Server(folder / "bf16", config_for(folder / "a"), vllms) as vllm, Server(folder / "bf16") as sglang:
        sent = fp8sync("send", folder / "b", "--to", vllm.ready().url, "--to", sglang.url, "--json").json()
        assert not sent["failed"] and sglang.generate() == colds["b"][1]
        oracle.assert_same(engines.served_tensors(vllm, folder / "bf16"), tensors_of(folder / "b"))


def _the_example(folder):
    from examples import sglang_loop

    torch.backends.cuda.enable_flash_sdp(False)  # on a CPU too, where its backward pass now and then gives NaN
    return sglang_loop.train(str(folder), **sglang_engines.settings(port=free_port()))


def test_the_example(folder):
    answers = processes.alone(_the_example, folder / "bf16")
    assert [answer["weight_version"] for answer in answers] == ["0", "1", "2"]
