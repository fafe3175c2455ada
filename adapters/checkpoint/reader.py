"""Reading a checkpoint folder without loading it."""

import contextlib
import functools
import json
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from fp8sync.adapters.checkpoint.folder import CONFIG, INDEX, WeightFiles, side_files, weight_files
from fp8sync.adapters.checkpoint.mixtures import Save, Written, require_one_save, require_one_step
from fp8sync.adapters.models.config import ModelConfig
from fp8sync.adapters.schemes import Stored, pair
from fp8sync.bridge.errors import InputError, some
from fp8sync.bridge.formats import TensorSpec
from fp8sync.bridge.interfaces import Source
from fp8sync.bridge.layout import Held, Layout
from fp8sync.transport.mapped import map_file

CODES = {
    "bfloat16": "BF16", "float16": "F16", "float32": "F32", "float64": "F64", "bool": "BOOL",
    "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "float8_e8m0fnu": "F8_E8M0", "float4": "F4",
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}  # fmt: skip
_NAMES = {code: name for name, code in CODES.items()}
_LENGTH_BYTES = 8  # a file starts with the length of its header
_LFS_POINTER = b"version "
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit


class CheckpointSource(Source):
    """The safetensors files that transformers would load from `folder`, mapped into memory while a sync lasts.

    Making it names any file that is missing, damaged or of another save. Each sync reads the folder as it is then, so
    it can be saved again in between. `compute_dtype` is the type that weights are rounded to before quantizing.
    """

    side_patterns: tuple[str, ...] = ("*",)  # of the files that go with the weights

    def __init__(self, folder: str | os.PathLike[str], *, compute_dtype: torch.dtype | None = None) -> None:
        self.compute_dtype = compute_dtype
        self._path = Path(folder).absolute()
        self._saved = _Saved(_survey(self._path))
        self.files()

    @property
    def folder(self) -> Path:
        """Where the checkpoint was last found, behind any links."""
        return self._saved.survey.folder

    @property
    def specs(self) -> list[TensorSpec]:
        return self._current().specs

    def layout(self) -> Layout:
        return self._current().layout

    def files(self) -> Mapping[str, bytes]:
        folder = self._current().survey.folder
        with _naming_the_file(folder):
            return side_files(folder, self.side_patterns)

    def _current(self) -> "_Saved":
        survey = _survey(self._path)
        if survey != self._saved.survey or self._saved.lost:
            self._saved = _Saved(survey, self._saved.survey.save)
        return self._saved


class _Survey(NamedTuple):
    """All that changes when a folder is saved again. Clocks tick too slowly to show every write, hence the headers."""

    folder: Path
    files: WeightFiles
    save: Save
    heads: list[bytes]  # of each shard, all that comes before its tensors
    config: bytes | None


class _Location(NamedTuple):
    file: int
    offset: int
    stored: Stored


class _Saved:
    """The folder as it was saved once."""

    def __init__(self, survey: _Survey, earlier: Save | None = None) -> None:
        self.survey = survey
        self.lost: set[str] = set()  # the files whose maps have given zeros for a page that was gone
        folder = survey.folder
        for shard, head in zip(survey.save.shards, survey.heads, strict=True):
            _require_sound(shard, head)
        if survey.config is not None:
            ModelConfig.read(folder)  # refuses other quantization schemes
        self.require_unchanged()  # so the config in the survey is the one that was just checked
        self._locations = _locate(survey)
        require_one_save(survey.save, earlier)
        try:  # by name, so that versions share a plan however their files are cut
            self.specs = pair({name: at.stored for name, at in sorted(self._locations.items())})
        except InputError as error:
            raise InputError(f"{folder}: {error}") from None
        if not self.specs:
            raise InputError(f"{folder} holds no tensors")

    def require_unchanged(self) -> None:
        folder = self.survey.folder
        if _survey(folder) != self.survey:
            raise InputError(f"{folder} changed while it was being read: sync again once it is saved")
        if self.lost:
            raise InputError(f"the file system failed to give {some(sorted(self.lost))} in {folder}")

    @functools.cached_property
    def layout(self) -> Layout:
        held = []
        for spec in self.specs:
            locations = [self._locations[each.name] for each in spec.file_tensors]
            held += Held.as_in_files(spec, [(at.file, at.offset) for at in locations])
        return _FolderLayout(held, self)

    def map(self) -> list[torch.Tensor]:
        """New maps for each sync: one that was kept would keep a replaced file on the disk."""
        try:
            with _naming_the_file(self.survey.folder):
                buffers = [_map(path, self.lost) for path in self.survey.files.paths]
        finally:  # the maps are of the files that the layout describes; a change also explains a failure best
            self.require_unchanged()
        return buffers


class _FolderLayout(Layout):
    """Unlike a trainer's memory, files can be written by another process in the middle of a sync."""

    def __init__(self, held: list[Held], saved: _Saved) -> None:
        super().__init__(held, saved.map, torch.device("cpu"))
        self._saved = saved

    def require_unchanged(self) -> None:
        self._saved.require_unchanged()


@contextlib.contextmanager
def _naming_the_file(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {error.filename or folder}: {error.strerror or error}") from None


def _survey(location: Path) -> _Survey:
    if not location.is_dir():
        raise InputError(f"{location} is not a folder" if location.exists() else f"{location} does not exist")
    folder = location.resolve()  # once, as the link may be swapped at any time
    with _naming_the_file(folder):
        files = weight_files(folder)
        config = (folder / CONFIG).read_bytes() if (folder / CONFIG).is_file() else None
        shards = [_written(path) for path in files.paths]
        save = Save(shards, _written(files.index_path) if files.index_path else None)
        return _Survey(folder, files, save, [_head(path) for path in files.paths], config)


def _written(path: Path) -> Written:
    with path.open("rb") as file:  # on NFS, only opening is sure to ask the server
        status = os.fstat(file.fileno())
    return Written(path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        prefix = file.read(_LENGTH_BYTES)
        length = int.from_bytes(prefix, "little")
        return prefix + file.read(length if length <= MAX_HEADER_BYTES else 0)


def _require_sound(shard: Written, head: bytes) -> None:
    """Have safetensors check the offsets against the shapes and the file's length.

    It maps the file that it is given, and would die if that were cut short meanwhile. So it gets a hollow copy.
    """
    if head.startswith(_LFS_POINTER):
        raise InputError(f"{shard.path} is a Git LFS pointer, not the weights: run `git lfs pull`")
    with open(os.memfd_create("header"), "wb") as hollow:
        hollow.write(head)
        hollow.truncate(shard.size)
        try:
            with safe_open(f"/proc/self/fd/{hollow.fileno()}", "np"):
                pass
        except SafetensorError as error:
            raise InputError(f"{shard.path} is damaged or truncated: {error}") from None


def _locate(survey: _Survey) -> dict[str, _Location]:
    """Where each tensor lies."""
    paths = survey.files.paths
    locations: dict[str, _Location] = {}
    metadata = {}
    for number, head in enumerate(survey.heads):
        entries = json.loads(head[_LENGTH_BYTES:])
        metadata[paths[number]] = entries.pop("__metadata__", None) or {}
        for name, entry in entries.items():
            if name in locations:
                raise InputError(f"{name} is in both {paths[locations[name].file]} and {paths[number].name}")
            offset = len(head) + entry["data_offsets"][0]
            stored = Stored(tuple(entry["shape"]), _NAMES.get(entry["dtype"], entry["dtype"]))
            locations[name] = _Location(number, offset, stored)
    if missing := [f"{name} (in {file})" for name, file in survey.files.listed.items() if name not in locations]:
        raise InputError(f"{survey.folder / INDEX} lists tensors that are missing: {some(missing)}")
    require_one_step(metadata)
    return locations


def _map(path: Path, lost: set[str]) -> torch.Tensor:
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # torch warns of read-only memory
        return torch.frombuffer(map_file(file, functools.partial(lost.add, path.name)), dtype=torch.uint8)
