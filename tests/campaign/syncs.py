"""Faults in a sync.

Each trial has two trainer ranks, and an engine of two ranks or a standalone receiver; often also a second engine.
At one message of the protocol, or one call on the source or on the engine's handle, a process is killed, stopped,
interrupted or made to fail, the call is late, or the message is corrupted, dropped or repeated. `Trial.run` lists what
must hold after that.
"""

import contextlib
import functools
import logging
import os
import random
import signal
import threading
import time
from collections import Counter
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from fp8sync.adapters.checkpoint import CheckpointSink
from fp8sync.adapters.tensors import TensorSource
from fp8sync.bridge import Bridge, Options, Receiver, Remote, SyncError, status_of
from fp8sync.bridge.layout import Layout
from fp8sync.transport import channel
from tests.support import oracle
from tests.support.commands import read_checkpoint
from tests.support.rigs import comes_true
from tests.support.serving import Served, context, start_rank

TIMEOUT = 2.0
LATE = 2.5 * TIMEOUT
HANG = 8 * TIMEOUT
ON_MESSAGES = ["kill", "stop", "fail", "corrupt", "drop", "repeat"]
CONNECTING = ["Hello", "Welcome", "Offer", "Planned", "Join", "Wanted", "Attach"]
DATA = ["Bucket", "Patch", "Seal"]
HANDLE = ["is_running", "pause", "lend", "resume"]
SOURCE = {"layout": TensorSource, "locate": Layout}
STEPS = {
    "trainer 0": [
        "Hello", "Offer", "Join", "Attach", "Begin", "Pausing", "Open", "Basis", *DATA, "Finish", "Commit",
        "Verdict", *HANDLE, *SOURCE,
    ],
    "trainer 1": ["Join", "Attach", "Basis", *DATA, "Vote", *SOURCE],
    "receiver": [
        "Welcome", "Planned", "Wanted", "Attach", "Ready", "Pausing", "Opened", "Matches", *DATA, "Finished",
        "Commit",
    ],
}  # fmt: skip
SKIPS = {"Vote": 3, "Verdict": 3, "Bucket": 2, "Pausing": 2}  # how many such messages a sync has, at the least
# The versions: what the engines start with, a sync before the fault, the faulty sync, and the one that heals.
FIRST, WARM, FAULTY, HEALED = 1, 2, 3, 4


class Fault(NamedTuple):
    victim: str
    step: str
    action: str
    skip: int  # how many such messages pass first
    delay: float  # before an interrupt
    link: str
    staged: bool
    delta: bool
    warm: bool  # the bridge has synced once already
    standalone: bool
    idle: bool  # the engine is written with no pause
    second_engine: bool
    operator: str | None  # pauses the engine "before" or "after" the faulty sync


def faults(seed):
    """Every step with every action, in a shuffled order, over and over."""
    chance = random.Random(seed)
    kinds = []
    for victim, steps in STEPS.items():
        for step in steps:
            actions = ["kill", "stop", "fail"] if step in (*HANDLE, *SOURCE) else ON_MESSAGES
            if step in ("pause", "layout"):
                actions = [*actions, "late", "late"]  # in more settings than the others
            kinds += [(victim, step, action) for action in actions]
            if victim != "receiver":
                kinds.append((victim, step, "interrupt"))
    while True:
        for kind in chance.sample(kinds, len(kinds)):
            yield _in_some_setting(chance, *kind)


def _in_some_setting(chance, victim, step, action):
    """A random set-up in which `step` comes."""
    needs_pause = step in ("Pausing", "is_running", "pause", "resume")
    idle = not needs_pause and chance.random() < (0.5 if step in ("Open", "Opened") else 0.25)
    delta = step in ("Basis", "Matches", "Patch") or (step not in ("Bucket", *CONNECTING) and chance.random() < 0.3)
    delta &= (victim, step) != ("receiver", "Seal")  # a seal's answer is a `Matches`, as a basis's is
    standalone = not (idle or needs_pause or step == "lend") and chance.random() < 0.25
    operator = chance.choice([None, "after"] if step in ("Pausing", "resume") else [None, "before", "after"])
    # A trainer that vanishes between a pause or resume and its record leaves no way to tell whose a later pause is.
    if standalone or (operator == "after" and victim == "trainer 0" and action in ("kill", "stop")):
        operator = None
    return Fault(
        victim, step, action,
        skip=chance.randrange(SKIPS.get(step, 1)),
        delay=round(chance.random() * 0.01, 4),
        link="shm" if step == "Attach" else chance.choice(["tcp", "shm"]),
        staged=not idle and chance.random() < 0.4,
        delta=delta,
        warm=delta or (step not in CONNECTING and chance.random() < 0.5),
        standalone=standalone,
        idle=idle,
        second_engine=chance.random() < 0.4,
        operator=operator,
    )  # fmt: skip


def inject(fault, fired):
    """Arms this process. Returns the timers that will interrupt it."""
    seen, frames_of, timers = Counter(), channel._frames, []

    # Two engines that want all the bytes form a chain, and data that a relay brings is answered with a `Matches`.
    may_be_relayed = fault.step in DATA and fault.standalone and fault.second_engine and fault.link == "tcp"

    def is_due(name):
        seen[name] += 1
        if (name, seen[name]) != (fault.step, fault.skip + 1):
            return False
        fired.touch()
        if fault.action in ("kill", "stop"):
            os.kill(os.getpid(), signal.SIGKILL if fault.action == "kill" else signal.SIGSTOP)
        if fault.action == "interrupt":
            timers.append(threading.Timer(fault.delay, os.kill, (os.getpid(), signal.SIGINT)))
            timers[0].start()
        if fault.action == "fail":
            raise OSError("injected")
        if fault.action == "late":
            time.sleep(LATE)
        return True

    def corrupt(message, payload):
        frames = frames_of(message, payload)
        damaged = bytearray(frames[-1])
        damaged[0 if payload is not None else len(damaged) // 2] ^= 0x10
        return [*frames[:-1], damaged]

    def on_message(send, position):
        def faulty(*arguments):
            name = getattr(arguments[position], "request", type(arguments[position]).__name__)
            if name == "Matches" and fault.victim == "receiver" and (fault.step == "Seal" or may_be_relayed):
                name = fault.step
            if not is_due(name):
                return send(*arguments)
            channel._frames = corrupt if fault.action == "corrupt" else frames_of
            for _ in range({"drop": 0, "repeat": 2}.get(fault.action, 1)):
                send(*arguments)
            channel._frames = frames_of

        return faulty

    def on_call(name, method):
        def faulty(*arguments):
            is_the_one = is_due(name)
            result = method(*arguments)
            if is_the_one:
                fired.with_name("returned").touch()
            return result

        return faulty

    channel.Dialer.send = on_message(channel.Dialer.send, 1)
    channel.Listener.send = on_message(channel.Listener.send, 2)
    for name in HANDLE:
        setattr(Served, name, on_call(name, getattr(Served, name)))
    for name, owner in SOURCE.items():
        setattr(owner, name, on_call(name, getattr(owner, name)))
    return timers


@functools.cache
def _base():
    table = torch.randn(384, 512, generator=torch.Generator().manual_seed(0))
    return oracle.small_model(0) | {"table.0": table, "table.1": -table}


def model(version):
    """Versions differ in a few signs all over, so that they can go as deltas."""
    tensors = {name: tensor.clone() for name, tensor in _base().items()}
    for name, tensor in tensors.items():
        if tensor.dim() == 2 and not name.endswith("_scale_inv"):
            tensor.view(torch.uint8).view(tensor.numel(), -1)[version::97, -1] ^= 0x80
    tensors["steps"].fill_(version)
    return tensors


def half(tensors, rank):
    return {name: t for name, t in tensors.items() if (name.startswith("a.") or name == "table.0") == (rank == 0)}


def _receive(pipe, folder, index, memory, fault):
    logging.disable()
    torch.set_num_threads(1)
    if memory is None:
        receiver = Receiver(CheckpointSink(folder / "out")).start()
    else:
        receiver = start_rank(memory, folder, index, fault.idle)
    pipe.send(receiver.address)
    pipe.recv()
    inject(fault, folder.parent / "fired")
    pipe.send(None)
    time.sleep(300)


def train(pipe, folder, rank, engines, fault):
    logging.disable()
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    group = dist.ProcessGroupGloo(dist.FileStore(str(folder / "store"), 2), rank, 2, timedelta(seconds=60))
    tensors, timers = model(FIRST), []
    options = {"link": fault.link, "staged": fault.staged, "delta": fault.delta, "staging_bytes": 1 << 20}
    group.barrier().wait()
    bridge = Bridge(TensorSource(tensors, group=group), engines, timeout=TIMEOUT, **options)
    pipe.send(None)
    while True:
        version = pipe.recv()
        if version == FAULTY and fault.victim == f"trainer {rank}":
            timers = inject(fault, folder / "fired")
        tensors.update(model(version))
        outcome = "interrupted"
        with contextlib.suppress(KeyboardInterrupt):
            try:
                outcome = bridge.sync(step=version)
            except SyncError as error:
                outcome = f"{type(error).__name__}: {error}"
            if timers:  # the interrupt has yet to come
                time.sleep(HANG)
        timers.clear()
        pipe.send(outcome)


class Child:
    def __init__(self, stack, function, *arguments):
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=function, args=(theirs, *arguments), daemon=True)
        self.process.start()
        theirs.close()
        self.tell = self._pipe.send
        stack.callback(lambda: self.process.kill())  # it also keeps the pipe open until then

    def hear(self, seconds=60):
        assert self._pipe.poll(seconds), "a hang"
        return self._pipe.recv()


class Rollout:
    """The processes of one engine, its memory, and a handle on it."""

    def __init__(self, stack, folder, fault, ranks):
        folder.mkdir(exist_ok=True)
        self.folder, self.operator_paused = folder, False
        self.memory = {name: tensor.share_memory_() for name, tensor in model(0).items()} if ranks else None
        parts = {0: [None], 1: [self.memory], 2: [half(self.memory or {}, rank) for rank in range(2)]}[ranks]
        self.ranks = [Child(stack, _receive, folder, index, part, fault) for index, part in enumerate(parts)]
        addresses = [rank.hear() for rank in self.ranks]
        self.handle = Served(folder, addresses, fault.idle) if ranks else Remote(*addresses)
        self.handle.calls_may_overlap = fault.link == "tcp"  # either kind of handle, half the time
        (folder / "paused").unlink(missing_ok=True)

    @property
    def paused(self):
        return (self.folder / "paused").exists()

    def pause_as_operator(self):
        if not self.paused:
            (self.folder / "paused").touch()
            self.operator_paused = True

    def is_as_it_should_be(self):
        """A whole engine serves, with no help from anyone, unless an operator has paused it."""
        return self.operator_paused or not self.paused or self.serves() is None

    def holds(self):
        """The version whose every bit it holds. Fails on a mixture."""
        tensors = self.memory or read_checkpoint(self.folder / "out/current")
        version = int(tensors["steps"])
        oracle.assert_same(tensors, model(version))
        return version

    def serves(self):
        """That version, if all its ranks call themselves whole; they must then be."""
        status = status_of(self.handle, Options(timeout=30))
        assert not (self.folder / "written while running").exists(), "it was written while it served"
        assert not status.whole or status.step == self.holds()
        return status.step if status.whole else None


class Trial:
    def __init__(self, stack, folder, fault):
        self._stack, self._folder, self._fault = stack, folder, fault
        self.rollouts = [self._start_first_engine()]
        if fault.second_engine:
            self.rollouts.append(Rollout(stack, folder / "second", fault, ranks=1))
        self._sync_alone(FIRST)
        handles = [rollout.handle for rollout in self.rollouts]
        self.trainers = [Child(stack, train, folder, rank, handles, fault) for rank in range(2)]
        for trainer in self.trainers:
            trainer.hear()

    def _start_first_engine(self):
        return Rollout(self._stack, self._folder / "first", self._fault, ranks=0 if self._fault.standalone else 2)

    def _sync_alone(self, version):
        handles = [rollout.handle for rollout in self.rollouts]
        with Bridge(TensorSource(model(version)), handles, timeout=30, require_all=True) as bridge:
            bridge.sync(step=version)

    def _sync(self, version, but=None):
        for trainer in self.trainers:
            trainer.tell(version)
        return [trainer.hear(HANG) for trainer in self.trainers if trainer is not but]

    def run(self):
        """Returns what became of the first engine in the faulty sync."""
        fault, first = self._fault, self.rollouts[0]
        victim = {"trainer 0": self.trainers[0], "trainer 1": self.trainers[1], "receiver": first.ranks[-1]}[
            fault.victim
        ]
        is_gone = fault.action in ("kill", "stop")
        if fault.warm:
            assert all(succeeded(outcome) for outcome in self._sync(WARM))
        if fault.victim == "receiver":
            victim.tell("arm"), victim.hear()
        if fault.operator == "before":
            first.pause_as_operator()

        outcomes = self._sync(FAULTY, but=victim if is_gone else None)
        assert (self._folder / "fired").exists(), f"the fault never came: {outcomes}"
        if fault.action == "late":
            assert comes_true((self._folder / "returned").exists, HANG)
            assert fault.step != "layout" or all(map(succeeded, outcomes)), f"a slow rank ended it: {outcomes}"
        if fault.victim == "receiver" and fault.second_engine:  # one engine's trouble costs the other nothing
            assert self.rollouts[1].serves() == FAULTY and not self.rollouts[1].paused, outcomes
        if fault.victim == "receiver" and fault.action == "stop":
            os.kill(victim.process.pid, signal.SIGCONT)
            time.sleep(0.3)  # it acts on what was queued
        if fault.victim == "receiver" and fault.action == "kill":
            assert first.memory or first.holds()
            self.rollouts[0] = self._start_first_engine()
            state = "restarted"
        else:
            state = self._check_after_fault(outcomes)
        if fault.operator == "after":
            self.rollouts[0].pause_as_operator()

        if is_gone and not (fault.victim == "receiver" and fault.action == "stop"):
            self._sync_alone(HEALED)
            if fault.action == "stop":  # its late messages must change nothing, and it must not hang either
                os.kill(victim.process.pid, signal.SIGCONT)
                victim.hear(HANG)
        else:
            self._heal()
        for rollout in self.rollouts:
            assert rollout.serves() == HEALED
            assert rollout.paused == rollout.operator_paused, "the pause is not as it was found"
        return state

    def _check_after_fault(self, outcomes):
        """A sync that reports an engine as updated has left it whole on the trainer's bytes, and paused as before."""
        reports = [outcome for outcome in outcomes if not isinstance(outcome, str)]
        for report in reports:
            for rollout, engine in zip(self.rollouts, report.engines, strict=True):
                if engine.error is None:
                    assert rollout.serves() == FAULTY
                    assert engine.still_paused or rollout.paused == rollout.operator_paused
        served = [rollout.serves() for rollout in self.rollouts]
        for rollout in self.rollouts:
            assert comes_true(rollout.is_as_it_should_be, HANG), "a whole engine stays paused"
            assert rollout.paused or not rollout.operator_paused, "the operator's pause was lifted"
        return {None: "serves nothing", FAULTY: "serves the new version"}.get(served[0], "serves the old version")

    def _heal(self):
        """The next sync succeeds. Beside a healthy engine, a silent one has only a moment, so it gets three tries."""
        for _ in range(3 if self._fault.second_engine else 1):
            outcomes = self._sync(HEALED)
            assert not any(isinstance(outcome, str) for outcome in outcomes), outcomes
            if all(map(succeeded, outcomes)):
                return
        raise AssertionError(outcomes)


def succeeded(outcome):
    return not isinstance(outcome, str) and not outcome.failed
