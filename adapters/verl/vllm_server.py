"""verl's vLLM server actor, with the settings of an engine that takes syncs."""

from typing import Any

from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMHttpServer

from fp8sync.adapters.verl.settings import settings_for
from fp8sync.adapters.vllm.settings import engine_settings, with_own


class Fp8SyncServer(vLLMHttpServer):
    def _preprocess_engine_kwargs(self, engine_kwargs: dict[str, Any]) -> None:
        super()._preprocess_engine_kwargs(engine_kwargs)
        engine_kwargs.update(with_own(settings_for(self, engine_settings), engine_kwargs))

    def _apply_quantization(self) -> tuple[str | None, dict[str, Any]]:
        """The settings above have the `quantization_config`. verl's own knows no towers, nor shapes that do not fit."""
        return None, {}

    def _get_worker_extension_cls(self) -> str:
        return "fp8sync.adapters.verl.extension.Fp8SyncExtension"
