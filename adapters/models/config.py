"""Reading a Hugging Face `config.json`, in the spellings that people have."""

import copy
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fp8sync.adapters.models.choice import Choice
from fp8sync.adapters.models.declared import Declared, declared_by, lacks_its_layers
from fp8sync.adapters.models.ignore import IgnoreList
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import FP8, Format
from fp8sync.bridge.plan.catalog import MAX_TENSORS

MODELOPT_FILE = "hf_quant_config.json"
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


class ModelConfig:
    """The language model's settings, also where they are nested under `text_config`.

    `modelopt` is the content of `hf_quant_config.json`, which counts only where the config itself says too little.
    A release in a foreign scheme, such as INT4, is refused. If it `may_be_foreign`, it is described as unquantized:
    that is for callers who choose a format and never read its weights.
    """

    def __init__(
        self,
        raw: Mapping[str, Any],
        where: str = "the config",
        modelopt: Mapping[str, Any] | None = None,
        *,
        may_be_foreign: bool = False,
    ) -> None:
        self.raw = raw
        self.where = where
        nested = raw.get("text_config")
        self._text = {**raw, **nested} if isinstance(nested, dict) else raw
        self.model_type = str(self._text.get("model_type") or "")
        quantization = raw.get("quantization_config") or self.get("quantization_config")
        quantization = quantization or raw.get("compression_config") or {}
        if not isinstance(quantization, dict):
            raise InputError(f"{where}: quantization_config must be an object")
        if modelopt and lacks_its_layers(quantization):
            quantization = {**modelopt, "quant_method": "modelopt"}
            where = f"{where} with its {MODELOPT_FILE}"
        self.declared: Declared | None = None
        if quantization:
            self.declared = declared_by(quantization, where, self.get("expert_dtype"), may_be_foreign=may_be_foreign)
        self.is_foreign = bool(quantization) and self.declared is None
        self.scale_fmt = quantization.get("scale_fmt")
        self.ignored = self.declared.ignored if self.declared else IgnoreList()
        self.choice = Choice()

    @classmethod
    def read(cls, location: str | os.PathLike[str], *, may_be_foreign: bool = False) -> "ModelConfig":
        """Read the config at `location`, which is a model's folder or its `config.json`."""
        path = Path(location) if Path(location).is_file() else Path(location, "config.json")
        beside = path.with_name(MODELOPT_FILE)
        modelopt = read_json(beside) if beside.is_file() else None
        return cls(read_json(path), str(path), modelopt, may_be_foreign=may_be_foreign)

    def choosing(self, choice: Choice) -> "ModelConfig":
        """The same model, with the user's choice of format over its own."""
        chosen = copy.copy(self)
        chosen.choice = choice
        return chosen

    def format_of(self, module: str, *, is_expert: bool) -> Format | None:
        """The format that is asked for a linear layer, whether or not vLLM can run it so. None for unquantized."""
        own = self.declared.format_of(module, is_expert=is_expert) if self.declared else FP8
        return self.choice.over(own, is_expert=is_expert)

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
