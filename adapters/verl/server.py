"""verl's vLLM server actor, with the settings of an engine that takes syncs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMHttpServer

from fp8sync.adapters.checkpoint.grid import was_quantized
from fp8sync.adapters.verl import BACKEND
from fp8sync.adapters.vllm.settings import engine_settings, with_own

_EVERY_LAYER = "re:.*"
_ATTENTION = r"re:.*(attn|attention)\."
_IN_ATTENTION = {"q_proj", "k_proj", "v_proj", "qkv_proj", "o_proj", "linear_qkv", "linear_proj"}  # PEFT's, Megatron's


class Fp8SyncServer(vLLMHttpServer):
    def _preprocess_engine_kwargs(self, engine_kwargs: dict[str, Any]) -> None:
        super()._preprocess_engine_kwargs(engine_kwargs)
        options = self.config.checkpoint_engine.engine_kwargs.get(BACKEND, {})
        settings = _settings_for(self.model_config, options) | {"load_format": self.config.load_format}
        engine_kwargs.update(with_own(settings, engine_kwargs))
        self.model_config.lora["merge"] = True  # adapters arrive merged, so the engine needs no room for them

    def _apply_quantization(self) -> tuple[str | None, dict[str, Any]]:
        """The settings above have the `quantization_config`. verl's own knows no towers, nor shapes that do not fit."""
        return None, {}

    def _get_worker_extension_cls(self) -> str:
        return "fp8sync.adapters.verl.extension.Fp8SyncExtension"


def _settings_for(model: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """`model` is verl's config of it, and `options` are those under `engine_kwargs.fp8sync`."""
    format, only, ignore = options.get("format"), options.get("only"), list(options.get("ignore", ()))
    if not (format or only) and (adapted := _adapted_layers(model)) and was_quantized(Path(model.local_path)):
        ignore.append(adapted)
        if adapted == _EVERY_LAYER:
            format = "fp8-block"  # vLLM lets its config leave out any layer
    return engine_settings(model.local_path, format, only=only, ignore=ignore)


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
