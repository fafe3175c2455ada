"""Laying tensors out in safetensors files, which are then filled in place through memory maps."""

import json
import mmap
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import torch

from fp8sync.adapters.checkpoint.folder import INDEX, MAX_FILE_BYTES, MAX_FILES, is_side_file
from fp8sync.adapters.checkpoint.reader import CODES, MAX_HEADER_BYTES
from fp8sync.bridge.errors import RefusedError, SyncError
from fp8sync.bridge.formats import TensorSpec, round_up
from fp8sync.bridge.heartbeat import Pulse
from fp8sync.bridge.layout import Held

SHARD_BYTES = 5 * 10**9
_FLUSH_BYTES = 64 << 20
_LENGTH_BYTES = 8  # a file starts with the length of its JSON header
_DATA_ALIGNMENT = 64  # the header is padded with spaces, so that the tensors start at a multiple of this


def _into_shards(specs: Sequence[TensorSpec], shard_bytes: int) -> list[list[TensorSpec]]:
    """Fill one file after another. A tensor that is larger than `shard_bytes` gets a file of its own."""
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
    return shards


def _file_names(count: int) -> list[str]:
    if count == 1:
        return ["model.safetensors"]
    return [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]


def _header(entries: Mapping[str, object]) -> bytes:
    """All that comes before a file's tensors."""
    text = json.dumps(entries, separators=(",", ":")).encode()
    length = round_up(_LENGTH_BYTES + len(text), _DATA_ALIGNMENT) - _LENGTH_BYTES
    if length > MAX_HEADER_BYTES:
        raise RefusedError(f"a file's header would have {length:,} bytes; safetensors reads {MAX_HEADER_BYTES:,}")
    return length.to_bytes(_LENGTH_BYTES, "little") + text.ljust(length)


def _require_storable(files: Mapping[str, bytes]) -> None:
    if len(files) > MAX_FILES:
        raise RefusedError(f"the sender offers {len(files):,} files; the limit is {MAX_FILES}")
    if (size := sum(map(len, files.values()))) > MAX_FILE_BYTES:
        raise RefusedError(f"the files beside the weights have {size:,} bytes; the limit is {MAX_FILE_BYTES >> 20} MiB")
    for name in files:
        if not is_side_file(name):
            raise RefusedError(f"{name[:300]!r} is not a name that a file beside the weights may have")


class Blueprint:
    """The files of a checkpoint of `specs`. In `held`, a place's buffer is the index of its file."""

    def __init__(self, specs: Sequence[TensorSpec], shard_bytes: int = SHARD_BYTES) -> None:
        shards = _into_shards(specs, shard_bytes)
        self.specs = specs
        # By file.
        self.names = _file_names(len(shards))
        self.sizes: list[int] = []
        self.headers: list[bytes] = []

        self._starts: dict[str, tuple[int, int]] = {}  # the file and offset, by the name in the checkpoint
        self._payload = sum(spec.nbytes for spec in specs)
        for shard in shards:
            self._add_file(shard)
        self.held = self.hold(specs)

    def hold(self, specs: Sequence[TensorSpec]) -> list[Held]:
        """The places of some of the tensors."""
        held = []
        for spec in specs:
            held += Held.as_in_files(spec, [self._starts[each.name] for each in spec.file_tensors])
        return held

    def _add_file(self, specs: list[TensorSpec]) -> None:
        """Lay out the next file: its header, its size, and the place of each tensor."""
        # All weights and then all scales, which is the order that a stored version is known by.
        tensors = [spec.file_tensors[0] for spec in specs]
        tensors += [scales for spec in specs for scales in spec.file_tensors[1:]]
        # The format allows no gaps. With the widest types first, every element is aligned all the same.
        tensors.sort(key=lambda tensor: -tensor.torch_dtype.itemsize)

        entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
        after_header: dict[str, int] = {}
        end = 0
        for tensor in tensors:
            start = after_header[tensor.name] = end
            end = start + tensor.nbytes
            entries[tensor.name] = {"dtype": CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": (start, end)}
        header = _header(entries)
        for name, start in after_header.items():
            self._starts[name] = len(self.sizes), len(header) + start
        self.headers.append(header)
        self.sizes.append(len(header) + end)

    def require_room(self, folder: Path) -> None:
        needed = sum(self.sizes)
        free = shutil.disk_usage(folder).free
        if needed > free:
            raise SyncError(f"no space left in {folder}: {needed:,} bytes are needed and {free:,} are free")

    def create(self, folder: Path, files: Mapping[str, bytes], pulse: Pulse) -> None:
        """Write all but the tensors. Their space is reserved now: through a map, a full disk would kill the process."""
        _require_storable(files)
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
        if len(self.names) > 1:
            listed = {name: self.names[file] for name, (file, _) in self._starts.items()}
            index = {"metadata": {"total_size": self._payload}, "weight_map": listed}
            (folder / INDEX).write_text(json.dumps(index, indent=2))
        for name, header, size in zip(self.names, self.headers, self.sizes, strict=True):
            with (folder / name).open("xb") as file:
                file.write(header)
                os.posix_fallocate(file.fileno(), 0, size)
            pulse()

    def open_at(self, folder: Path, name: str) -> BinaryIO:
        """The file that holds the tensor `name`, at that tensor's first byte."""
        number, offset = self._starts[name]
        file = (folder / self.names[number]).open("rb")
        file.seek(offset)
        return file

    def map(self, folder: Path) -> list[torch.Tensor]:
        """The bytes of each file that `create` made, as the buffers of `held`."""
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
