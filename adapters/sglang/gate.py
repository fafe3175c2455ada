"""Middleware for SGLang's HTTP server: fp8sync's routes, who may change weights, and whether the engine is ready."""

import re

from starlette._utils import get_route_path
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from fp8sync.adapters.serving.access import admits
from fp8sync.adapters.sglang.front_end import METHODS, FrontEnd
from fp8sync.adapters.sglang.settings import ROUTE

_CHANGES_WEIGHTS = re.compile(f"^{ROUTE}|weight|lora|collective_rpc")
_HEALTH_ROUTES = ("/ready", "/health", "/health_generate")


class Gate:
    """With an API key or `FP8SYNC_SECRET`, a route that changes weights answers 401 to a caller that has neither."""

    def __init__(self, app: ASGIApp, front_end: FrontEnd, api_key: str | None) -> None:
        self._app = app
        self._front_end = front_end
        self._api_key = api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_ours_to_see = scope["type"] == "http" and scope["method"] != "OPTIONS"
        answer = await self._answer(Request(scope, receive)) if is_ours_to_see else None
        await (answer or self._app)(scope, receive, send)

    async def _answer(self, request: Request) -> Response | None:
        """None leaves the request to SGLang."""
        route = get_route_path(request.scope)
        if route in _HEALTH_ROUTES:
            return await self._health(route)
        if _CHANGES_WEIGHTS.search(route) and not admits(request.headers, [self._api_key]):
            return JSONResponse({"error": "Unauthorized"}, status_code=401)
        if request.method == "POST" and (method := route.removeprefix(ROUTE)) in METHODS:
            arguments = await request.json() if await request.body() else {}
            return JSONResponse({"result": await self._front_end.run(method, arguments)})
        return None

    async def _health(self, route: str) -> Response | None:
        """SGLang checks its health by generating, which an engine that waits for weights must not."""
        if reason := await self._front_end.why_not_ready():
            return JSONResponse({"ready": False, "reason": reason}, status_code=200 if route == "/health" else 503)
        return JSONResponse({"ready": True}) if route == "/ready" else None
