"""verl's SGLang server actor, with the settings of an engine that takes syncs."""

from typing import Any

from verl.workers.rollout.sglang_rollout.async_sglang_server import SGLangHttpServer

from fp8sync.adapters.sglang.settings import engine_settings, with_own
from fp8sync.adapters.verl.settings import settings_for


class Fp8SyncServer(SGLangHttpServer):
    async def launch_server(self, *arguments: Any, **keywords: Any) -> None:
        settings = settings_for(self, engine_settings) | {"quantization": None}  # its config names the method
        self.config.engine_kwargs["sglang"] = with_own(settings, self.config.engine_kwargs.get("sglang") or {})
        await super().launch_server(*arguments, **keywords)

    async def fp8sync(self, method: str, arguments: dict[str, Any]) -> Any:
        """Call a method of fp8sync's front end."""
        return await self.tokenizer_manager.fp8sync.run(method, arguments)
