"""Models, publishers and readers for the tests of the store."""

import contextlib

import torch

from fp8sync.adapters.store import Follower, Store
from fp8sync.adapters.store.storage import storage_at
from fp8sync.adapters.tensors import TensorSource
from fp8sync.bridge import Bridge
from tests.support import oracle
from tests.support.rigs import Collector


def at_step(step):
    """From one step to the next, 0.3% of the bytes of its matrices change."""
    tensors = oracle.small_model(0)
    for each in range(1, step + 1):
        generator = torch.Generator().manual_seed(each)
        for name in (name for name in tensors if name.endswith("proj.weight")):
            raw = tensors[name].view(torch.uint8)
            raw ^= (torch.rand(raw.shape, generator=generator) < 0.003).to(torch.uint8) << 7  # the sign
    return tensors | {"steps": torch.tensor(step)}


class Publisher(contextlib.AbstractContextManager):
    def __init__(self, url, **settings):
        self.tensors = at_step(0)
        self.bridge = Bridge(TensorSource(self.tensors), [Store(url, **settings)])

    def publish(self, *steps):
        for step in steps:
            for name, tensor in at_step(step).items():
                self.tensors[name].copy_(tensor)
            report = self.bridge.sync(step=step)
        return report

    def __exit__(self, *_):
        self.bridge.close()


def fetch(url, step=None):
    """What a new follower brings into a new engine: the step, and the tensors."""
    with Collector() as collector, contextlib.closing(Follower(url, [collector.engine])) as follower:
        return follower.sync(step).step, collector.latest


def assert_gives(url, expected_step, step=None):
    found, tensors = fetch(url, step)
    assert found == expected_step
    oracle.assert_same(tensors, at_step(expected_step))


def stored_bytes(url):
    storage = storage_at(url)
    return sum(stat.size for folder in ("versions", "objects", "leases") for stat in storage.list(folder).values())


def model_bytes():
    return sum(tensor.nbytes for tensor in at_step(0).values())
