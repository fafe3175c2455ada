"""Telling a folder whose shards come from two saves, as a save that is under way or has stopped leaves it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fp8sync.bridge.errors import InputError, some

_STEP_KEYS = ("step", "global_step", "iteration")
# A copy writes the files in any order, but does not rest between them for longer than these allow.
_PAUSE_SECONDS = 2.0
_SLOW_COPY_BYTES_PER_SECOND = 20e6


class Written(NamedTuple):
    """When a file was last written, by the file system's account."""

    path: Path
    inode: int
    size: int
    modified_ns: int
    changed_ns: int  # unlike `modified_ns`, no copy can carry it over

    @property
    def content(self) -> tuple[int, int, int]:
        """What a write changes, and a new permission or hard link does not."""
        return self.inode, self.size, self.modified_ns


@dataclass(frozen=True)
class Save:
    """The files of a checkpoint: its shards in order, and its index, which savers write last."""

    shards: Sequence[Written]
    index: Written | None


def require_one_save(save: Save, earlier: Save | None) -> None:
    """Raise if the files' times show two saves. `earlier` is the whole save that was last read."""
    newer = _rewritten_alone(save, earlier) or _written_long_after_the_index(save)
    if newer:
        folder = newer[0].path.parent
        older = [shard for shard in save.shards if shard not in newer]
        raise InputError(
            f"{folder} is half saved: it has new {_names(newer)} beside old {_names(older)}. "
            f"Finish the save or, if these belong together, say so with `touch {folder}/*`"
        )


def require_one_step(metadata: Mapping[Path, Mapping[str, str]]) -> None:
    """Raise if the shards' own headers name different training steps."""
    for key in _STEP_KEYS:
        file_by_step = {entries[key]: path for path, entries in metadata.items() if key in entries}
        if len(file_by_step) > 1:
            folder = next(iter(metadata)).parent
            steps = [f"{path.name} is of {key} {step}" for step, path in file_by_step.items()]
            raise InputError(f"{folder} is half saved: {some(steps)}")


def _rewritten_alone(save: Save, earlier: Save | None) -> list[Written]:
    """The shards that were written since `earlier`, if others were not, and no index has followed them."""
    if earlier is None or [shard.path for shard in save.shards] != [shard.path for shard in earlier.shards]:
        return []
    newer = [now for now, then in zip(save.shards, earlier.shards, strict=True) if now.content != then.content]
    if len(newer) == len(save.shards):
        return []
    if save.index is None or (earlier.index and save.index.content == earlier.index.content):
        return newer
    return newer if any(shard.changed_ns > save.index.changed_ns for shard in newer) else []


def _written_long_after_the_index(save: Save) -> list[Written]:
    """The first shards, if a save has begun on them since it last ended. A download ends with the last shards."""
    if save.index is None:
        return []
    newer = [shard for shard in save.shards if shard.modified_ns > save.index.modified_ns]
    if not 0 < len(newer) < len(save.shards) or newer != list(save.shards[: len(newer)]):
        return []
    first = min(newer, key=lambda shard: shard.modified_ns)
    pause = (first.modified_ns - save.index.modified_ns) / 1e9
    return newer if pause > _PAUSE_SECONDS + first.size / _SLOW_COPY_BYTES_PER_SECOND else []


def _names(shards: Iterable[Written]) -> str:
    return some([shard.path.name for shard in shards], 2)
