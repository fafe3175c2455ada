"""A seeded fault campaign with real processes: python -m tests.campaign --faults 500 --workers 3

Each trial has two trainer ranks and an engine of two ranks, or a standalone receiver. One of them is killed, stopped
or made to fail as it sends one message of the protocol, or that message is corrupted, dropped or repeated.
"""

import argparse
import contextlib
import json
import logging
import multiprocessing
import os
import random
import signal
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from fp8sync.adapters.checkpoint import CheckpointSink
from fp8sync.adapters.tensors import TensorSource, shards_of
from fp8sync.bridge import Bridge, Options, Receiver, Remote, SyncError, status_of
from fp8sync.transport import channel
from tests import oracle
from tests.commands import read_checkpoint
from tests.rigs import IdleSink

TIMEOUT = 2.0
HANG = 5 * TIMEOUT
ACTIONS = ("kill", "stop", "fail", "corrupt", "drop", "repeat")
STEPS = {
    "trainer 0": (
        "Hello",
        "Offer",
        "Join",
        "Begin",
        "Open",
        "OpenIdle",
        "Frame",
        "Seal",
        "Finish",
        "Commit",
        "_Verdict",
    ),
    "trainer 1": ("Join", "Frame", "Seal", "_Vote"),
    "receiver": ("Welcome", "Planned", "Wanted", "Ready", "Open", "Opened", "Frame", "Seal", "Finished", "Commit"),
}
_context = multiprocessing.get_context("forkserver")


class Fault(NamedTuple):
    victim: str
    step: str
    action: str
    skip: int  # how many such messages pass first
    link: str
    staged: bool
    standalone: bool
    idle: bool  # the engine is written with no pause


def faults(seed):
    """Every step with every action, in a shuffled order, over and over."""
    chance = random.Random(seed)
    kinds = [(victim, step, action) for victim, steps in STEPS.items() for step in steps for action in ACTIONS]
    while True:
        for victim, step, action in chance.sample(kinds, len(kinds)):
            skip = chance.randrange({"_Vote": 4, "_Verdict": 4, "Frame": 2}.get(step, 1))
            idle = step in ("OpenIdle", "Opened") or (step != "Open" and chance.random() < 0.3)
            staged, standalone = (chance.random() < 0.4 and not idle for _ in range(2))
            yield Fault(victim, step, action, skip, chance.choice(["tcp", "shm"]), staged, standalone, idle)


def inject(fault, fired):
    seen, frames_of = Counter(), channel._frames

    def corrupt(message, payload):
        frames = frames_of(message, payload)
        damaged = bytearray(frames[-1])
        damaged[0 if payload is not None else len(damaged) // 2] ^= 0x10
        return [*frames[:-1], damaged]

    def wrap(send, position):
        def faulty(*arguments):
            name = getattr(arguments[position], "request", type(arguments[position]).__name__)
            seen[name] += 1
            if (name, seen[name]) != (fault.step, fault.skip + 1):
                return send(*arguments)
            fired.touch()
            if fault.action in ("kill", "stop"):
                os.kill(os.getpid(), signal.SIGKILL if fault.action == "kill" else signal.SIGSTOP)
            if fault.action == "fail":
                raise OSError("injected")
            channel._frames = corrupt if fault.action == "corrupt" else frames_of
            for _ in range({"drop": 0, "repeat": 2}.get(fault.action, 1)):
                send(*arguments)
            channel._frames = frames_of

        return faulty

    channel.Dialer.send, channel.Listener.send = wrap(channel.Dialer.send, 1), wrap(channel.Listener.send, 2)


def model(version):
    table = torch.randn(768, 512, generator=torch.Generator().manual_seed(version))
    return oracle.small_model(version) | {"table.0": table, "table.1": -table}


def half(tensors, rank):
    return {name: t for name, t in tensors.items() if (name.startswith("a.") or name == "table.0") == (rank == 0)}


def _receive(pipe, folder, memory, fault):
    logging.disable()
    torch.set_num_threads(1)
    sink = CheckpointSink(folder / "out") if memory is None else IdleSink(shards_of(memory))
    with Receiver(sink) as receiver:
        pipe.send(receiver.address)
        pipe.recv()
        if fault:
            inject(fault, folder / "fired")
        pipe.send(None)
        time.sleep(120)


def _train(pipe, folder, rank, addresses, fault):
    logging.disable()
    torch.set_num_threads(1)
    group = dist.ProcessGroupGloo(dist.FileStore(str(folder / "store"), 2), rank, 2, timedelta(seconds=60))
    tensors, options = model(2), {"link": fault.link, "staged": fault.staged, "staging_bytes": 1 << 20}
    engine = Remote(*addresses)
    engine.skips_idle_pause = fault.idle
    bridge = Bridge(TensorSource(tensors, group=group), [engine], timeout=TIMEOUT, **options)
    if fault.victim == f"trainer {rank}":
        inject(fault, folder / "fired")
    pipe.send(None)
    while True:
        tensors.update(model(pipe.recv()))
        try:
            pipe.send(bridge.sync().version)
        except SyncError as error:
            pipe.send(f"{type(error).__name__}: {error}")


class Child:
    def __init__(self, stack, function, *arguments):
        self._pipe, theirs = _context.Pipe()
        self.process = _context.Process(target=function, args=(theirs, *arguments), daemon=True)
        self.process.start()
        theirs.close()
        self.tell = self._pipe.send
        stack.callback(self.process.kill)

    def hear(self, seconds=60):
        assert self._pipe.poll(seconds), "a hang"
        return self._pipe.recv()


def _start_engine(stack, folder, fault, armed):
    memory = None if fault.standalone else {name: tensor.share_memory_() for name, tensor in model(0).items()}
    parts = [None] if memory is None else [half(memory, rank) for rank in range(2)]
    ranks = [Child(stack, _receive, folder, part, fault if armed and part is parts[-1] else None) for part in parts]
    return ranks, Remote(*(rank.hear() for rank in ranks)), memory


def _sync_alone(engine, version):
    with Bridge(TensorSource(model(version)), [engine], timeout=30) as bridge:
        bridge.sync()


def _served(folder, memory):
    """The version whose every bit would be served. Fails on a mixture."""
    tensors = read_checkpoint(folder / "out/current") if memory is None else memory
    for version in (1, 2, 3):
        with contextlib.suppress(AssertionError):
            oracle.assert_same(tensors, model(version))
            return version
    raise AssertionError("a mixed version")


def trial(fault):
    """Returns what became of the faulty sync."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        folder, gone = Path(scratch), fault.action in ("kill", "stop")
        receivers, engine, memory = _start_engine(stack, folder, fault, armed=fault.victim == "receiver")
        _sync_alone(engine, 1)
        for receiver in receivers:
            receiver.tell("arm"), receiver.hear()
        trainers = [Child(stack, _train, folder, rank, engine.addresses, fault) for rank in range(2)]
        for trainer in trainers:
            trainer.hear()
        for trainer in trainers:
            trainer.tell(2)
        victim = {"trainer 0": trainers[0], "trainer 1": trainers[1], "receiver": receivers[-1]}[fault.victim]
        outcomes = [trainer.hear(HANG) for trainer in trainers if not (gone and trainer is victim)]
        assert (folder / "fired").exists(), f"the fault never came: {outcomes}"

        engine_gone = gone and fault.victim == "receiver"
        if fault.action == "stop" and engine_gone:
            os.kill(victim.process.pid, signal.SIGCONT)
            time.sleep(0.3)  # it acts on what was queued
        if engine_gone and fault.action == "kill":
            assert memory is not None or _served(folder, None) in (1, 2)
            receivers, engine, memory = _start_engine(stack, folder, fault, armed=False)
            state = "restarted"
        else:
            ranks = [status_of(Remote(address), Options(timeout=30)) for address in engine.addresses]
            served = {
                _served(folder, memory)
                for rank in ranks
                if rank.whole and all(r.whole or r.version < rank.version for r in ranks)
            }
            assert served <= {rank.version for rank in ranks}
            state = f"serves {min(served)}" if served and all(rank.whole for rank in ranks) else "serves nothing"
            assert state == "serves 2" or all(isinstance(outcome, str) for outcome in outcomes)

        if gone and not (engine_gone and fault.action == "stop"):
            _sync_alone(engine, 3)
            if fault.action == "stop":  # its late messages must change nothing, and it must not hang either
                os.kill(victim.process.pid, signal.SIGCONT)
                victim.hear(HANG)
                if not status_of(engine, Options(timeout=30)).whole or _served(folder, memory) != 3:
                    raise AssertionError("a stale sender changed the engine")
        else:
            for trainer in trainers:
                trainer.tell(3)
            again = [trainer.hear(HANG) for trainer in trainers]
            assert all(isinstance(version, int) for version in again), again
        assert status_of(engine, Options(timeout=30)).whole and _served(folder, memory) == 3
        return state


def run(count, seed, workers):
    """Counts of the outcomes, and the faults after which something was wrong."""
    _context.set_forkserver_preload(["fp8sync.adapters.checkpoint", "tests.commands"])

    def attempt(fault):
        try:
            return trial(fault)
        except Exception as error:
            print(fault, repr(error), flush=True)
            return f"WRONG {fault}: {error!r}"

    with ThreadPoolExecutor(workers) as pool:
        return Counter(pool.map(attempt, [fault for fault, _ in zip(faults(seed), range(count), strict=False)]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option, default in (("--faults", 500), ("--seed", 0), ("--workers", 3)):
        parser.add_argument(option, type=int, default=default)
    chosen = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    print(json.dumps(vars(chosen) | {"outcomes": run(chosen.faults, chosen.seed, chosen.workers)}, indent=2))
