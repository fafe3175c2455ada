"""The settings with which SGLang starts an engine that takes syncs."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from fp8sync.adapters.serving.settings import KEY, Model, overrides_for
from fp8sync.bridge.errors import InputError

# A key of the loader's extra config. SGLang's loaders reject it, so an engine without the plug-in does not start.
MARK = "fp8sync"
ROUTE = "/fp8sync/"
SPELLS_AS_OLD_VLLM = True  # beside blockwise and per-tensor FP8, SGLang takes compressed-tensors
OVERRIDES, EXTRA = "json_model_override_args", "model_loader_extra_config"

# The settings that no sync works with, each with the values that leave it off.
_OFF = (None, False)
_UNSUPPORTED: Mapping[str, Mapping[str, tuple[object, ...]]] = {
    "a sync must reach all workers at once": {
        "pp_size": (None, 1),
        "tokenizer_worker_num": (None, 1),
        "enable_dp_attention_local_control_broadcast": _OFF,
        "enable_pdmux": _OFF,
    },
    "the engine would move or share its weights": {
        "enable_lora": _OFF,
        "lora_paths": (None, []),
        "enable_eplb": _OFF,
        "elastic_ep_backend": _OFF,
        "cpu_offload_gb": _OFF,
        "offload_group_size": (None, -1),
        "torchao_config": (None, ""),
        "weight_cache_mode": (None, "off"),
    },
    "new requests could get a KV cache that the old weights made": {
        "disaggregation_mode": (None, "null"),
        "hicache_storage_backend": _OFF,
        "enable_lmcache": _OFF,
        "enable_unified_cache_external_linker": _OFF,
        "enable_streaming_session": _OFF,
    },
}


def engine_settings(
    model: Model, format: str | None = None, *, only: str | None = None, ignore: Sequence[str] = ()
) -> dict[str, Any]:
    """The keywords to add to `sglang.Engine(model_path=...)`, for an engine that starts on dummy weights.

    The arguments are those of vLLM's `engine_settings`.
    """
    return settings_with(overrides_for(model, ignore, format=format, only=only, for_old_vllm=SPELLS_AS_OLD_VLLM))


def settings_with(overrides: dict[str, Any]) -> dict[str, Any]:
    """For an engine with these changes to its model's config."""
    # SGLang takes its quantization from the outer config, and 0.5 would replace a nested config as a whole.
    outer = {key: value for key, value in overrides.items() if key != "text_config"}
    settings = {
        "load_format": "dummy",
        OVERRIDES: json.dumps(outer),
        EXTRA: json.dumps({MARK: True}),
        "skip_server_warmup": True,  # its request would wait for the first sync
    }
    return settings if overrides[KEY] else settings | {"dtype": "bfloat16"}


def with_own(settings: dict[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """`settings` with the user's `own`, which come first. The two that are JSON objects are joined."""
    joined = {key: json.dumps(_as_object(settings[key]) | _as_object(own.get(key))) for key in (OVERRIDES, EXTRA)}
    return {**settings, **own, **joined}


def takes_syncs(server_args: Any) -> bool:
    return MARK in _as_object(server_args.model_loader_extra_config)


def require_supported(server_args: Any) -> None:
    for reason, settings in _UNSUPPORTED.items():
        for name, when_off in settings.items():
            if getattr(server_args, name, None) not in when_off:
                raise InputError(f"fp8sync does not work with --{name.replace('_', '-')}: {reason}")


def _as_object(setting: Any) -> dict[str, Any]:
    try:
        return dict(json.loads(setting) if isinstance(setting, str) else setting or {})
    except (ValueError, TypeError):
        raise InputError(f"{setting!r} is not a JSON object") from None
