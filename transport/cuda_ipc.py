"""GPU memory shared between processes, through the CUDA driver.

Torch's own sharing pickles a handle per tensor and counts references in files. Here a handle stands for a
whole allocation and is plain bytes. Every call needs the device to be current on the calling thread.
"""

import ctypes
import functools
from ctypes import byref, c_size_t, c_uint, c_uint64
from typing import NamedTuple

import torch

from fp8sync.transport.errors import TransportError

_BUFFER_ID, _LAZY_PEER_ACCESS = 7, 1


class _Handle(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 64),)


class Allocation(NamedTuple):
    base: int
    size: int


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: object) -> None:
    if code := getattr(_driver(), function)(*arguments):
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(code, byref(text))
        raise TransportError(f"{function} failed: {(text.value or b'unknown error').decode()}")


def allocation_of(address: int) -> Allocation:
    base, size = c_uint64(), c_size_t()
    _call("cuMemGetAddressRange_v2", byref(base), byref(size), c_uint64(address))
    return Allocation(base.value, size.value)


def identity(address: int) -> int | None:
    """A number that no other allocation of this process ever has, even at the same address. None once freed."""
    number = c_uint64()
    failed = _driver().cuPointerGetAttribute(byref(number), _BUFFER_ID, c_uint64(address))
    return None if failed else number.value


def frees(device: torch.device) -> int:
    """How often torch has handed memory back to the driver. While it stands still, no `identity` changes."""
    return int(torch.cuda.memory_stats_as_nested_dict(device).get("num_device_free", 0))


def export(base: int) -> bytes:
    """Fails for memory that is mapped rather than allocated, as `expandable_segments` is."""
    handle = _Handle()
    _call("cuIpcGetMemHandle", byref(handle), c_uint64(base))
    return bytes(handle)


def attach(handle: bytes) -> Allocation:
    """Map a peer's allocation. The peer cannot get that memory back before `detach`."""
    if len(handle) != ctypes.sizeof(_Handle):
        raise TransportError("malformed CUDA IPC handle")
    base = c_uint64()
    _call("cuIpcOpenMemHandle_v2", byref(base), _Handle.from_buffer_copy(handle), c_uint(_LAZY_PEER_ACCESS))
    return allocation_of(base.value)


def detach(allocation: Allocation) -> None:
    _driver().cuIpcCloseMemHandle(c_uint64(allocation.base))


def allocate(size: int) -> Allocation:
    """Memory that can be exported, however torch's allocator is set."""
    base = c_uint64()
    _call("cuMemAlloc_v2", byref(base), c_size_t(size))
    return Allocation(base.value, size)


def free(allocation: Allocation) -> None:
    _driver().cuMemFree_v2(c_uint64(allocation.base))
