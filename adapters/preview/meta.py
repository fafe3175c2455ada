"""The tensors of any model that transformers knows, from its config alone: the model is built on the meta device."""

import importlib.util
import json
import tempfile
from pathlib import Path
from typing import Any

import torch

from fp8sync.adapters.models.config import ModelConfig
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import TensorSpec

# These would have transformers fetch code or kernels, or look for a quantizer.
_LEFT_OUT = ("auto_map", "quantization_config", "attn_implementation", "experts_implementation")


def is_installed() -> bool:
    return importlib.util.find_spec("transformers") is not None


def can_build(config: ModelConfig) -> bool:
    """Whether transformers is installed, and has code of its own for this model."""
    if not is_installed():
        return False
    import transformers

    return str(config.raw.get("model_type")) in transformers.CONFIG_MAPPING


def checkpoint_specs(config: ModelConfig) -> list[TensorSpec]:
    """What `save_pretrained` would write for this model in BF16. Needs `can_build`."""
    from fp8sync.adapters.transformers import saved_specs

    config.require_modest_sizes()
    try:
        model = _build(_plain_settings(config.raw))
    except InputError:
        raise
    except Exception as error:  # each model checks its settings in its own way
        reason = f"{type(error).__name__}: {' '.join(str(error).split())}"
        raise InputError(f"transformers cannot build the model of {config.where}: {reason}") from error
    return saved_specs(model)


def _plain_settings(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    return {key: _plain_settings(value) for key, value in settings.items() if str(key).lstrip("_") not in _LEFT_OUT}


def _build(settings: dict[str, Any]) -> torch.nn.Module:
    import transformers

    # Only reading a folder decodes all that transformers writes, such as its spelling of infinity.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(settings))
        parsed = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    with torch.device("meta"):
        return _model_class(parsed)._from_config(parsed, dtype=torch.bfloat16, attn_implementation="eager")


def _model_class(parsed: Any) -> Any:
    """The class that the config names or, if transformers has none of that name, the one that generates text."""
    import transformers

    for name in parsed.architectures or ():
        named = getattr(transformers, name, None)
        if getattr(named, "config_class", None) is type(parsed):
            return named
    for mapping in (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        if type(parsed) in mapping:
            return mapping[type(parsed)]
    raise InputError(f"{parsed.model_type} has no class that generates text, and `architectures` names no other")
