"""The handles on vLLM, against stand-ins that misbehave as a real engine seldom does on demand."""

import contextlib
import http.server
import itertools
import json
import socket
import threading
import time
from types import SimpleNamespace
from unittest import mock

import pytest

from fp8sync.adapters.serving.discovery import Announcement, WorkerCall, announce
from fp8sync.adapters.vllm import VllmActor, VllmLLM, VllmServer
from fp8sync.bridge import InputError, Network, PeerError, RefusedError, Remote, SyncTimeout
from fp8sync.bridge.sender.handles import Handle

ROLL_CALL = "/init_weight_transfer_engine"
HANG_UP = "hang up"
SILENCE = "silence"


@contextlib.contextmanager
def serving(statuses):
    """Answers each route as `statuses` says, or with 200. Yields its URL and the list of routes that were called."""
    routes = []

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            routes.append(self.path.partition("?")[0])
            status = statuses.get(routes[-1], 200)
            if status == SILENCE:
                time.sleep(0.5)
            if status in (HANG_UP, SILENCE):
                self.close_connection = True
                return
            self.send_response(status)
            self.send_header("Content-Length", "2")
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(b"{}")
            if status == 500:  # vLLM then hangs up, a moment later
                time.sleep(0.1)
                self.close_connection = True

        do_GET = do_POST

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", routes
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("status", "kind"), [(HANG_UP, PeerError), (SILENCE, SyncTimeout), (503, PeerError), (307, PeerError)]
)
def test_a_pause_that_fails_is_not_sent_again(status, kind):
    with serving({"/sleep": status}) as (url, routes), pytest.raises(PeerError) as raised:
        VllmServer(url).pause(True, "keep", 0.3)
    assert raised.type is kind
    assert routes == ["/sleep"]


@pytest.mark.parametrize(
    ("statuses", "kind"),
    [({ROLL_CALL: 404}, InputError), ({ROLL_CALL: 500}, InputError), ({ROLL_CALL: 500, "/is_paused": 500}, PeerError)],
)
def test_a_server_without_the_plug_in_is_told_from_a_dead_one(statuses, kind):
    with serving(statuses) as (url, _), pytest.raises(kind):
        VllmServer(url).locate(Network(), 5)


def test_a_server_that_is_not_listening_yet_is_waited_for():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        began = time.monotonic()
        with pytest.raises(PeerError, match=r"cannot reach.*refused"):
            VllmServer(f"http://127.0.0.1:{reserved.getsockname()[1]}").locate(Network(), 1)
    assert time.monotonic() - began > 0.7


def test_a_probe_of_a_server_makes_no_roll_call_and_uses_no_proxy(monkeypatch):
    with serving({}) as (url, routes), serving({}) as (proxy, proxied):
        monkeypatch.setenv("http_proxy", proxy)
        monkeypatch.setenv("no_proxy", "")
        VllmServer(url).probe(Network(), 5)
    assert routes == ["/is_paused"] and not proxied


def test_a_probe_of_an_actor_makes_no_roll_call():
    actor = SimpleNamespace(collective_rpc=None, reset_prefix_cache=None, __ray_ready__=mock.Mock())
    with mock.patch("ray.get"):
        VllmActor(actor).probe(Network(), 5)
    actor.__ray_ready__.remote.assert_called_once_with()


def llm_with(executor, world_size):
    parallel = SimpleNamespace(distributed_executor_backend=executor, world_size=world_size)
    return SimpleNamespace(llm_engine=SimpleNamespace(vllm_config=SimpleNamespace(parallel_config=parallel)))


def test_two_engines_of_two_ranks_each_are_told_apart():
    with mock.patch("torch.distributed.get_rank", side_effect=range(4)):
        handles = [VllmLLM(llm_with("external_launcher", 2)) for _ in range(4)]
    assert handles[0].part_of == handles[1].part_of != handles[2].part_of == handles[3].part_of
    assert {handle.parts for handle in handles} == {2}


def test_one_worker_of_two_is_too_few_without_the_external_launcher():
    with mock.patch("fp8sync.adapters.serving.handle.roll_call", return_value=[Announcement("", rank=0, ranks=2)]):
        with pytest.raises(PeerError, match="not all of the engine's workers"):
            VllmLLM(llm_with("mp", 2)).locate(Network(), 5)


def test_an_engine_whose_guard_no_worker_reaches_is_refused():
    workers = [Announcement("", rank=0, ranks=1, misses_guard=True)]
    with mock.patch("fp8sync.adapters.serving.handle.roll_call", return_value=workers):
        with pytest.raises(RefusedError, match="cannot reach its scheduler"):
            VllmLLM(llm_with("ray", 1)).locate(Network(), 5)


@contextlib.contextmanager
def balancer(turns):
    """A URL that gives each new connection to the next of the one-worker engines in `turns`, round and round."""
    engines = itertools.cycle(turns)

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def handle(self):
            self.receiver = f"ipc://{next(engines)}"
            super().handle()

        def do_POST(self):
            if body := self.rfile.read(int(self.headers.get("Content-Length", 0))):
                call = WorkerCall(**json.loads(body)["init_info"])
                announce(call, Announcement(call.token, 0, 1, self.receiver), Network())
            answer = b'{"world_size": 1}'
            self.send_response(200)
            self.send_header("Content-Length", str(len(answer)))
            self.end_headers()
            self.wfile.write(answer)

        do_GET = do_POST

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.parametrize("turns", ["ab", "abc", "aaaab"])
def test_one_url_for_several_engines_is_refused(turns):
    with balancer(turns) as url, pytest.raises(RefusedError, match="several engines in turn"):
        VllmServer(url).locate(Network(), 20)


def test_a_proxy_for_one_engine_is_accepted():
    with balancer("a") as url:
        assert VllmServer(url).locate(Network(), 20) == ["ipc://a"]


GUARDED = {"guarded": True, "clears_cache": True}


def continuing(engine, **worker):
    """The bridge's side of a handle whose one worker has announced these facts, and the notes for the report."""
    handle = Handle(engine, None, Network())
    with (
        mock.patch("fp8sync.adapters.serving.handle.roll_call", return_value=[Announcement("", 0, 1, **worker)]),
        mock.patch.object(engine, "_count_workers", return_value=None),
    ):
        return handle, handle.locate(5, None, "continue").notes


class OwnPause(VllmServer):
    def pause(self, running, in_flight, timeout):
        self._routes.request("POST", f"/pause?mode={in_flight}", timeout)


@pytest.mark.parametrize(
    ("kind", "worker", "reason"),
    [
        (VllmServer, {}, "workers on another machine"),
        (VllmServer, GUARDED | {"has_connector": True, "clears_cache": False}, "KV connector"),
        (OwnPause, GUARDED, "OwnPause has methods of its own"),
    ],
)
def test_an_engine_that_cannot_continue_gets_just_the_calls_of_keep_and_a_note(kind, worker, reason):
    engine = kind("http://127.0.0.1:1")
    handle, notes = continuing(engine, multimodal=True, **worker)
    with mock.patch.object(engine._routes, "request") as request:
        handle.pause(True, "continue", 5), handle.clear_caches(5), handle.lend("loan")
    with mock.patch.object(engine._routes, "request") as expected:
        engine.pause(True, "keep", 5), engine.clear_caches(5), engine.lend("loan")
    assert request.call_args_list == expected.call_args_list
    assert not request.call_args.args[-1]["init_info"]["continues"]
    assert len(notes) == 1 and reason in notes[0]


def test_a_server_that_continues_is_paused_and_no_cache_is_cleared():
    with serving({}) as (url, routes):
        handle, notes = continuing(VllmServer(url), multimodal=True, **GUARDED)
        handle.pause(True, "continue", 5), handle.clear_caches(5)
    assert routes == ["/sleep"] and not notes


def test_standalone_receivers_have_no_cache_and_get_no_note():
    assert not Handle(Remote("ipc://receiver"), None, Network()).locate(5, None, "continue").notes
