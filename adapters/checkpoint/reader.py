"""Reading a checkpoint folder without loading it."""

import json
import mmap
import os
import re
import warnings
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from fp8sync.adapters.models.config import ModelConfig, read_json
from fp8sync.adapters.pairing import Stored, pair
from fp8sync.bridge.errors import InputError, some
from fp8sync.bridge.formats import DTYPES, TensorSpec, matrix
from fp8sync.bridge.interfaces import Source
from fp8sync.bridge.layout import Held, Layout, Place

INDEX = "model.safetensors.index.json"
MAX_FILES, MAX_FILE_BYTES = 256, 200 << 20  # of side files, and of all together
CODES = {
    "bfloat16": "BF16", "float16": "F16", "float32": "F32", "float64": "F64", "bool": "BOOL",
    "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "float8_e8m0fnu": "F8_E8M0", "float4": "F4",
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}  # fmt: skip
_NAMES = {code: name for name, code in CODES.items()}
_WEIGHTS = re.compile(r".*\.(safetensors|bin|pt|pth|ckpt|gguf|h5|msgpack|onnx|distcp|pkl)(\.index\.json)?", re.I)


def is_side_file(name: str) -> bool:
    """Whether a file of this name travels with the weights: a plain, visible name that is not itself weights."""
    plain = 0 < len(name.encode(errors="replace")) < 256 and name.isprintable() and not re.search(r"^\.|[/\\]", name)
    return plain and not _WEIGHTS.fullmatch(name)


def side_files(folder: str | os.PathLike[str] | None) -> dict[str, bytes]:
    """`config.json`, tokenizer files and the like. None if `folder` is not a local folder."""
    if not folder or not Path(folder).is_dir():
        return {}
    paths = [path for path in sorted(Path(folder).iterdir()) if is_side_file(path.name) and path.is_file()]
    if len(paths) > MAX_FILES or sum(path.stat().st_size for path in paths) > MAX_FILE_BYTES:
        raise InputError(f"{folder} has over {MAX_FILES} files or {MAX_FILE_BYTES >> 20} MiB beside its weights")
    return {path.name: path.read_bytes() for path in paths}


class _Location(NamedTuple):
    file: int
    offset: int
    stored: Stored


class CheckpointSource(Source):
    """The safetensors files in `folder`, mapped into memory. Making it names any that is missing or damaged."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        if not Path(folder).is_dir():
            raise InputError(f"{folder} is not a folder" if Path(folder).exists() else f"{folder} does not exist")
        self.folder = Path(folder).resolve()
        try:
            self._read_headers()
            self._files = side_files(self.folder)
        except OSError as error:
            raise InputError(f"cannot read {error.filename or folder}: {error.strerror or error}") from None
        if "config.json" in self._files:
            ModelConfig.read(self.folder)
        try:  # by name, so that versions share a plan however their files are cut
            self.specs: list[TensorSpec] = pair({name: at.stored for name, at in sorted(self._locations.items())})
        except InputError as error:
            raise InputError(f"{folder}: {error}") from None
        if not self.specs:
            raise InputError(f"{folder} holds no tensors")

    def _read_headers(self) -> None:
        listed = self._read_index()
        names = sorted(set(listed.values())) or sorted(p.name for p in self.folder.glob("[!.]*.safetensors"))
        if not names:
            raise InputError(f"{self.folder} has no .safetensors file")
        self._paths = [self.folder / name for name in names]
        self._locations: dict[str, _Location] = {}
        for number, path in enumerate(self._paths):
            _require_siblings(path, names)
            for name, location in _header(path, number).items():
                if name in self._locations:
                    raise InputError(f"{name} is in both {self._paths[self._locations[name].file]} and {path.name}")
                self._locations[name] = location
        if missing := [f"{name} (in {file})" for name, file in listed.items() if name not in self._locations]:
            raise InputError(f"{self.folder / INDEX} lists tensors that are missing: {some(missing)}")

    def _read_index(self) -> dict[str, str]:
        if not (self.folder / INDEX).exists():
            return {}
        listed = read_json(self.folder / INDEX).get("weight_map")
        if not isinstance(listed, dict) or not all(isinstance(f, str) and "/" not in f for f in listed.values()):
            raise InputError(f"{self.folder / INDEX} is damaged: it needs a weight_map of file names")
        return listed

    @cached_property
    def _layout(self) -> Layout:
        def place(name: str) -> Place:
            file, offset, (shape, dtype) = self._locations[name]
            return Place(file, offset, matrix(shape).cols * DTYPES[dtype].itemsize)

        held = [
            Held(spec, spec.box, place(spec.name), place(spec.name + spec.scale_suffix) if spec.format.block else None)
            for spec in self.specs
        ]
        paths = self._paths
        return Layout(held, lambda: [_map(path) for path in paths], torch.device("cpu"))

    def layout(self) -> Layout:
        return self._layout

    def files(self) -> Mapping[str, bytes]:
        return self._files


def _require_siblings(path: Path, names: list[str]) -> None:
    if not path.is_file():
        raise InputError(f"{path} is missing")
    if match := re.fullmatch(r"(.*-)(\d+)(-of-(\d+)\.safetensors)", path.name):
        found = [name for name in names if name.startswith(match[1]) and name.endswith(match[3])]
        if len(found) < int(match[4]) and not (path.parent / INDEX).exists():
            raise InputError(f"{path.parent} has {len(found)} of the {int(match[4])} files {match[1]}*{match[3]}")


def _header(path: Path, number: int) -> dict[str, _Location]:
    try:
        with safe_open(path, "np"):  # checks the offsets against the shapes and the file's length
            pass
    except SafetensorError as error:
        raise InputError(f"{path} is damaged or truncated: {error}") from None
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        entries = json.loads(file.read(length))
    entries.pop("__metadata__", None)
    return {
        name: _Location(
            number, 8 + length + e["data_offsets"][0], Stored(tuple(e["shape"]), _NAMES.get(e["dtype"], e["dtype"]))
        )
        for name, e in entries.items()
    }


def _map(path: Path) -> torch.Tensor:
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # torch warns of read-only memory
        return torch.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), dtype=torch.uint8)
