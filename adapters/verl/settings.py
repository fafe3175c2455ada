"""The `quantization_config` of verl's rollout servers, whichever engine they run."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from fp8sync.adapters.checkpoint.grid import was_quantized
from fp8sync.adapters.verl import BACKEND

_EVERY_LAYER = "re:.*"
_ATTENTION = r"re:.*(attn|attention)\."
_IN_ATTENTION = {"q_proj", "k_proj", "v_proj", "qkv_proj", "o_proj", "linear_qkv", "linear_proj"}  # PEFT's, Megatron's


def settings_for(server: Any, engine_settings: Callable[..., dict[str, Any]]) -> dict[str, Any]:
    """An engine's `engine_settings` for one of verl's server actors. It also has the server merge any adapters."""
    model, options = server.model_config, server.config.checkpoint_engine.engine_kwargs.get(BACKEND, {})
    model.lora["merge"] = True  # they arrive merged, so the engine needs no room for them
    format, only, ignore = options.get("format"), options.get("only"), list(options.get("ignore", ()))
    if not (format or only) and (adapted := _adapted_layers(model)) and was_quantized(Path(model.local_path)):
        ignore.append(adapted)
        if adapted == _EVERY_LAYER:
            format = "fp8-block"  # the engines let its config leave out any layer
    settings = engine_settings(model.local_path, format, only=only, ignore=ignore)
    return settings | {"load_format": server.config.load_format}


def _adapted_layers(model: Any) -> str | None:
    """A pattern that covers the layers with LoRA adapters, or None without LoRA. A server does not see the model."""
    if model.lora_adapter_path or model.lora.get("adapter_path"):
        return _EVERY_LAYER
    if model.lora.get("rank", 0) > 0:
        targets = model.lora.get("target_modules")
    elif model.lora_rank > 0:
        targets = model.target_modules
    else:
        return None
    are_listed = targets and not isinstance(targets, str) and not model.target_parameters
    return _ATTENTION if are_listed and _IN_ATTENTION.issuperset(targets) else _EVERY_LAYER
