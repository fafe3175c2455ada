"""Where a process and its memory are, as far as the choice of a link depends on it."""

import os
import secrets
from pathlib import Path

import msgspec
import torch

from fp8sync.transport import nccl
from fp8sync.transport.shm import FOLDER

_IMPORT = secrets.token_hex(8)


class Site(msgspec.Struct, frozen=True):
    host: str  # equal where shared memory is visible to both
    process: str
    gpu: str | None = None  # the UUID of the GPU that holds the weights
    reach: tuple[str, ...] = ()  # the GPUs whose memory that one can read, itself included
    nccl: str | None = None  # the version that it has loaded
    nccl_fault: str | None = None  # why it cannot use NCCL


def here(device: torch.device) -> Site:
    process = f"{_IMPORT}-{os.getpid()}"
    try:
        host = f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}-{FOLDER.stat().st_dev}"
    except OSError:
        host = process
    if device.type != "cuda":
        return Site(host, process)
    own = torch.cuda.current_device() if device.index is None else device.index
    peers = [i for i in range(torch.cuda.device_count()) if i == own or torch.cuda.can_device_access_peer(own, i)]
    return Site(host, process, _uuid(own), tuple(map(_uuid, peers)), nccl.version(), nccl.fault())


def _uuid(index: int) -> str:
    return str(torch.cuda.get_device_properties(index).uuid)
