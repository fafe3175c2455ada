"""An engine that really pauses, resumes and lends its threads, with its ranks in this process or in others."""

import contextlib
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Client, Listener

import torch

from fp8sync.adapters.tensors import ShardSink, shards_of
from fp8sync.bridge import Receiver, Remote
from tests.support import oracle

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(
    ["fp8sync.adapters.checkpoint", "fp8sync.adapters.store", "tests.support.commands", "tests.support.serving"]
)


class ServingSink(ShardSink):
    """Leaves a file behind if it is written while its engine serves, and one for as long as it is not whole."""

    def __init__(self, memory, folder, index, idle):
        super().__init__(shards_of(memory))
        self._folder, self._idle, self._mark = folder, idle, folder / f"not whole {index}"
        self._mark.unlink(missing_ok=True)

    def is_idle(self):
        return self._idle

    def begin(self, files, pulse):
        self._mark.touch()
        if not (self._folder / "resumed by itself").exists():  # then another rank has left, and no byte will follow
            self._require_paused()

    def finish(self, pulse):
        self._require_paused()

    def commit(self, version):
        super().commit(version)
        self._mark.unlink()

    def resume(self):
        if any(self._folder.glob("not whole *")) or not (self._folder / "paused").exists():
            return False
        (self._folder / "resumed by itself").touch()
        (self._folder / "paused").unlink(missing_ok=True)
        return True

    def _require_paused(self):
        if not (self._idle or (self._folder / "paused").exists()):
            (self._folder / "written while running").touch()


def start_rank(memory, folder, index, idle=False):
    """A receiver, and the engine's thread, which takes one loan at a time."""
    receiver = Receiver(ServingSink(memory, folder, index, idle), borrows=True).start()
    (folder / f"thread-{index}").unlink(missing_ok=True)
    calls = Listener(str(folder / f"thread-{index}"), "AF_UNIX", backlog=16)

    engine_thread = threading.Lock()

    def serve(call):
        # As in a real server, a caller that stalls before its request is complete holds up nobody.
        with contextlib.suppress(OSError, EOFError), call:
            loan = call.recv()
            with engine_thread:
                receiver.lend(loan)
            call.send(None)

    def take_calls():
        while True:
            threading.Thread(target=serve, args=(calls.accept(),), daemon=True).start()

    threading.Thread(target=take_calls, daemon=True).start()
    return receiver


class Served(Remote):
    """The handle. The engine is paused while its folder has a file of that name, which an operator can also make."""

    def __init__(self, folder, addresses, idle=False):
        super().__init__(*addresses)
        self.folder, self.skips_idle_pause, self.calls = folder, idle, []

    @property
    def paused(self):
        return (self.folder / "paused").exists()

    @paused.setter
    def paused(self, paused):
        (self.folder / "paused").touch() if paused else (self.folder / "paused").unlink(missing_ok=True)

    @property
    def was_written_while_running(self):
        return (self.folder / "written while running").exists()

    def is_running(self, timeout):
        self.calls.append("is_running")
        return not self.paused

    def pause(self, running, in_flight, timeout):
        self.calls.append("pause")
        if running:
            (self.folder / "resumed by itself").unlink(missing_ok=True)
            self.paused = True

    def clear_caches(self, timeout):
        self.calls.append("clear_caches")

    def lend(self, loan):
        def lend_one(index):
            with Client(str(self.folder / f"thread-{index}"), "AF_UNIX") as call:
                call.send(loan)
                call.recv()

        self.calls.append("lend")
        if len(self.addresses) == 1:
            return lend_one(0)
        with ThreadPoolExecutor(len(self.addresses)) as pool:
            list(pool.map(lend_one, range(len(self.addresses))))

    def resume(self, timeout):
        self.calls.append("resume")
        self.paused = False


@contextlib.contextmanager
def engine_here(folder, ranks=1):
    """The handle on an engine in this process. Each rank holds all of `oracle.small_model`."""
    folder.mkdir(exist_ok=True)
    memories = [oracle.small_model(99) for _ in range(ranks)]
    receivers = [start_rank(memory, folder, index) for index, memory in enumerate(memories)]
    engine = Served(folder, [receiver.address for receiver in receivers])
    engine.memories, engine.receivers = memories, receivers
    try:
        yield engine
    finally:
        for receiver in receivers:
            receiver.close()


def _run_rank(pipe, memory, folder):
    torch.set_num_threads(1)
    pipe.send(start_rank(memory, folder, 0).address)
    time.sleep(600)


@contextlib.contextmanager
def engine_apart(folder):
    """The same with one rank in a process of its own, which `freeze` stops and `thaw` lets go on."""
    folder.mkdir(exist_ok=True)
    memory = {name: tensor.share_memory_() for name, tensor in oracle.small_model(99).items()}
    ours, theirs = context.Pipe()
    process = context.Process(target=_run_rank, args=(theirs, memory, folder), daemon=True)
    process.start()
    try:
        assert ours.poll(120)
        engine = Served(folder, [ours.recv()])
        engine.memories = [memory]
        engine.freeze = lambda: os.kill(process.pid, signal.SIGSTOP)
        engine.thaw = lambda: os.kill(process.pid, signal.SIGCONT)
        yield engine
    finally:
        process.kill()


def assert_serves(engine, seed):
    for memory in engine.memories:
        oracle.assert_same(memory, oracle.small_model(seed))
    assert not engine.was_written_while_running
