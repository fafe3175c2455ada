"""Reading a Hugging Face `config.json`, in the spellings that people have."""

import fnmatch
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fp8sync.adapters.models.fusion import FUSED_INTO
from fp8sync.adapters.schemes import unsupported
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import BLOCK
from fp8sync.bridge.plan.catalog import MAX_TENSORS

_IGNORE_KEYS = ("ignored_layers", "modules_to_not_convert", "ignore")
_TENSORS_PER_EXPERT = 3  # gate, up and down
_COUNT_LIMIT = 1 << 31


class _Limit(NamedTuple):
    keys: re.Pattern[str]  # the settings that it applies to
    most: int


# Describing a model takes time and memory for each of these, so sizes far beyond any real model's are refused.
_LIMITS = {
    "heads": _Limit(re.compile(r"(^|_)(n|num)_(\w+_)?heads?$"), 2048),
    "layers": _Limit(re.compile(r"(^|_)(n|num)_(\w+_)?layers?$|^depth$|^(en|de)coder_layers$"), 1024),
    "experts": _Limit(re.compile(r"(^|_)(n|num)_(\w+_)?experts$"), 1 << 16),
}


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file. Any failure is an `InputError` that names the file."""
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object")
    return value


class IgnoreList:
    """Modules that stay unquantized. An entry is a module, its parent, its last parts, a glob, or `re:` and a regex."""

    def __init__(self, entries: Iterable[str] = ()) -> None:
        self.entries = list(entries)
        self._plain = {entry.removesuffix(".weight").rstrip(".") for entry in self.entries}
        self._last_parts = {entry.rpartition(".")[2] for entry in self._plain}
        patterns = [entry.removeprefix("re:") for entry in self.entries if entry.startswith("re:")]
        patterns += [fnmatch.translate(entry) for entry in self.entries if "*" in entry and not entry.startswith("re:")]
        try:
            self._patterns = [re.compile(pattern) for pattern in patterns]
        except re.error as error:
            raise InputError(f"the ignore list's pattern {error.pattern!r} is invalid: {error}") from None

    def __contains__(self, module: str) -> bool:
        if not self.entries:
            return False
        last = module.rpartition(".")[2]
        names = [module]
        if last in FUSED_INTO:
            # The list may name the fused layer that this module is a part of.
            names.append(module.removesuffix(last) + FUSED_INTO[last])
        return any(self._is_named(name) or any(pattern.match(name) for pattern in self._patterns) for name in names)

    def _is_named(self, module: str) -> bool:
        """Whether a plain entry is a run of the parts of the module's name."""
        parts = module.split(".")
        return any(
            ".".join(parts[start:stop]) in self._plain
            for stop, part in enumerate(parts, 1)
            if part in self._last_parts
            for start in range(stop)
        )


class ModelConfig:
    """The language model's settings, also where they are nested under `text_config`."""

    def __init__(self, raw: Mapping[str, Any], where: str = "the config") -> None:
        self.raw = raw
        self.where = where
        nested = raw.get("text_config")
        self._text = {**raw, **nested} if isinstance(nested, dict) else raw
        self.model_type = str(self._text.get("model_type") or "")
        quantization = raw.get("quantization_config") or self._text.get("quantization_config") or {}
        if not isinstance(quantization, dict):
            raise InputError(f"{where}: quantization_config must be an object")
        # DeepSeek-V4 names its experts' format beside the quantization_config, not in it.
        if quantization and (scheme := _foreign_scheme({"expert_dtype": self.get("expert_dtype")} | quantization)):
            raise unsupported(f"the model of {where}", scheme)
        self.scale_fmt = quantization.get("scale_fmt")
        lists = [quantization.get(key) or [] for key in _IGNORE_KEYS]
        if not all(isinstance(names, list) and all(isinstance(name, str) for name in names) for names in lists):
            raise InputError(f"{where}: the ignore list must be a list of module names")
        without_repeats = dict.fromkeys(name for names in lists for name in names)
        self.ignored = IgnoreList(without_repeats)

    @classmethod
    def read(cls, location: str | os.PathLike[str]) -> "ModelConfig":
        """Read the config at `location`, which is a model's folder or its `config.json`."""
        path = Path(location) if Path(location).is_file() else Path(location, "config.json")
        return cls(read_json(path), str(path))

    @property
    def is_wrapper(self) -> bool:
        """Whether the language model is one part of a larger model, whose tensors have other names."""
        return isinstance(self.raw.get("text_config"), dict)

    def require_modest_sizes(self) -> None:
        """Raises for a model with too many heads, layers or experts to describe."""
        most = dict.fromkeys(_LIMITS, 0)
        for key, value in _numbers(self.raw):
            for what, (pattern, limit) in _LIMITS.items():
                if not pattern.search(key):
                    continue
                if value > limit:
                    raise InputError(f"{self.where}: {key} is {value:,}, which is over the limit of {limit:,} {what}")
                most[what] = max(most[what], int(value))
        if most["layers"] * _TENSORS_PER_EXPERT * most["experts"] > MAX_TENSORS:
            sizes = f"{most['layers']:,} layers of {most['experts']:,} experts"
            raise InputError(f"{self.where}: {sizes} are over the limit of {MAX_TENSORS:,} tensors")

    def get(self, key: str, default: Any = None) -> Any:
        """A setting, or `default` if it is missing or null."""
        value = self._text.get(key)
        return default if value is None else value

    def count(self, *keys: str, default: int | None = None, least: int = 1) -> int:
        """The value of the first of `keys` that is set. It must be a whole number, from `least` up."""
        key = next((key for key in keys if self.get(key) is not None), keys[0])
        value = self.get(key, default)
        if value is None:
            raise InputError(f"{self.where} has no {key}")
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if not (is_number and least <= value < _COUNT_LIMIT and value % 1 == 0):
            raise InputError(f"{self.where}: {key} must be a whole number from {least} up, not {value!r}")
        return int(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            raise InputError(f"{self.where}: {key} must be true or false, not {value!r}")
        return bool(value)


def _numbers(settings: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    """The positive numbers among the settings, nested ones too."""
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _numbers(value)
        elif isinstance(value, int | float) and value > 0:
            yield str(key), value


def _foreign_scheme(quantization: dict[str, Any]) -> str | None:
    """The name of the scheme, unless it is E4M3 in 128x128 blocks."""
    method = str(quantization.get("quant_method", "")).lower()
    if method == "compressed-tensors":
        groups = quantization.get("config_groups")
        schemes = [_compressed_scheme(group) for group in groups.values()] if isinstance(groups, dict) else []
        if not schemes:
            return "compressed-tensors with no config_groups"
        return next((scheme for scheme in schemes if scheme), None)
    if method != "fp8":
        algorithm = str(quantization.get("quant_algo") or method or "an unnamed quant_method")
        return algorithm.upper() if "fp" in algorithm.lower() else algorithm
    if "e5m2" in str(quantization.get("fmt")).lower():
        return "E5M2"
    if "fp4" in str(quantization.get("store_dtype") or quantization.get("expert_dtype")).lower():
        return "MXFP4"
    return _block_scheme(quantization.get("weight_block_size"))


def _compressed_scheme(group: object) -> str | None:
    """Like `_foreign_scheme`, for one of compressed-tensors' `config_groups`."""
    weights = group.get("weights") if isinstance(group, dict) else None
    if not isinstance(weights, dict):
        return "compressed-tensors with no weight scheme"
    kind = weights.get("type")
    bits = weights.get("num_bits")
    size = weights.get("group_size")
    if (kind, bits) == ("float", 4):
        return "MXFP4" if size == 32 else "NVFP4"
    if (kind, bits) != ("float", 8):
        return f"{kind}{bits}"
    if weights.get("strategy") == "channel":
        return "per-channel FP8"
    return _block_scheme([1, size] if size else weights.get("block_structure"))


def _block_scheme(block: object) -> str | None:
    """Like `_foreign_scheme`, for E4M3 with this block shape."""
    if block is None:
        return "per-tensor FP8"
    if block == [BLOCK, BLOCK]:  # also if written as 128.0
        return None
    sizes = "x".join(map(str, block)) if isinstance(block, list) else str(block)
    if sizes == f"{BLOCK}x{BLOCK}":
        return None
    return "MXFP8" if sizes == "1x32" else f"FP8 in {sizes} blocks"
