"""All that fp8sync patches in vLLM's front ends, so that naming its back end is enough for a safe engine.

Engines with another back end, or none, stay as they are.
"""

import functools
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from vllm import envs
from vllm.engine.arg_utils import EngineArgs

from fp8sync.adapters.serving.guard_flags import Marker
from fp8sync.adapters.vllm.guard_socket import fetch_flags
from fp8sync.adapters.vllm.settings import BACKEND, SCHEDULER
from fp8sync.bridge.errors import InputError, RefusedError

_GATE = "fp8sync.adapters.vllm.gate.Gate"


@functools.cache
def install() -> None:
    """Give each engine that takes syncs the guard and, if it is a server, the gate."""
    from_cli_args = EngineArgs.from_cli_args.__func__
    create_engine_config = EngineArgs.create_engine_config

    @functools.wraps(from_cli_args)
    def with_gate(cls: type, flags: Namespace) -> Any:
        arguments = from_cli_args(cls, flags)
        if _takes_syncs(arguments) and hasattr(flags, "middleware"):
            _add_gate(flags)
        return arguments

    @functools.wraps(create_engine_config)
    def with_guard(arguments: Any, *more: Any, **keywords: Any) -> Any:
        if not _takes_syncs(arguments):
            return create_engine_config(arguments, *more, **keywords)
        if arguments.load_format == "model_share":
            raise InputError(
                "--load-format model_share could copy a peer's dummy or partly written weights: leave it out"
            )
        arguments.scheduler_cls = arguments.scheduler_cls or SCHEDULER
        config = create_engine_config(arguments, *more, **keywords)
        if arguments.scheduler_cls != SCHEDULER:
            _require_guard(config.scheduler_config.get_scheduler_cls())
        _raise_in_place_of_waiting()
        return config

    EngineArgs.from_cli_args = classmethod(with_gate)
    EngineArgs.create_engine_config = with_guard


def _takes_syncs(settings: Any) -> bool:
    return getattr(settings.weight_transfer_config, "backend", None) == BACKEND


def _add_gate(flags: Namespace) -> None:
    if getattr(envs, "VLLM_USE_RUST_FRONTEND", False):
        raise InputError("vLLM's Rust front end cannot run fp8sync's access checks: unset VLLM_USE_RUST_FRONTEND")
    if _GATE not in flags.middleware:
        flags.middleware = [*flags.middleware, _GATE]


def _require_guard(scheduler: type) -> None:
    from fp8sync.adapters.vllm.scheduler import GuardedScheduler

    if not issubclass(scheduler, GuardedScheduler):
        raise InputError(
            f"{scheduler.__name__} would serve dummy or partly written weights: derive it from {SCHEDULER}"
        )


@functools.cache
def _raise_in_place_of_waiting() -> None:
    """The caller of an `LLM` is also the one who syncs it, so a request that the guard holds would wait for ever."""
    from vllm.v1.engine.llm_engine import LLMEngine

    def checked(stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def method(engine: Any, *arguments: Any, **keywords: Any) -> Any:
            if _takes_syncs(engine.vllm_config) and (reason := _marker_of(engine).why_not_serve):
                raise RefusedError(f"the engine cannot generate, because {reason}: call bridge.sync() first")
            return stock(engine, *arguments, **keywords)

        return method

    LLMEngine.add_request = checked(LLMEngine.add_request)
    LLMEngine.step = checked(LLMEngine.step)


def _marker_of(engine: Any) -> Marker:
    if not hasattr(engine, "fp8sync_marker"):
        client = engine.engine_core
        is_in_process = hasattr(client, "engine_core")
        name = client.engine_core.fp8sync_guard_name() if is_in_process else client.call_utility("fp8sync_guard_name")
        engine.fp8sync_marker = fetch_flags(name)
    return engine.fp8sync_marker
