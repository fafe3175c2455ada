"""Where a process and its memory are, as far as the choice of a link depends on it."""

import os
import secrets
from pathlib import Path

import msgspec
import torch

from fp8sync.transport import nccl
from fp8sync.transport.shm import FOLDER

_IMPORT = secrets.token_hex(8)  # tells apart processes that have the same id on different machines or containers


class Site(msgspec.Struct, frozen=True):
    """What peers tell each other of where they are, so that they can choose a link."""

    host: str  # equal where shared memory is visible to both
    process: str
    gpu: str | None = None  # the UUID of the GPU that holds the weights
    reach: tuple[str, ...] = ()  # the GPUs whose memory that one can read, itself included
    nccl: str | None = None  # the version that it has loaded
    nccl_fault: str | None = None  # why it cannot use NCCL


def here(device: torch.device) -> Site:
    """The site of this process, with weights on `device`."""
    process = f"{_IMPORT}-{os.getpid()}"
    host = _shared_memory_identity() or process
    if device.type != "cuda":
        return Site(host, process)
    own = torch.cuda.current_device() if device.index is None else device.index
    gpus = range(torch.cuda.device_count())
    reach = tuple(_uuid(gpu) for gpu in gpus if gpu == own or torch.cuda.can_device_access_peer(own, gpu))
    return Site(host, process, _uuid(own), reach, nccl.version(), nccl.fault())


def _shared_memory_identity() -> str | None:
    """Names the running kernel and its mount of shared memory: containers on one machine may each have their own."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}-{FOLDER.stat().st_dev}"
    except OSError:
        return None


def _uuid(index: int) -> str:
    return str(torch.cuda.get_device_properties(index).uuid)
