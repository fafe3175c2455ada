"""The `quantization_config` for a model that is given by its folder or its hub id."""

from collections.abc import Sequence
from typing import Any

from fp8sync.adapters.checkpoint import CheckpointSource
from fp8sync.adapters.models import hub
from fp8sync.adapters.models.assumed import planned_formats
from fp8sync.adapters.models.choice import Choice
from fp8sync.adapters.models.config import ModelConfig
from fp8sync.adapters.models.coverage import NOTHING, coverage
from fp8sync.adapters.models.ignore import is_pattern
from fp8sync.adapters.models.quantization import require_matches, served_layers
from fp8sync.adapters.preview.lookup import planned_specs
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import TensorSpec


def quantization_config_of(
    model_dir: str,
    ignore: Sequence[str] = (),
    *,
    format: str | None = None,
    only: str | None = None,
    for_old_vllm: bool = False,
) -> dict[str, Any]:
    """The `quantization_config` for an engine of this model. `ignore` names more modules to keep unquantized.

    With no `format`, a model that is quantized in another way than blockwise FP8 keeps its own config.
    `for_old_vllm` chooses spellings that vLLM 0.24 takes.
    """
    config, _ = config_and_coverage(model_dir, ignore, Choice.of(format, only), for_old_vllm=for_old_vllm)
    return config


def config_and_coverage(
    model_dir: str, ignore: Sequence[str], choice: Choice, *, for_old_vllm: bool
) -> tuple[dict[str, Any], str]:
    """That config, and a line on how much of the model it quantizes."""
    location = hub.locate(model_dir)
    model = ModelConfig.read(location, may_be_foreign=choice.format is not None)
    if choice.is_unquantized:
        return {}, NOTHING
    own = model.declared if model.declared and not model.declared.is_blockwise else None
    unseen: list[str] = []
    if any(location.glob("*.safetensors")) and not model.is_foreign:  # their headers know every family and storage
        specs = CheckpointSource(location).specs
        if own and not _is_quantized(specs):
            specs = planned_formats(specs, model).specs
    else:
        specs = planned_specs(model if model.declared else model.choosing(choice))
        # The model's own list may name layers that its config does not describe, such as those of MTP.
        unseen = [name for name in model.ignored.entries if not is_pattern(name)]
    require_matches(ignore, specs)
    if own and not _is_quantized(specs):
        raise InputError(f"the quantization_config of {model.where} quantizes no layer that vLLM can run so")
    if own and choice.format is None:
        layers = served_layers(specs, ignore, choice, trusts_storage=True)
        return layers.added_to(own), coverage(specs, layers)
    layers = served_layers(specs, [*ignore, *model.ignored.entries], choice, for_old_vllm=for_old_vllm)
    result = layers.config(unseen)
    if model.scale_fmt and "weight_block_size" in result:
        result["scale_fmt"] = model.scale_fmt
    return result, coverage(specs, layers)


def _is_quantized(specs: Sequence[TensorSpec]) -> bool:
    return any(spec.format.block for spec in specs)
