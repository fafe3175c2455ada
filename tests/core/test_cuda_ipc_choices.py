"""When the CUDA IPC link maps the trainer's memory and when it takes slots, with host memory standing in for a GPU's.

tests/gpu runs the real driver.
"""

import itertools

import msgspec
import pytest
import torch

from fp8sync.adapters.tensors import TensorSource
from fp8sync.bridge import Bridge, DivergedError
from fp8sync.transport import cuda_ipc, site
from fp8sync.transport.cuda_ipc import Allocation
from fp8sync.transport.errors import TransportError
from tests import oracle
from tests.core.test_bridge import become
from tests.rigs import Collector


class Driver:
    """Each GiB of the address space counts as one of the trainer's allocations, and each set of slots as another."""

    def __init__(self):
        self.slots, self.mapped, self.history = {}, [], []
        self.freed, self.room, self.can_share = 0, 1 << 40, True

    def allocation_of(self, address):
        return Allocation(address >> 30 << 30, 1 << 30)

    def identity(self, address):
        return self.freed

    def frees(self, device):
        return self.freed

    def free_bytes(self):
        return self.room

    def export(self, base):
        if base not in self.slots and not self.can_share:
            raise TransportError("invalid argument")
        return base.to_bytes(64, "little")

    def attach(self, handle):
        base = int.from_bytes(handle, "little")
        self.history.append("slots" if base in self.slots else "trainer")
        self.mapped.append(base)
        return Allocation(base, len(self.slots[base]) if base in self.slots else 2 << 30)

    def detach(self, allocation):
        self.mapped.remove(allocation.base)

    def allocate(self, size):
        memory = torch.empty(size, dtype=torch.uint8)
        self.slots[memory.data_ptr()] = memory
        self.last_size = size
        return Allocation(memory.data_ptr(), size)

    def free(self, allocation):
        del self.slots[allocation.base]

    def newly_mapped(self):
        kinds, self.history = set(self.history), []
        return kinds


@pytest.fixture
def driver(monkeypatch):
    driver, numbers, here = Driver(), itertools.count(), site.here
    for name in (name for name in vars(Driver) if not name.startswith("_") and hasattr(cuda_ipc, name)):
        monkeypatch.setattr(cuda_ipc, name, getattr(driver, name))

    def on_one_gpu(device):
        return msgspec.structs.replace(here(device), process=str(next(numbers)), gpu="0", reach=("0",))

    monkeypatch.setattr(site, "here", on_one_gpu)
    return driver


def test_memory_that_stays_is_mapped_once_and_memory_that_moves_goes_through_slots(driver):
    tensors = oracle.small_model(0)
    with Collector() as collector, Bridge(TensorSource(tensors), [collector.engine]) as bridge:

        def sync(seed, offload):
            become(tensors, seed)
            driver.freed += offload
            assert bridge.sync().engines[0].links == ("cuda_ipc",)
            oracle.assert_same(collector.latest, tensors)
            assert not driver.slots
            return driver.newly_mapped()

        ways = [sync(seed, offload) for seed, offload in enumerate([False, False, True, True, False, False])]
    assert ways == [{"trainer"}, set(), {"slots"}, {"slots"}, {"trainer"}, set()]


def test_slots_are_sized_from_the_free_memory_and_given_back_on_both_sides(driver):
    driver.can_share, driver.room = False, 600_000
    tensors = oracle.small_model(0)
    with Collector() as collector, Bridge(TensorSource(tensors), [collector.engine]) as bridge:
        bridge.sync()
        assert 250_000 < driver.last_size <= 300_000 and not driver.slots and not driver.mapped
        driver.room = 1 << 40
        bridge.sync()
        assert driver.last_size > 600_000 and not driver.slots and not driver.mapped
        tensors["bias"][0] = torch.nan
        with pytest.raises(DivergedError):
            bridge.sync()
        assert not driver.slots
    oracle.assert_same(collector.latest, oracle.small_model(0))


def test_a_given_bound_holds_and_its_slots_are_kept(driver):
    driver.can_share = False
    tensors = {"large": torch.randn(1 << 20)}
    with Collector() as collector, Bridge(TensorSource(tensors), [collector.engine], staging_bytes=1 << 20) as bridge:
        bridge.sync()
        assert driver.newly_mapped() == {"slots"} and driver.last_size <= 1 << 20
        bridge.sync()
        assert not driver.newly_mapped() and len(driver.slots) == 1
    oracle.assert_same(collector.latest, tensors)
