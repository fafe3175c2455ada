"""A folder of numbered versions, whose `current` link always names a whole checkpoint."""

import contextlib
import functools
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from fp8sync.adapters.checkpoint.writer import SHARD_BYTES, Blueprint, flush
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import TensorSpec
from fp8sync.bridge.heartbeat import Pulse, patiently
from fp8sync.bridge.interfaces import Sink
from fp8sync.bridge.layout import Layout
from fp8sync.transport.files import lock

_VERSION = re.compile(r"version-(\d{6,})")
_PARTIAL = ".fp8sync-partial"  # the version that is being written
_NEXT_LINK = ".fp8sync-next"  # the link that is about to replace `current`
_LOCK = ".fp8sync-lock"


class CheckpointSink(Sink):
    """Stores each version unchanged under `folder`, and keeps the newest `keep`. `close()` frees the folder's lock."""

    keeps_files = True
    in_place = False

    def __init__(self, folder: str | os.PathLike[str], *, keep: int = 2, shard_bytes: int = SHARD_BYTES) -> None:
        if keep < 1:
            raise InputError(f"at least one version must be kept, not {keep}")
        self.folder = Path(folder).absolute()
        self.current = self.folder / "current"
        self._partial = self.folder / _PARTIAL
        self._keep = keep
        self._shard_bytes = shard_bytes
        self._buffers: list[torch.Tensor] = []
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._lock = lock(self.folder / _LOCK)
        except BlockingIOError:
            raise InputError(f"another receiver uses {folder}") from None
        except OSError as error:
            raise InputError(f"cannot store versions in {folder}: {error.strerror}") from None
        try:
            self.version = self._read_version()
        except BaseException:
            self.close()
            raise
        # A receiver that crashed may have left half a version behind.
        self.abort()

    def _read_version(self) -> int:
        """The version to count on from: the one that `current` names or, with no such link, the highest one stored."""
        if not os.path.lexists(self.current):
            return max(self._stored(), default=0)
        match = _VERSION.fullmatch(os.readlink(self.current)) if self.current.is_symlink() else None
        if not match or not self.current.is_dir():
            raise InputError(f"{self.current} is not a link to a version that fp8sync stored: move it away")
        return int(match[1])

    def _stored(self) -> dict[int, Path]:
        """The folder of each version on disk, by its number."""
        return {int(match[1]): path for path in self.folder.iterdir() if (match := _VERSION.fullmatch(path.name))}

    def layout(self, offered: Sequence[TensorSpec], pulse: Pulse) -> Layout:
        self._blueprint = Blueprint(offered, self._shard_bytes)
        self._blueprint.require_room(self.folder)
        return Layout(self._blueprint.held, lambda: self._buffers, self.device)

    def begin(self, files: Mapping[str, bytes], pulse: Pulse) -> None:
        self._pulse = pulse
        try:
            self._partial.mkdir()
            self._blueprint.create(self._partial, files, pulse)
            self._buffers = self._blueprint.map(self._partial)
        except BaseException:
            self.abort()
            raise

    def recall(self, pulse: Pulse) -> None:
        """Start the new files as copies of the current version's, for a delta to be applied to."""

        def copy() -> None:
            for name, header, buffer in zip(self._blueprint.names, self._blueprint.headers, self._buffers, strict=True):
                with contextlib.suppress(FileNotFoundError), (self.current / name).open("rb") as file:
                    # With the same header, each tensor lies at the same place.
                    if file.read(len(header)) == header:
                        file.readinto(buffer.numpy()[len(header) :].data)

        patiently(copy, pulse)

    def finish(self, pulse: Pulse) -> None:
        self._buffers = []
        flush(*self._partial.rglob("*"), self._partial, pulse=pulse)

    def commit(self, version: int) -> None:
        """Give the new version its name, and swap `current` over to it in one atomic step."""
        target = self.folder / f"version-{version:06}"
        link = self.folder / _NEXT_LINK
        shutil.rmtree(target, ignore_errors=True)  # left by a crash just before the link was swapped
        link.unlink(missing_ok=True)
        link.symlink_to(target.name)
        self._partial.rename(target)
        link.replace(self.current)
        self.version = version
        flush(self.folder)
        self._remove_old_versions()

    def _remove_old_versions(self) -> None:
        stored = sorted(self._stored().items(), reverse=True)
        newest_first = [path for number, path in stored if number <= self.version]
        for path in newest_first[self._keep :]:
            patiently(functools.partial(shutil.rmtree, path, ignore_errors=True), self._pulse)

    def abort(self) -> None:
        self._buffers = []
        shutil.rmtree(self._partial, ignore_errors=True)

    def close(self) -> None:
        self._lock.close()
