"""The `quantization_config` for a model that is given by its folder or its hub id."""

from collections.abc import Sequence
from typing import Any

from fp8sync.adapters.checkpoint import CheckpointSource
from fp8sync.adapters.models import hub
from fp8sync.adapters.models.config import IgnoreList, ModelConfig
from fp8sync.adapters.models.fusion import module_of
from fp8sync.adapters.models.lookup import planned_specs
from fp8sync.adapters.models.quantization import quantization_config
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import TensorSpec


def quantization_config_of(model_dir: str, ignore: Sequence[str] = ()) -> dict[str, Any]:
    """The `quantization_config` for an engine of this model. `ignore` names more modules to keep unquantized."""
    location = hub.locate(model_dir)
    model = ModelConfig.read(location)
    if any(location.glob("*.safetensors")):  # their headers know every family, and each tensor's real storage
        specs = CheckpointSource(location).specs
        result = quantization_config(specs, [*ignore, *model.ignored.entries])
    else:
        specs = planned_specs(model)
        result = quantization_config(specs, ignore, as_stored=not any(spec.format.block for spec in specs))
        _pass_on_the_models_list(result["ignored_layers"], model)
    _require_matches(ignore, specs)
    if model.scale_fmt:
        result["scale_fmt"] = model.scale_fmt
    return result


def _pass_on_the_models_list(ignored: list[str], model: ModelConfig) -> None:
    """Add the plain names on the model's own ignore list to `ignored`.

    That list may name layers that the config does not describe, such as those of multi-token prediction.
    """
    known = set(ignored)
    for name in model.ignored.entries:
        is_pattern = "*" in name or ":" in name
        if name not in known and not is_pattern:
            ignored.append(name)


def _require_matches(entries: Sequence[str], specs: Sequence[TensorSpec]) -> None:
    """Raise for an `--ignore` that matches nothing, which is most likely a typing error."""
    modules = ["lm_head", *map(module_of, specs)]  # a tied head has no tensor
    for entry in entries:
        pattern = IgnoreList([entry])
        if not any(module in pattern for module in modules):
            example = modules[len(modules) // 2]
            raise InputError(f"--ignore {entry!r} matches no module of this model; their names are like {example}")
