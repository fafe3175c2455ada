"""Small set-ups that many tests share."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import torch.distributed as dist

from fp8sync.adapters.tensors import CallbackSink, ShardSink
from fp8sync.bridge import Receiver, Remote
from fp8sync.bridge.sender.agreement import forming
from tests.support import oracle


class Collector(contextlib.AbstractContextManager):
    """A receiver on a thread, which keeps a copy of each version."""

    def __init__(self, address="tcp://127.0.0.1:0", device="cpu", **options):
        self.versions, self.error = {}, None
        self.receiver = Receiver(CallbackSink(self._keep, device=device), address, **options).start()
        self.address = self.receiver.address
        self.engine = Remote(self.address)

    def _keep(self, version, tensors):
        if self.error:
            raise self.error
        self.versions[version] = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}

    @property
    def latest(self):
        return self.versions[max(self.versions)]

    def __exit__(self, *_):
        self.receiver.close()


class IdleSink(ShardSink):
    busy = False

    def is_idle(self):
        return not self.busy


def comes_true(condition, seconds=60):
    """Whether `condition()` holds, now or soon."""
    deadline = time.monotonic() + seconds
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return holds


def impatient_group():
    """As if the trainer's group gave a rank no longer than the bridge's timeout."""
    return mock.patch.object(forming, "_timeout_of", lambda group: 0)


def on_ranks(count, work):
    """`work(group)` on `count` threads, each a rank of a real Gloo group. Returns each result, or its exception."""
    store, done = dist.HashStore(), threading.Barrier(count)

    def run(rank):
        group = dist.ProcessGroupGloo(store, rank, count, timedelta(seconds=60)) if count > 1 else None
        try:
            return work(group)
        except Exception as error:
            return error
        finally:
            done.wait(120)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def become(tensors, seed):
    for name, tensor in oracle.small_model(seed).items():
        tensors[name].copy_(tensor)
