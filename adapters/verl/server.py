"""verl's vLLM server actor, with the settings of an engine that takes syncs."""

from typing import Any

from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMHttpServer

from fp8sync.adapters.verl import BACKEND
from fp8sync.adapters.vllm.settings import engine_settings, with_own


class Fp8SyncServer(vLLMHttpServer):
    def _preprocess_engine_kwargs(self, engine_kwargs: dict[str, Any]) -> None:
        super()._preprocess_engine_kwargs(engine_kwargs)
        options = self.config.checkpoint_engine.engine_kwargs.get(BACKEND, {})
        ignore = list(options.get("ignore", ()))
        path = self.model_config.local_path
        settings = engine_settings(path, options.get("format"), only=options.get("only"), ignore=ignore)
        engine_kwargs.update(with_own(settings, engine_kwargs))
        self.model_config.lora["merge"] = True  # adapters arrive merged, so the engine needs no room for them

    def _apply_quantization(self) -> tuple[str | None, dict[str, Any]]:
        """The settings above have the `quantization_config`. verl's own knows no towers, nor shapes that do not fit."""
        return None, {}

    def _get_worker_extension_cls(self) -> str:
        return "fp8sync.adapters.verl.extension.Fp8SyncExtension"
