"""Laying tensors out in safetensors files, which are then filled in place through memory maps."""

import json
import mmap
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from fp8sync.adapters.checkpoint.reader import CODES, INDEX, MAX_FILES, is_side_file
from fp8sync.bridge.errors import RefusedError, SyncError
from fp8sync.bridge.formats import DTYPES, TensorSpec, matrix
from fp8sync.bridge.interfaces import Pulse
from fp8sync.bridge.layout import Held, Place

SHARD_BYTES = 5 * 10**9
_FLUSH_BYTES = 64 << 20


class Blueprint:
    """The files of a checkpoint of `specs`. In `held`, a place's buffer is the index of its file."""

    def __init__(self, specs: Sequence[TensorSpec], shard_bytes: int = SHARD_BYTES) -> None:
        shards: list[list[TensorSpec]] = [[]]
        room = shard_bytes
        for spec in specs:
            if spec.name == "__metadata__":
                raise RefusedError("safetensors cannot store a tensor named __metadata__")
            if shards[-1] and spec.nbytes > room:
                shards.append([])
                room = shard_bytes
            shards[-1].append(spec)
            room -= spec.nbytes
        count = len(shards)
        numbered = [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]
        self.names = numbered if count > 1 else ["model.safetensors"]
        self.sizes: list[int] = []
        self.headers: list[bytes] = []
        self._places: dict[str, Place] = {}
        self._payload = sum(spec.nbytes for spec in specs)
        for shard in shards:
            self._add_file(shard)
        self.held = [
            Held(
                spec,
                spec.box,
                self._places[spec.name],
                spec.format.block and self._places[spec.name + spec.scale_suffix],
            )
            for spec in specs
        ]

    def _add_file(self, specs: list[TensorSpec]) -> None:
        tensors = [(spec.name, spec.shape, spec.format.dtype) for spec in specs]
        tensors += [(s.name + s.scale_suffix, s.scale_shape, s.format.scale) for s in specs if s.format.scale]
        tensors.sort(key=lambda tensor: -DTYPES[tensor[2]].itemsize)  # keeps every element aligned, with no gaps
        entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
        starts, end = [], 0
        for name, shape, dtype in tensors:
            width = matrix(shape).cols * DTYPES[dtype].itemsize
            start, end = end, end + matrix(shape).rows * width
            entries[name] = {"dtype": CODES[dtype], "shape": shape, "data_offsets": (start, end)}
            starts.append((name, start, width))
        text = json.dumps(entries, separators=(",", ":")).encode()
        text += b" " * (-(8 + len(text)) % 64)
        self._places |= {name: Place(len(self.sizes), 8 + len(text) + start, width) for name, start, width in starts}
        self.headers.append(len(text).to_bytes(8, "little") + text)
        self.sizes.append(8 + len(text) + end)

    def require_room(self, folder: Path) -> None:
        if sum(self.sizes) > (free := shutil.disk_usage(folder).free):
            raise SyncError(f"no space left in {folder}: {sum(self.sizes):,} bytes are needed and {free:,} are free")

    def create(self, folder: Path, files: Mapping[str, bytes], pulse: Pulse) -> None:
        """Write all but the tensors. Their space is reserved now: through a map, a full disk would kill the process."""
        if len(files) > MAX_FILES:
            raise RefusedError(f"the sender offers {len(files):,} files; the limit is {MAX_FILES}")
        for name, content in files.items():
            if not is_side_file(name):
                raise RefusedError(f"{name[:300]!r} is not a name that a file beside the weights may have")
            (folder / name).write_bytes(content)
        if len(self.names) > 1:
            listed = {name: self.names[place.buffer] for name, place in self._places.items()}
            index = {"metadata": {"total_size": self._payload}, "weight_map": listed}
            (folder / INDEX).write_text(json.dumps(index, indent=2))
        for name, header, size in zip(self.names, self.headers, self.sizes, strict=True):
            with (folder / name).open("xb") as file:
                file.write(header)
                os.posix_fallocate(file.fileno(), 0, size)
            pulse()

    def map(self, folder: Path) -> list[torch.Tensor]:
        buffers = []
        for name in self.names:
            with (folder / name).open("r+b") as file:
                buffers.append(torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8))
        return buffers


def flush(*paths: Path, pulse: Pulse = lambda: None) -> None:
    """Make files or folders outlast a power cut. A large file goes in parts, so that a slow disk shows progress."""
    for path in paths:
        size = path.stat().st_size
        if path.is_file() and size > _FLUSH_BYTES:
            with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
                for start in range(0, size, _FLUSH_BYTES):
                    mapped.flush(start, min(_FLUSH_BYTES, size - start))
                    pulse()
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
        pulse()
