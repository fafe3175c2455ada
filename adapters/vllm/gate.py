"""Middleware for vLLM's HTTP server: it keeps strangers from the dev-mode routes, and answers `/ready`."""

import re
from typing import Any

from starlette._utils import get_route_path
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from vllm import envs
from vllm.v1.engine.exceptions import EngineDeadError

from fp8sync.adapters.serving.access import admits, api_key_from_environment

# The routes that vLLM serves to clients without dev mode, and protects as it sees fit.
# All others need the key, so that one which a later vLLM adds is closed from the start.
_STOCK_ROUTE = re.compile(
    r"/(health|health_generate|ping|version|load|metrics|docs|redoc|static|openapi\.json|v1|v2|cohere|invocations"
    r"|tokenize|detokenize|tokenizer_info|pooling|classify|score|rerank|generative_scoring)(/|$)"
)
_READINESS_ROUTES = ("/ready", "/health_generate")  # the second is vLLM's, which goes on to check more
_DEV_MODE_ENDINGS = ("/render", "/derender")  # these lie under /v1


class Gate:
    """With an API key or `FP8SYNC_SECRET`, a dev-mode route answers 401 to a caller that has neither."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        if scope["type"] == "http" and scope["method"] != "OPTIONS":
            route = get_route_path(scope)
            if route in _READINESS_ROUTES and (reason := await _why_not_ready(scope["app"].state.engine_client)):
                answer = JSONResponse({"ready": False, "reason": reason}, status_code=503)
            elif route == "/ready":
                answer = JSONResponse({"ready": True})
            elif _is_closed(route) and not _admits(scope):
                answer = JSONResponse({"error": "Unauthorized"}, status_code=401)
        await answer(scope, receive, send)


def _admits(scope: Scope) -> bool:
    return admits(Headers(scope=scope), scope["app"].state.args.api_key or [api_key_from_environment()])


def _is_closed(route: str) -> bool:
    is_stock = _STOCK_ROUTE.match(route) and not route.rstrip("/").endswith(_DEV_MODE_ENDINGS)
    return envs.VLLM_SERVER_DEV_MODE and not is_stock


async def _why_not_ready(engine: Any) -> str | None:
    """A pause does not count: each sync has one, and a router would drop all engines at once."""
    try:
        await engine.check_health()
        return await engine.engine_core.call_utility_async("fp8sync_why_not_ready")
    except EngineDeadError:
        return "the engine is dead"
