"""Short resources, long work and odd options. What can fail is tried before an engine is taken out of service."""

import errno
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from fp8sync.adapters.checkpoint import CheckpointSink
from fp8sync.adapters.tensors import TensorSource
from fp8sync.bridge import Bridge, InputError, Options, PeerError, Receiver, Remote, SyncTimeout, links, status_of
from fp8sync.bridge.links.base import Pair
from fp8sync.bridge.payload import routes
from fp8sync.bridge.receiver import update
from fp8sync.bridge.sender.leader import offer
from fp8sync.transport import channel, nccl, shm, site
from fp8sync.transport.errors import TransportError
from tests.support import oracle
from tests.support.commands import read_checkpoint
from tests.support.rigs import Collector, on_ranks
from tests.support.serving import assert_serves, engine_here


@pytest.fixture
def engine(tmp_path):
    """Of eight ranks, which seem to be other processes of this machine."""
    here = site.here

    def elsewhere(device):
        return site.Site(here(device).host, str(threading.get_ident()))

    with mock.patch.object(site, "here", elsewhere), engine_here(tmp_path, ranks=8) as engine:
        engine.networked = False
        yield engine


def with_shared_memory_of(size):
    """A /dev/shm that reports plenty, yet gives only `size` bytes. Also returns the list of what it gave."""
    given, reserve = [], os.posix_fallocate

    def limited(descriptor, offset, length):
        if sum(given) + length > size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        given.append(length)
        reserve(descriptor, offset, length)

    return mock.patch("os.posix_fallocate", limited), given


def test_a_small_dev_shm_gets_smaller_slots(engine):
    patch, given = with_shared_memory_of(4 << 20)
    with patch, mock.patch.object(shm, "free_bytes", lambda: (4 << 20) - sum(given)):
        with Bridge(TensorSource(oracle.small_model(0)), [engine]) as bridge:
            assert bridge.sync().engines[0].links == ("shm",)
    assert len(given) == 8
    assert_serves(engine, 0)


@pytest.mark.parametrize("cause", ["full", "not visible"])
def test_shared_memory_that_cannot_be_had_gives_way_to_tcp_unless_it_was_forced(engine, cause):
    unseen = mock.patch.object(shm, "attach", side_effect=TransportError("cannot open the shared memory"))
    with with_shared_memory_of(1 << 20)[0] if cause == "full" else unseen:
        with pytest.raises(PeerError, match="shared memory"):
            Bridge(TensorSource(oracle.small_model(0)), [engine], link="shm").sync()
        assert "pause" not in engine.calls and status_of(engine).whole
        (report,) = Bridge(TensorSource(oracle.small_model(0)), [engine]).sync().engines
    assert report.links == ("tcp",) and "the shm link cannot work" in report.notes[0]
    assert engine.calls.count("pause") == 1 and not engine.paused
    assert_serves(engine, 0)


KILLED_SENDER = """
import os, signal
from fp8sync.transport import shm

name, memory = shm.create(1 << 20)
print(name, flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_killed_senders_shared_memory_goes_when_a_session_ends_and_a_live_ones_stays():
    live, _memory = shm.create(4096)
    try:
        with Collector() as collector, Bridge(TensorSource(oracle.small_model(0)), [collector.engine]):
            killed = subprocess.run([sys.executable, "-c", KILLED_SENDER], capture_output=True, text=True).stdout
        assert killed.startswith("fp8sync-") and not (shm.FOLDER / killed.strip()).exists()
        assert (shm.FOLDER / live).exists()
    finally:
        shm.discard(live)


@pytest.mark.parametrize(("engines_host", "link"), [("one", "shm"), ("another", "nccl")])
def test_nccl_is_passed_over_on_one_machine_if_only_one_side_has_switched_cumem_off(monkeypatch, engines_host, link):
    trainer = site.Site("one", "trainer", "gpu 0", ("gpu 0",), "2.28.9", None, nccl.may_use_cumem())
    monkeypatch.setenv("NCCL_CUMEM_ENABLE", "0")
    engine = site.Site(engines_host, "engine", "gpu 1", ("gpu 1",), "2.28.9", None, nccl.may_use_cumem())
    choice = links.choose(Pair(trainer, engine), None, {})
    assert choice.link.name == link
    assert any("only the engine has NCCL_CUMEM_ENABLE=0" in note for note in choice.notes) == (link != "nccl")


MANY_RANKS = """
import resource, sys
from fp8sync.adapters.tensors import TensorSource
from fp8sync.bridge import Bridge, InputError, Remote
from tests.support import oracle

resource.setrlimit(resource.RLIMIT_NOFILE, (128, int(sys.argv[1])))
engines = [Remote(*sys.argv[start : start + 8]) for start in range(2, len(sys.argv), 8)]
try:
    with Bridge(TensorSource({"norm.weight": oracle.small_model(0)["norm.weight"]}), engines) as bridge:
        print("connected", flush=True)
        print(bridge.sync().failed)
except InputError as error:
    print(error)
"""


def test_too_few_descriptors_are_raised_or_named_at_connect():
    collectors = [Collector() for _ in range(40)]

    def run(hard_limit):
        command = [sys.executable, "-c", MANY_RANKS, str(hard_limit), *(each.address for each in collectors)]
        return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True).stdout

    try:
        output = run(128)
        assert "ulimit -n" in output and "connected" not in output
        assert run(1024).split() == ["connected", "{}"]
    finally:
        for collector in collectors:
            collector.receiver.stop()
    for collector in collectors:
        assert oracle.same_bits(collector.versions[1]["norm.weight"], oracle.small_model(0)["norm.weight"])


def test_a_disk_that_hangs_ends_in_a_timeout(tmp_path):
    unstuck = threading.Event()
    with Receiver(CheckpointSink(tmp_path)) as receiver:
        with mock.patch("os.fsync", side_effect=lambda _: unstuck.wait(60)) as fsync, pytest.raises(SyncTimeout):
            try:
                Bridge(TensorSource(oracle.small_model(0)), [Remote(receiver.address)], timeout=1).sync()
            finally:
                unstuck.set()
        assert fsync.called
        Bridge(TensorSource(oracle.small_model(1)), [Remote(receiver.address)]).sync()
    oracle.assert_same(read_checkpoint(tmp_path / "current"), oracle.small_model(1))


@pytest.mark.parametrize(("module", "name"), [(offer, "build_catalog"), (update, "plan"), (routes, "Route")])
def test_planning_may_outlast_the_timeout(module, name):
    real = getattr(module, name)

    def laborious(*arguments, **keywords):
        deadline = time.monotonic() + 2
        while time.monotonic() < deadline:
            sum(range(1000))
        return real(*arguments, **keywords)

    def work(group):
        return Bridge(TensorSource(oracle.small_model(0), group=group), [collector.engine], timeout=0.8).sync().seconds

    with Collector() as collector, mock.patch.object(module, name, laborious):
        assert min(on_ranks(2, work)) > 2
    oracle.assert_same(collector.latest, oracle.small_model(0))


def test_a_large_file_may_outlast_the_timeout_and_travels_once(tmp_path):
    files, parts, send = {"tokenizer.json": os.urandom(8 << 20), "empty": b""}, [], channel.Listener.send

    def slowly(listener, peer, message):
        if getattr(message, "request", None) == "File":
            parts.append(message)
            time.sleep(0.05)
        send(listener, peer, message)

    source = TensorSource(oracle.small_model(0), files=files)
    with Receiver(CheckpointSink(tmp_path)) as receiver, mock.patch.object(channel.Listener, "send", slowly):
        with Bridge(source, [Remote(receiver.address)], timeout=1) as bridge:
            assert bridge.sync().seconds > 1
            parts.clear()
            del files["empty"]
            files["config.json"] = b"{}"
            bridge.sync()
    assert len(parts) == 1
    stored = [path for path in (tmp_path / "current").iterdir() if path.suffix != ".safetensors"]
    assert {path.name: path.read_bytes() for path in stored} == files


def test_options_may_come_from_yaml_or_numpy():
    options = {"staging_bytes": 256e6, "timeout": np.float32(30), "verify": 1, "delta": np.bool_(True)}
    options |= {"link": np.str_("tcp"), "regrid": None, "in_flight": None, "network": {"insecure": False}}
    with Collector() as collector, Bridge(TensorSource(oracle.small_model(0)), [collector.engine], **options) as bridge:
        assert bridge.sync(step=np.int64(7)).step == 7
    oracle.assert_same(collector.latest, oracle.small_model(0))
    assert Options(staging_bytes="256e6").staging_bytes == 256_000_000


@pytest.mark.parametrize(
    "options", [{"verify": "no"}, {"staging_bytes": "much"}, {"pause": "nobody"}, {"link": []}, {"timout": 5}], ids=str
)
def test_an_option_that_cannot_be_read_is_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Bridge(TensorSource(oracle.small_model(0)), [], **options)


def test_an_engines_unknown_link_is_named():
    with pytest.raises(InputError, match=r"link must be .* not 'rdma'"):
        Bridge(TensorSource(oracle.small_model(0)), [Remote("tcp://127.0.0.1:1", link="rdma")])
