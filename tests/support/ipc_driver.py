"""A stand-in for the CUDA driver's sharing of memory, with which both ends of the link can be in one process."""

import itertools

import msgspec
import torch

from fp8sync.transport import cuda_ipc, site
from fp8sync.transport.cuda_ipc import Allocation
from fp8sync.transport.errors import TransportError


class Driver:
    """Each GiB of the address space counts as one of the trainer's allocations, and each set of slots as another."""

    def __init__(self, device):
        self.device = device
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
        memory = torch.full((size,), 0x5A, dtype=torch.uint8, device=self.device)
        self.slots[memory.data_ptr()] = memory
        self.last_size = size
        return Allocation(memory.data_ptr(), size)

    def free(self, allocation):
        del self.slots[allocation.base]

    def newly_mapped(self):
        kinds, self.history = set(self.history), []
        return kinds


def install(monkeypatch, device="cpu"):
    """Returns the driver."""
    driver, numbers, here = Driver(device), itertools.count(), site.here
    for name in (name for name in vars(Driver) if not name.startswith("_") and hasattr(cuda_ipc, name)):
        monkeypatch.setattr(cuda_ipc, name, getattr(driver, name))

    def on_one_gpu(device):
        return msgspec.structs.replace(here(device), process=str(next(numbers)), gpu="0", reach=("0",))

    monkeypatch.setattr(site, "here", on_one_gpu)
    return driver
