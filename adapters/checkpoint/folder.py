"""Which files of a checkpoint folder count: the weights that transformers would load, and the files beside them."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fp8sync.adapters.models.config import read_json
from fp8sync.bridge.errors import InputError, some

CONFIG = "config.json"
SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
TEMPLATES = "additional_chat_templates"  # the one subfolder that travels with the weights
MAX_FILES = 256  # beside the weights
MAX_FILE_BYTES = 200 << 20  # of all those together

_WEIGHTS = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|gguf|h5|msgpack|onnx|onnx_data|distcp|pkl|ot|tflite|nemo)(\.index\.json)?", re.I
)
_SHARD = re.compile(r"(?P<stem>.*)-\d+-of-(?P<count>\d+)\.safetensors")
_OTHER_MODEL = re.compile(r"adapter|consolidated|.*\..*\.safetensors$")  # the last is a variant, as in model.fp16.*
_PICKLED = ("pytorch_model.bin", "pytorch_model.bin.index.json")


class WeightFiles(NamedTuple):
    paths: list[Path]
    listed: dict[str, str]  # the file of each tensor, if there is an index
    index_path: Path | None = None


def is_side_file(name: str) -> bool:
    """Whether a file of this name travels with the weights: a plain, visible name that is not itself weights."""
    if name.endswith(".jinja"):
        name = name.removeprefix(f"{TEMPLATES}/")
    plain = 0 < len(name.encode(errors="replace")) < 256 and name.isprintable() and not re.search(r"^\.|[/\\]", name)
    return plain and name != TEMPLATES and not _WEIGHTS.fullmatch(name)


def side_paths(folder: Path, patterns: Sequence[str] = ("*",)) -> list[Path]:
    """`config.json`, tokenizer files and the like, as far as they match one of the glob `patterns`."""
    paths = [*folder.iterdir(), *(folder / TEMPLATES).glob("*.jinja")]
    paths = [path for path in paths if is_side_file(path.name) and any(map(path.match, patterns))]
    _refuse_dangling(paths)
    return sorted(path for path in paths if path.is_file())


def side_files(folder: Path, patterns: Sequence[str] = ("*",)) -> dict[str, bytes]:
    """The contents of the `side_paths`, by their names within `folder`."""
    sizes = {path: path.stat().st_size for path in side_paths(folder, patterns)}
    if len(sizes) > MAX_FILES or sum(sizes.values()) > MAX_FILE_BYTES:
        largest = [path.name for path in sorted(sizes, key=sizes.__getitem__, reverse=True)]
        raise InputError(
            f"{folder} has over {MAX_FILES} files or {MAX_FILE_BYTES >> 20} MiB beside its weights. "
            f"Move away what is no part of the model; the largest are {some(largest, 3)}"
        )
    return {str(path.relative_to(folder)): path.read_bytes() for path in sizes}


def weight_files(folder: Path) -> WeightFiles:
    """In transformers' order: the file that the config names, `model.safetensors`, then the index."""
    _refuse_adapter(folder)
    _refuse_dangling([folder / CONFIG])
    for name in filter(None, (_named_in_config(folder), SINGLE, INDEX)):
        path = folder / name
        _refuse_dangling([path])
        if not path.is_file():
            continue
        if name.endswith(".index.json"):
            return _indexed(path)
        if name == SINGLE:
            _refuse_later_shards(folder)
        return WeightFiles([path], {})
    return WeightFiles(_unlisted(folder), {})


def _refuse_dangling(paths: list[Path]) -> None:
    if dangling := [f"{path} -> {os.readlink(path)}" for path in paths if path.is_symlink() and not path.exists()]:
        raise InputError(f"missing behind a link: {some(dangling)}")


def _refuse_adapter(folder: Path) -> None:
    adapters = sorted(path.name for path in folder.glob("adapter_model.*"))
    if adapters and os.path.lexists(folder / "adapter_config.json"):
        raise InputError(
            f"{folder} holds an adapter (adapter_config.json, {some(adapters)}), which transformers would apply: "
            "merge it into the weights, as `fp8sync export` does, or move it away"
        )


def _named_in_config(folder: Path) -> str | None:
    name = read_json(folder / CONFIG).get("transformers_weights") if (folder / CONFIG).is_file() else None
    if name is not None and not re.fullmatch(r"[^/]+\.safetensors(\.index\.json)?", str(name)):
        raise InputError(f"{folder / CONFIG}: transformers_weights must name a safetensors file beside it: {name!r}")
    return name


def _indexed(index: Path) -> WeightFiles:
    listed = read_json(index).get("weight_map")
    if not isinstance(listed, dict) or not all(isinstance(name, str) and "/" not in name for name in listed.values()):
        raise InputError(f"{index} is damaged: it needs a weight_map of file names")
    paths = [index.parent / name for name in sorted(set(listed.values()))]
    _refuse_dangling(paths)
    for path in paths:
        if not path.is_file():
            raise InputError(f"{path} is missing")
    return WeightFiles(paths, listed, index)


def _refuse_later_shards(folder: Path) -> None:
    """Saving in shards leaves an earlier `model.safetensors` in place, and transformers would go on loading that."""
    saved = (folder / SINGLE).stat().st_mtime_ns
    later = sorted(path.name for path in folder.glob("model-*-of-*.safetensors") if path.lstat().st_mtime_ns > saved)
    if later and (folder / INDEX).exists():
        raise InputError(
            f"{folder} holds two checkpoints: {SINGLE}, which transformers would load, "
            f"and the newer {some(later, 2)} with {INDEX}. Remove the stale one"
        )


def _unlisted(folder: Path) -> list[Path]:
    """With no index, the files must plainly be one model: a single file, or one whole series of shards."""
    paths = sorted(folder.glob("[!.]*.safetensors"))
    names = [path.name for path in paths]
    if not paths:
        raise InputError(f"{folder} has no .safetensors file")
    _refuse_dangling(paths)
    shards = [match for name in names if (match := _SHARD.fullmatch(name))]
    one_series = len(shards) == len(names) and len({shard.group("stem", "count") for shard in shards}) == 1
    rivals = [name for name in _PICKLED if (folder / name).exists()]
    if rivals or any(map(_OTHER_MODEL.match, names)) or not (one_series or len(names) == 1):
        raise InputError(
            f"{folder} has neither {SINGLE} nor {INDEX} to tell which of these are the model: {some(names + rivals)}"
        )
    if shards and len(shards) != (count := int(shards[0]["count"])):
        raise InputError(f"{folder} has {len(shards)} of the {count} files {shards[0]['stem']}-*.safetensors")
    return paths
