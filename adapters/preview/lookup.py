"""What is known of a model from its config: from the table of families where it has one, else from transformers."""

import logging

from fp8sync.adapters.models import families
from fp8sync.adapters.models.assumed import assume, planned_formats
from fp8sync.adapters.models.config import ModelConfig
from fp8sync.adapters.models.sharding import Model
from fp8sync.adapters.preview import meta
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import BF16, TensorSpec

log = logging.getLogger("fp8sync")
_EXTRA = "pip install 'fp8sync[transformers]'"


def sharded_model(config: ModelConfig) -> Model:
    """The language model's parameters, and how they are cut."""
    table_has_its_names = not config.is_wrapper or _is_qwen3_vl(config)
    if families.knows(config) and (table_has_its_names or not meta.can_build(config)):
        return families.describe(config)
    return assume(_specs_from_transformers(config), config)


def planned_specs(config: ModelConfig) -> list[TensorSpec]:
    """The model's tensors, towers included, in the formats that the config asks for."""
    if families.knows(config) and (not config.is_wrapper or not meta.can_build(config)):
        return families.describe(config).specs + _tower(config)
    return planned_formats(_specs_from_transformers(config), config).specs


def _specs_from_transformers(config: ModelConfig) -> list[TensorSpec]:
    if meta.can_build(config):
        return meta.checkpoint_specs(config)
    unknown = f"unknown model family {config.raw.get('model_type') or config.model_type or None!r}"
    if meta.is_installed():
        raise InputError(
            f"{unknown}: the installed transformers does not have it, and fp8sync runs no code that comes with a model"
        )
    raise InputError(f"{unknown}: for all that transformers can build, {_EXTRA}. Built in: {', '.join(families.KNOWN)}")


def _is_qwen3_vl(config: ModelConfig) -> bool:
    return config.model_type.startswith("qwen3_vl")


def _tower(config: ModelConfig) -> list[TensorSpec]:
    """Without transformers, only the names of Qwen3-VL's linear layers are known. Their shapes do not matter."""
    vision = config.raw.get("vision_config")
    if not isinstance(vision, dict):
        return []
    if not _is_qwen3_vl(config):
        log.warning("the vision tower is not on the ignore list: use a folder that has the weights, or %s", _EXTRA)
        return []
    blocks = [f"blocks.{block}" for block in range(ModelConfig(vision).count("depth", default=27))]
    stacked = range(len(vision.get("deepstack_visual_indexes", (8, 16, 24))))
    mlps = [*(f"{block}.mlp" for block in blocks), "merger", *(f"deepstack_merger_list.{index}" for index in stacked)]
    modules = [f"{block}.attn.{part}" for block in blocks for part in ("qkv", "proj")]
    modules += [f"{mlp}.{part}" for mlp in mlps for part in ("linear_fc1", "linear_fc2")]
    return [TensorSpec(f"model.visual.{module}.weight", (0, 0), BF16) for module in modules]
