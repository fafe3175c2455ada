"""GPU memory shared between processes, through the CUDA driver.

Torch's own sharing pickles a handle per tensor and counts references in files. Here a handle stands for a
whole allocation and is plain bytes. Every call needs the device to be current on the calling thread.
"""

import ctypes
import functools
from typing import Any, NamedTuple

import torch

from fp8sync.transport.errors import TransportError

_HANDLE_BYTES = 64
_PAGE_BYTES = 2 << 20  # a peer maps an allocation of any other size in small pages, which takes 80 times as long


class Allocation(NamedTuple):
    base: int
    size: int


@functools.cache
def _driver() -> Any:
    """Imported on first use, so that a machine with no GPU never needs it."""
    from cuda.bindings import driver

    return driver


def _call(function: str, *arguments: object) -> list[Any]:
    """Call the driver, and return what it gives besides its status."""
    status, *results = getattr(_driver(), function)(*arguments)
    if status != _driver().CUresult.CUDA_SUCCESS:
        _, text = _driver().cuGetErrorString(status)
        raise TransportError(f"{function} failed: {(text or b'unknown error').decode()}")
    return results


def allocation_of(address: int) -> Allocation:
    """The allocation in which `address` lies."""
    base, size = _call("cuMemGetAddressRange", address)
    return Allocation(int(base), size)


def identity(address: int) -> int | None:
    """A number that no other allocation of this process ever has, even at the same address. None once freed."""
    driver = _driver()
    status, number = driver.cuPointerGetAttribute(driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_BUFFER_ID, address)
    return int(number) if status == driver.CUresult.CUDA_SUCCESS else None


def frees(device: torch.device) -> int:
    """How often torch has handed memory back to the driver. While it stands still, no `identity` changes."""
    return int(torch.cuda.memory_stats_as_nested_dict(device).get("num_device_free", 0))


def export(base: int) -> bytes:
    """A handle for `attach`. Fails for memory that is mapped rather than allocated, as `expandable_segments` is."""
    (handle,) = _call("cuIpcGetMemHandle", base)
    return ctypes.string_at(handle.getPtr(), _HANDLE_BYTES)  # not every release has an attribute for these bytes


def attach(handle: bytes) -> Allocation:
    """Map a peer's allocation. The peer cannot get that memory back before `detach`."""
    if len(handle) != _HANDLE_BYTES:
        raise TransportError("malformed CUDA IPC handle")
    driver = _driver()
    native = driver.CUipcMemHandle()
    ctypes.memmove(native.getPtr(), handle, _HANDLE_BYTES)
    (base,) = _call("cuIpcOpenMemHandle", native, driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
    return allocation_of(int(base))


def detach(allocation: Allocation) -> None:
    """Undo `attach`. This is part of cleaning up, so the driver's errors are ignored."""
    _driver().cuIpcCloseMemHandle(allocation.base)


def free_bytes() -> int:
    """What `allocate` could get. Memory that torch keeps in its cache does not count."""
    free, _ = _call("cuMemGetInfo")
    return int(free)


def allocate(size: int) -> Allocation:
    """Memory that can be exported, however torch's allocator is set."""
    (base,) = _call("cuMemAlloc", -(-size // _PAGE_BYTES) * _PAGE_BYTES)
    return Allocation(int(base), size)


def free(allocation: Allocation) -> None:
    """Undo `allocate`. This is part of cleaning up, so the driver's errors are ignored."""
    _driver().cuMemFree(allocation.base)


def allocate_pinned(size: int) -> Allocation:
    """Host memory that kernels reach at the same address."""
    (base,) = _call("cuMemAllocHost", size)
    return Allocation(int(base), size)


def free_pinned(allocation: Allocation) -> None:
    """Undo `allocate_pinned`. This is part of cleaning up, so the driver's errors are ignored."""
    _driver().cuMemFreeHost(allocation.base)
