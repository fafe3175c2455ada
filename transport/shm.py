"""Host memory shared by two processes of one machine."""

import contextlib
import fcntl
import mmap
import os
import re
import secrets
import shutil
import time
from pathlib import Path

import torch

from fp8sync.transport.errors import TransportError

FOLDER = Path("/dev/shm")
_NAME = re.compile(r"fp8sync-[0-9a-f]{32}")
_LOCKING_SECONDS = 60  # an empty segment that is younger may be about to be locked


def free_bytes() -> int:
    return shutil.disk_usage(FOLDER).free


def create(size: int) -> tuple[str, torch.Tensor]:
    """A new segment's name and bytes. The peer's `attach` removes the name; `discard` does if none comes."""
    sweep()
    name = f"fp8sync-{secrets.token_hex(16)}"
    try:
        descriptor = os.open(FOLDER / name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH)  # held for as long as it is mapped
            os.posix_fallocate(descriptor, 0, size)  # a full /dev/shm fails here, not with SIGBUS later
            return name, _map(descriptor, size)
        finally:
            os.close(descriptor)
    except OSError as error:
        discard(name)
        raise TransportError(f"cannot make {size:,} bytes of shared memory in {FOLDER}: {error.strerror}") from None


def attach(name: str) -> torch.Tensor:
    """The bytes of a peer's segment, which lives on for as long as either side holds it."""
    # The name comes from a peer, which must not get any other file opened or removed.
    if not _NAME.fullmatch(name):
        raise TransportError(f"{name!r} is not one of fp8sync's shared-memory segments")
    try:
        descriptor = os.open(FOLDER / name, os.O_RDWR | os.O_NOFOLLOW)
        try:
            # With no name, the segment cannot outlast the two processes, however they end.
            discard(name)
            return _map(descriptor, os.fstat(descriptor).st_size)
        finally:
            os.close(descriptor)
    except (OSError, ValueError) as error:
        raise TransportError(f"cannot open the sender's shared memory: {error}") from None


def discard(name: str) -> None:
    """Remove a segment's name, if it still has one. Those who have mapped the segment keep it."""
    (FOLDER / name).unlink(missing_ok=True)


def sweep() -> None:
    """Remove the segments of processes that were killed before their peers had attached."""
    for path in FOLDER.glob("fp8sync-*"):
        if _NAME.fullmatch(path.name):
            with contextlib.suppress(OSError):  # it is in use, gone, or another user's
                _remove_if_unlocked(path)


def _remove_if_unlocked(path: Path) -> None:
    found = path.lstat()
    if found.st_uid == os.getuid() and (found.st_size or time.time() - found.st_mtime > _LOCKING_SECONDS):
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()


def _map(descriptor: int, size: int) -> torch.Tensor:
    return torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)
