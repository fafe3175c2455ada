"""Faults in a store that two trainer ranks publish to. A follower gets a sound version or a clear error."""

import errno
import itertools
import logging
import os
import random
import signal
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from fp8sync.adapters.store import Store, parts
from fp8sync.adapters.store.records import DamagedError
from fp8sync.adapters.store.storage import Folder
from fp8sync.adapters.store.versions import Versions
from fp8sync.adapters.tensors import TensorSource
from fp8sync.bridge import Bridge, SyncError
from tests.campaign.syncs import HANG, TIMEOUT, Child, half, model
from tests.support import oracle
from tests.support.stores import fetch

ACTIONS = ["kill", "kill", "kill", "kill", "full", "full", "flip", "delete", "restart", "rival"]
KEEP = 2


class Fault(NamedTuple):
    action: str
    rank: int
    sound_steps: int  # before the fault, which then comes in a whole version or a delta, with or without a drop
    skip: int  # calls on the storage that pass first; or which object is harmed


def faults(seed):
    chance = random.Random(seed)
    while True:
        for action in chance.sample(ACTIONS, len(ACTIONS)):
            rank = chance.randrange(2)
            skip = chance.randrange(1000 if action in ("flip", "delete") else 8 if rank else 30)
            yield Fault(action, rank, chance.randint(1, 4), skip)


def _inject(fault, fired):
    """From some call on, the process is dead or its writes fail. Returns what ends the latter."""
    calls, stock = itertools.count(), {name: getattr(Folder, name) for name in ("put", "get", "list", "delete")}

    def faulty(name):
        def call(*arguments, **keywords):
            if next(calls) >= fault.skip and (fault.action == "kill" or name == "put"):
                fired.touch()
                if fault.action == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return stock[name](*arguments, **keywords)

        return call

    for name in stock:
        setattr(Folder, name, faulty(name))
    return lambda: [setattr(Folder, name, method) for name, method in stock.items()]


def _publish(pipe, folder, run, rank):
    logging.disable()
    torch.set_num_threads(1)
    parts.CHUNK_BYTES = 1 << 18
    group = dist.ProcessGroupGloo(dist.FileStore(str(folder / run), 2), rank, 2, timedelta(seconds=60))
    tensors = half(model(0), rank)
    group.barrier().wait()
    store = Store(folder / "store", keep=KEEP, whole_every=2)
    bridge = Bridge(TensorSource(tensors, group=group), [store], timeout=2 * TIMEOUT)
    while True:
        step, fault = pipe.recv()
        mend = _inject(fault, folder / "fired") if fault and fault.rank == rank else lambda: None
        for name, tensor in half(model(step), rank).items():
            tensors[name].copy_(tensor)
        try:
            outcome = bridge.sync(step=step).step
        except SyncError as error:
            outcome = f"{type(error).__name__}: {error}"
        mend()
        pipe.send(outcome)


class Run:
    """Two trainer ranks."""

    def __init__(self, stack, folder, name):
        self._ranks = [Child(stack, _publish, folder, name, rank) for rank in range(2)]

    def start(self, step, fault=None):
        for rank in self._ranks:
            rank.tell((step, fault))

    def outcomes(self):
        """For each rank: the step, an error, or None if it has died."""
        found = []
        for rank in self._ranks:
            try:
                found.append(rank.hear(60 + HANG))
            except (EOFError, ConnectionResetError):
                found.append(None)
        return found

    def publish(self, step, fault=None):
        self.start(step, fault)
        return self.outcomes()


class Trial:
    def __init__(self, stack, folder, fault):
        self._stack, self._folder, self._fault = stack, folder, fault
        self._url = str(folder / "store")

    def _gives(self, step=None):
        found, tensors = fetch(self._url, step)
        oracle.assert_same(tensors, model(found))
        return found

    def run(self):
        fault, run = self._fault, Run(self._stack, self._folder, "first")
        last = 10 + fault.sound_steps
        for step in range(11, last + 1):
            assert run.publish(step) == [step] * 2
        outcome, run = getattr(self, "_harm" if fault.action in ("flip", "delete") else f"_{fault.action}")(run, last)
        assert run.publish(5) == [5, 5] and self._gives() == 5, "the next publisher or sync does not mend it"
        return f"store: {outcome}"

    def _new_run(self):
        return Run(self._stack, self._folder, "second")

    def _full(self, run, last):
        outcomes, newest = run.publish(last + 1, self._fault), self._gives()
        assert newest == last + 1 if last + 1 in outcomes else newest in (last, last + 1), outcomes
        versions = Versions(self._url)
        for version in map(versions.read, versions.numbers()):  # all that is listed is complete
            self._gives(version.step)
        if not (self._folder / "fired").exists():
            return "the fault never came", run
        return f"gives the {'last' if newest == last else 'new'} version", run

    def _kill(self, run, last):
        outcome, _ = self._full(run, last)
        return outcome, self._new_run()

    def _harm(self, run, last):
        paths = sorted(path for path in (self._folder / "store").rglob("*") if path.is_file())
        path = paths[self._fault.skip % len(paths)]
        data = bytearray(path.read_bytes())
        data[self._fault.skip % len(data)] ^= 4
        path.write_bytes(data) if self._fault.action == "flip" else path.unlink()
        try:
            is_empty = not Versions(self._url).numbers()  # a follower would wait, and say so
            outcome = "is empty" if is_empty else f"gives {'the last' if self._gives() == last else 'an older'} version"
        except DamagedError as error:
            assert path.name in str(error)
            outcome = "names the damage"
        return outcome, self._new_run()

    def _restart(self, run, last):
        again = self._new_run()
        assert again.publish(11) == [11, 11] and self._gives() == 11
        return "follows the restarted run", again

    def _rival(self, run, last):
        """Both publish at once. Whichever comes first, only the later run goes on."""
        rival = self._new_run()
        assert rival.publish(1) == [1, 1]
        run.start(last + 1), rival.start(2)
        assert all("taken over" in str(each) for each in run.outcomes()) and rival.outcomes() == [2, 2]
        assert self._gives() == 2
        return "refuses the older publisher", rival
