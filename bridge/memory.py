"""How much memory is to spare, for the copies that make a sync faster but that it can do without."""

import contextlib
import re
from pathlib import Path
from typing import NamedTuple

import torch

_CGROUP = Path("/sys/fs/cgroup")
# For each version of cgroups: the folder, the files with the limit and the use, and the cache that can be dropped.
_CGROUP_FILES = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)
_SHARE_LEFT_FREE = 4


class Room(NamedTuple):
    free: int
    total: int

    @property
    def spare(self) -> int:
        """What can be taken while a quarter stays free for others."""
        return self.free - self.total // _SHARE_LEFT_FREE


def room_on(device: torch.device) -> Room:
    """On the host, that is what the system or the container could give without swapping, whichever is less."""
    if device.type == "cuda":
        return Room(*torch.cuda.mem_get_info(device))
    system = Path("/proc/meminfo").read_text()
    room = Room(_field(system, "MemAvailable:") << 10, _field(system, "MemTotal:") << 10)
    for folder, limit_file, used_file, cache in _CGROUP_FILES:
        with contextlib.suppress(OSError, ValueError):  # the other version, or no limit
            limit, used = (int((_CGROUP / folder / name).read_text()) for name in (limit_file, used_file))
            used -= _field((_CGROUP / folder / "memory.stat").read_text(), cache)
            room = Room(min(room.free, limit - used), min(room.total, limit))
    return room


def _field(text: str, name: str) -> int:
    (number,) = re.findall(rf"^{name}\s*(\d+)", text, re.MULTILINE)
    return int(number)
