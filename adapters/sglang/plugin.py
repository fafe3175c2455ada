"""All that fp8sync hooks in SGLang. Engines that were not started with its settings stay as they are."""

import sys
from collections.abc import Callable
from typing import Any

from fp8sync.adapters.sglang.settings import MARK, require_supported, takes_syncs
from fp8sync.adapters.versions import SGLANG
from fp8sync.bridge.errors import RefusedError

Stock = Callable[..., Any]


def register() -> None:
    """The `sglang.srt.plugins` entry point."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    for target, hook in {
        "managers.scheduler.Scheduler.__init__": _start_scheduler,
        "model_loader.loader.get_model_loader": _choose_loader,
        "managers.tokenizer_manager.TokenizerManager.__init__": _start_front_end,
        "entrypoints.engine.Engine.generate": _raise_in_place_of_waiting,
        "entrypoints.engine.Engine.encode": _raise_in_place_of_waiting,
    }.items():
        HookRegistry.register(f"sglang.srt.{target}", hook, HookType.AROUND)


def _start_scheduler(stock: Stock, scheduler: Any, server_args: Any, *arguments: Any, **keywords: Any) -> None:
    if not takes_syncs(server_args):
        return stock(scheduler, server_args, *arguments, **keywords)
    require_supported(server_args)
    SGLANG.warn()
    with SGLANG.blamed():
        from fp8sync.adapters.sglang import guard, loading, sink

        stock(scheduler, server_args, *arguments, **keywords)
        guard.Guard(scheduler, sink.sink_for(loading.loaded, scheduler.tp_group.rank_in_group))
    return None


def _choose_loader(stock: Stock, load_config: Any, model_config: Any = None) -> Any:
    if MARK not in (load_config.model_loader_extra_config or {}):
        return stock(load_config, model_config)
    from fp8sync.adapters.sglang import loading

    return loading.loader_for(stock, load_config, model_config)


def _start_front_end(stock: Stock, manager: Any, server_args: Any, *arguments: Any, **keywords: Any) -> None:
    stock(manager, server_args, *arguments, **keywords)
    if not takes_syncs(server_args):
        return
    from fp8sync.adapters.sglang.front_end import FrontEnd
    from fp8sync.adapters.sglang.gate import Gate

    manager.fp8sync = FrontEnd(manager)
    if server := sys.modules.get("sglang.srt.entrypoints.http_server"):  # else there is only an `Engine`
        build = server.app.build_middleware_stack  # the gate comes before SGLang's own check of its keys
        key = server_args.admin_api_key or server_args.api_key
        server.app.build_middleware_stack = lambda: Gate(build(), manager.fp8sync, key)


def _raise_in_place_of_waiting(stock: Stock, engine: Any, *arguments: Any, **keywords: Any) -> Any:
    """The caller of an `Engine` is also the one who syncs it, so a request that the guard holds would wait for ever."""
    front_end = getattr(engine.tokenizer_manager, "fp8sync", None)
    if front_end and (reason := engine.loop.run_until_complete(front_end.why_not_ready())):
        raise RefusedError(f"the engine cannot generate, because {reason}: call bridge.sync() first")
    return stock(engine, *arguments, **keywords)
