"""Ctrl-C, signal handlers, the end of the process, and forks."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch

from fp8sync.adapters.checkpoint import CheckpointSink
from fp8sync.adapters.tensors import TensorSource
from fp8sync.bridge import Bridge, InputError, status_of
from fp8sync.transport import channel
from tests.support import oracle
from tests.support.rigs import Collector, become
from tests.support.serving import assert_serves, engine_here

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@contextlib.contextmanager
def interrupted_at_line(number, fired):
    """Raises KeyboardInterrupt at the `number`th line of fp8sync's that this thread runs."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_globals["__name__"].startswith("fp8sync"):
            return None
        if event == "line" and next(lines) == number:
            fired.append(number)
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield
    finally:
        sys.settrace(None)


@pytest.mark.parametrize("method", ["connect", "sync", "start_sync"])
def test_a_retry_works_after_ctrl_c_at_any_line_of_the_calling_thread(tmp_path, method):
    tensors, versions = oracle.small_model(0), [oracle.small_model(seed) for seed in range(3)]
    with engine_here(tmp_path) as engine, Bridge(TensorSource(tensors), [engine]) as bridge:
        for line in itertools.count():
            fired = []
            with interrupted_at_line(line, fired):
                getattr(bridge, method)()
            assert torch.is_grad_enabled()
            for name, tensor in versions[line % 3].items():
                tensors[name].copy_(tensor)
            bridge.sync()
            oracle.assert_same(engine.memories[0], versions[line % 3])
            assert not engine.paused and not engine.was_written_while_running
            if not fired:
                break
    assert line > 40


@pytest.mark.parametrize("again", [False, True])
def test_a_retry_works_after_ctrl_c_at_any_message(tmp_path, again):
    """With `again`, a second one comes while the first is cleaned up after."""
    tensors, send = oracle.small_model(0), channel.Dialer.send
    with engine_here(tmp_path, ranks=2) as engine:
        for due in itertools.count():
            count, fired = itertools.count(), []

            def sending(dialer, message, payload=None, due=due, count=count, fired=fired):
                if next(count) == due or (again and len(fired) == 1 and type(message).__name__ == "Goodbye"):
                    fired.append(message)
                    os.kill(os.getpid(), signal.SIGINT)
                    time.sleep(0.02)
                send(dialer, message, payload)

            with contextlib.closing(Bridge(TensorSource(tensors), [engine], link="tcp")) as bridge:
                with mock.patch.object(channel.Dialer, "send", sending), contextlib.suppress(KeyboardInterrupt):
                    bridge.sync()
                become(tensors, due % 2)
                bridge.sync()
            assert_serves(engine, due % 2)
            assert not engine.paused
            if not fired:
                break
    assert due > 15


def test_a_signal_handler_may_close_the_bridge_during_a_sync(tmp_path):
    with engine_here(tmp_path) as engine:
        bridge, pause = Bridge(TensorSource(oracle.small_model(0)), [engine]), engine.pause
        engine.pause = lambda *arguments: os.kill(os.getpid(), signal.SIGUSR1) or pause(*arguments)
        before = signal.signal(signal.SIGUSR1, lambda *_: bridge.close())
        try:
            assert bridge.sync().version == 1
        finally:
            signal.signal(signal.SIGUSR1, before)
        with pytest.raises(InputError, match="closed"):
            bridge.sync()
        assert_serves(engine, 0)
        assert not engine.paused


LEAVES_AT_ONCE = """
import pathlib, sys, time
from fp8sync.adapters.tensors import TensorSource
from fp8sync.bridge import Bridge
from tests.support import oracle, serving

engine = serving.Served(pathlib.Path(sys.argv[1]), sys.argv[2:])
pause = engine.pause
engine.pause = lambda *arguments: time.sleep(1) or pause(*arguments)
assert not Bridge(TensorSource(oracle.small_model(0)), [engine]).start_sync().done()
"""


def test_a_process_that_ends_after_start_sync_finishes_it_first(tmp_path):
    with engine_here(tmp_path) as engine:
        command = [sys.executable, "-c", LEAVES_AT_ONCE, tmp_path, *engine.addresses]
        subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=120)
        assert status_of(engine).whole and not engine.paused
        assert_serves(engine, 0)


def test_a_forked_child_cannot_use_the_bridge_nor_harm_it():
    with Collector() as collector, Bridge(TensorSource(oracle.small_model(0)), [collector.engine]) as bridge:
        if not (child := os.fork()):
            try:
                bridge.sync()
            except InputError as error:
                bridge.close()
                os._exit(0 if "forked child" in str(error) else 1)
            os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        bridge.sync()
    oracle.assert_same(collector.latest, oracle.small_model(0))


def test_a_forked_child_that_outlives_a_receiver_does_not_keep_its_folder_locked(tmp_path):
    sink, (started, has_started) = CheckpointSink(tmp_path), os.pipe()
    if not (child := os.fork()):
        os.write(has_started, b"!")
        time.sleep(30)
        os._exit(0)
    try:
        os.read(started, 1)
        with pytest.raises(InputError, match="another receiver"):
            CheckpointSink(tmp_path)
        sink.close()
        CheckpointSink(tmp_path).close()
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
