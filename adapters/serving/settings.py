"""The `quantization_config` that each engine's settings are built around."""

import os
from collections.abc import Sequence
from typing import Any

from fp8sync.adapters.checkpoint import CheckpointSource
from fp8sync.adapters.models.quantization import quantization_config
from fp8sync.adapters.preview.engine_config import quantization_config_of
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import TensorSpec
from fp8sync.bridge.interfaces import Source

Model = str | os.PathLike[str] | Source | Sequence[TensorSpec]


def quantization_for(model: Model, ignore: Sequence[str], **choices: Any) -> dict[str, Any]:
    """`model` is a folder, a hub id or a source. `choices` are as for `quantization_config`."""
    if isinstance(model, CheckpointSource):  # its config tells what its tensors do not, such as calibrated activations
        model = model.folder if (model.folder / "config.json").is_file() else model
    if not isinstance(model, os.PathLike | Source | Sequence):
        raise InputError(f"{type(model).__name__} is no folder, hub id or source: wrap a model in ModuleSource")
    if isinstance(model, str | os.PathLike):
        return quantization_config_of(os.fspath(model), ignore, **choices)
    return quantization_config(model, ignore, **choices)
