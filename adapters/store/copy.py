"""A follower's copy of one version, in host memory. It is the source of the syncs into its engines."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import msgspec
import numpy as np
import torch

from fp8sync.adapters.store.parts import HOST
from fp8sync.adapters.store.records import Chunk, DamagedError, StoredRegion, Version, sha256
from fp8sync.adapters.store.versions import Versions, side_by_side
from fp8sync.adapters.tensors import require_memory
from fp8sync.bridge import InputError, Layout, PeerError, Source
from fp8sync.bridge.formats import DTYPES
from fp8sync.bridge.kernels import delta

Progress = Callable[[int, int], None]
_Position = tuple[int, int]  # a part, and a chunk in it


class _Way(NamedTuple):
    """How one chunk of the copy gets to a version: by these chunks' objects, in order."""

    position: _Position
    steps: list[Chunk]
    sha256: str

    @property
    def nbytes(self) -> int:
        return sum(blob.size for chunk in self.steps for blob in (chunk.whole, chunk.patch) if blob)


class LocalCopy(Source):
    """Holds `version`, which is None until a `load` has succeeded, and after one has failed."""

    def __init__(self, versions: Versions) -> None:
        self.version: Version | None = None
        self._versions = versions
        self._form: object = None  # all that the layout depends on
        self._layout = Layout([], list, HOST)
        self._chunks: dict[_Position, torch.Tensor] = {}
        self._hashes: dict[_Position, str] = {}  # of the chunks whose bytes are known
        self._files: dict[str, bytes] = {}  # by checksum

    def layout(self) -> Layout:
        if self.version is None:
            raise InputError("no version has been loaded")
        return self._layout

    def files(self) -> Mapping[str, bytes]:
        return {name: self._files[blob.sha256] for name, blob in self.version.files.items()} if self.version else {}

    def load(self, version: Version, progress: Progress) -> None:
        """Download only what the copy lacks. Raises DamagedError, or OSError if the store does not answer."""
        self.version = None
        self._lay_out(version)
        self._files = {
            blob.sha256: self._files.get(blob.sha256) or bytes(self._versions.get(blob))
            for blob in version.files.values()
        }
        ways = self._ways_to(version)
        total, done = sum(way.nbytes for way in ways), 0

        def count(way: _Way) -> None:
            nonlocal done
            done += way.nbytes
            progress(done, total)

        progress(0, total)
        side_by_side(self._go, ways, count)
        self.power_of_two = version.power_of_two
        self.compute_dtype = DTYPES[version.compute_dtype] if version.compute_dtype else None
        self.version = version

    def _lay_out(self, version: Version) -> None:
        sizes = [[chunk.size for chunk in part.chunks] for part in version.parts]
        form = [part.regions.sha256 for part in version.parts], sizes
        if form == self._form:
            return
        held = [
            region.held_in(number)
            for number, part in enumerate(version.parts)
            for region in msgspec.json.decode(self._versions.get(part.regions), type=list[StoredRegion])
        ]
        self._form, self._hashes = None, {}
        require_memory(sum(map(sum, sizes)), HOST, "a copy of the store's version")
        buffers = [torch.empty(sum(each), dtype=torch.uint8, device=HOST) for each in sizes]
        self._chunks = {
            (part, number): chunk
            for part, buffer in enumerate(buffers)
            for number, chunk in enumerate(buffer.split(sizes[part]))
        }
        self._layout = Layout(held, lambda: buffers, HOST)
        self._form = form

    def _ways_to(self, version: Version) -> list[_Way]:
        """Each chunk goes back through the bases, to a whole one or to the bytes that the copy has."""
        open_ways = [_Way(position, [], _chunk_at(version, position).sha256) for position in self._chunks]
        ways = list(open_ways)
        while True:
            chunks = [(way, _chunk_at(version, way.position)) for way in open_ways]
            lacking = [(way, chunk) for way, chunk in chunks if chunk.sha256 != self._hashes.get(way.position)]
            for way, chunk in lacking:
                way.steps.insert(0, chunk)
            open_ways = [way for way, chunk in lacking if chunk.whole is None]
            if not open_ways:
                return [way for way in ways if way.steps]
            if version.base is None:
                raise DamagedError(f"version {version.number} has patches, and no base")
            version = self._versions.read(version.base)

    def _go(self, way: _Way) -> None:
        memory = self._chunks[way.position]
        self._hashes.pop(way.position, None)
        for chunk in way.steps:
            if chunk.whole and chunk.size == chunk.whole.size == len(memory):
                memory.numpy()[:] = np.frombuffer(self._versions.get(chunk.whole), np.uint8)
            elif chunk.patch:
                _apply(memoryview(self._versions.get(chunk.patch)), memory)
        if sha256(memory.numpy().data) != way.sha256:
            raise DamagedError("its patches do not lead from its base to its bytes")
        self._hashes[way.position] = way.sha256


def _chunk_at(version: Version, position: _Position) -> Chunk:
    part, number = position
    try:
        return version.parts[part].chunks[number]
    except IndexError:
        raise DamagedError(f"version {version.number} is not the base of a later one that names it") from None


def _apply(patch: memoryview, memory: torch.Tensor) -> None:
    try:
        if changes := delta.decode(patch, len(memory), HOST):
            positions, values = changes
            memory[positions] = values
    except (PeerError, IndexError):
        raise DamagedError("a patch does not fit its base") from None
