"""TRL's HTTP clients send no credentials. These patches give them the API key and the secret from the environment."""

import functools
from types import SimpleNamespace
from typing import Any

from fp8sync.adapters.serving.access import api_key_from_environment, credentials
from fp8sync.transport.address import Network


def _headers() -> dict[str, str]:
    return credentials(api_key_from_environment(), Network())


def _session_with_credentials() -> property:
    """For a class that keeps a session of requests or of aiohttp as `self.session`."""

    def store(owner: Any, session: Any) -> None:
        if session is not None:
            session.headers.update(_headers())
        vars(owner)["session"] = session

    return property(lambda owner: vars(owner).get("session"), store)


def install() -> None:
    import requests
    from trl.generation import async_vllm_client, vllm_client
    from trl.trainer import async_grpo_trainer

    vllm_client.VLLMClient.session = _session_with_credentials()
    calls = {name: functools.partial(getattr(requests, name), headers=_headers()) for name in ("get", "post")}
    async_vllm_client.requests = SimpleNamespace(**vars(requests) | calls)
    async_grpo_trainer.AsyncRolloutLoop.session = _session_with_credentials()
    _stock_child_main()
    async_grpo_trainer._child_main = _child_main


@functools.cache
def _stock_child_main() -> Any:
    from trl.trainer import async_grpo_trainer

    return async_grpo_trainer._child_main


def _child_main(*arguments: Any, **keywords: Any) -> None:
    """TRL spawns a process for its rollouts, which starts without the patches."""
    install()
    _stock_child_main()(*arguments, **keywords)
