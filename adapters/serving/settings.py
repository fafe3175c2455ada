"""The changes to a model's config that each engine's settings are built around."""

import os
from collections.abc import Sequence
from typing import Any

from fp8sync.adapters.checkpoint import CheckpointSource
from fp8sync.adapters.models import hub
from fp8sync.adapters.models.config import ModelConfig
from fp8sync.adapters.models.deepseek_v4 import FP8_EXPERTS, has_expert_dtype, is_deepseek_v4
from fp8sync.adapters.models.quantization import quantization_config
from fp8sync.adapters.preview.engine_config import quantization_config_of
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import TensorSpec
from fp8sync.bridge.interfaces import Source
from fp8sync.bridge.sender.assembly import gather_specs

KEY = "quantization_config"

Model = str | os.PathLike[str] | Source | Sequence[TensorSpec]


def overrides_for(model: Model, ignore: Sequence[str], **choices: Any) -> dict[str, Any]:
    """The changes to the config of a folder, a hub id or a source. `choices` are as for `quantization_config`."""
    if isinstance(model, CheckpointSource):  # its config tells what its tensors do not, such as calibrated activations
        model = model.folder if (model.folder / "config.json").is_file() else model
    if not isinstance(model, os.PathLike | Source | Sequence):
        raise InputError(f"{type(model).__name__} is no folder, hub id or source: wrap a model in ModuleSource")
    if isinstance(model, str | os.PathLike):
        return overrides_with(os.fspath(model), quantization_config_of(os.fspath(model), ignore, **choices))
    specs = gather_specs(model) if isinstance(model, Source) else model
    return {KEY: quantization_config(specs, ignore, **choices) or None} | (FP8_EXPERTS if is_deepseek_v4(specs) else {})


def overrides_with(model: str, quantization: dict[str, Any]) -> dict[str, Any]:
    """The changes that give a folder or a hub id this `quantization_config`, and no other. An empty one is BF16."""
    config = ModelConfig.read(hub.locate(model), may_be_foreign=True)
    overrides: dict[str, Any] = {KEY: quantization or None}
    if config.raw.get("compression_config"):  # an older name, to which SGLang turns
        overrides["compression_config"] = None
    if config.is_wrapper and config.raw["text_config"].get(KEY):  # vLLM turns to it if the outer one is empty
        overrides["text_config"] = {KEY: None}
    return overrides | FP8_EXPERTS if has_expert_dtype(config.raw) else overrides
