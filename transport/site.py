"""Where a process and its memory are, as far as the choice of a link depends on it."""

import os
import re
import secrets
from pathlib import Path

import msgspec
import torch

from fp8sync.transport import nccl
from fp8sync.transport.shm import FOLDER

_IMPORT = secrets.token_hex(8)  # tells apart processes that have the same id on different machines or containers
_LOOPBACK = re.compile(r"://(127\.|localhost\b|0\.0\.0\.0\b|\[::1?\])")


class Site(msgspec.Struct, frozen=True):
    """What peers tell each other of where they are, so that they can choose a link."""

    host: str  # equal where shared memory is visible to both
    process: str
    gpu: str | None = None  # the UUID of the GPU that holds the weights
    reach: tuple[str, ...] = ()  # the GPUs whose memory that one can read, itself included
    nccl: str | None = None  # the version that it has loaded
    nccl_fault: str | None = None  # why it cannot use NCCL
    nccl_cumem: bool = True  # whether NCCL may share its buffers through the driver's virtual memory calls
    loopback: str = ""  # equal where 127.0.0.1 leads to the same sockets

    def scope_of(self, address: str) -> str:
        """Equal for two sites from which `address`, or a URL, leads to the same place."""
        if address.startswith("ipc://"):
            return self.host
        return self.loopback if _LOOPBACK.search(address) else ""


def here(device: torch.device) -> Site:
    """The site of this process, with weights on `device`."""
    process = f"{_IMPORT}-{os.getpid()}"
    host = _identity(FOLDER, "st_dev") or process
    loopback = _identity(Path("/proc/self/ns/net"), "st_ino") or host
    if device.type != "cuda":
        return Site(host, process, loopback=loopback)
    own = torch.cuda.current_device() if device.index is None else device.index
    gpus = range(torch.cuda.device_count())
    reach = tuple(_uuid(gpu) for gpu in gpus if gpu == own or torch.cuda.can_device_access_peer(own, gpu))
    return Site(host, process, _uuid(own), reach, nccl.version(), nccl.fault(), nccl.may_use_cumem(), loopback)


def _identity(path: Path, field: str) -> str | None:
    """Names the running kernel, and a mount or namespace in it: containers on one machine may each have their own."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}-{getattr(path.stat(), field)}"
    except OSError:
        return None


def _uuid(index: int) -> str:
    return str(torch.cuda.get_device_properties(index).uuid)
