"""What SGLang's releases keep in different places."""

import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

import sglang

_IS_1 = not sglang.__version__.startswith("0.")


def data_parallel_rank(scheduler: Any) -> int:
    parallel = getattr(scheduler, "ps", scheduler)
    if _IS_1 or not hasattr(parallel, "dp_rank"):
        parallel = pkgutil.resolve_name("sglang.srt.runtime_context:get_parallel")()
    return int(parallel.dp_rank or 0)


def batches_under_way(scheduler: Any) -> list[tuple[Any, Any]]:
    """With overlap, the batch whose result the scheduler has not yet read, and that result."""
    if _IS_1:
        return [(step.batch, step.result) for step in scheduler.inflight_steps]
    return list(getattr(scheduler, "result_queue", ()))


def sleeping_tags(scheduler: Any) -> set[str]:
    return set(getattr(scheduler, "weight_updater", scheduler).offload_tags)


def label_tokens(scheduler: Any, weight_version: int) -> None:
    """From now on. In early releases, only the front end has a version, with which it labels whole answers."""
    if _IS_1 or hasattr(scheduler, "record_weight_version_change"):
        scheduler.record_weight_version_change(str(weight_version))


def drop_embeddings() -> None:
    """Of images and the like."""
    module = "mm_schedule" if importlib.util.find_spec("sglang.srt.managers.mm_schedule") else "mm_utils"
    cache = pkgutil.resolve_name(f"sglang.srt.managers.{module}").embedding_cache
    if cache is not None:
        cache.clear()


def why_no_updates(model: Any) -> str | None:
    """Some optimizations of later releases keep copies of weights that nothing refreshes."""
    updater = sys.modules.get("sglang.srt.model_executor.model_runner_components.weight_updater")
    name = "_unsupported_derived_weight_cache_error"
    if not (_IS_1 or hasattr(updater, name)):
        return None
    check: Callable[..., str | None] = getattr(updater, name)
    return check(model) if inspect.signature(check).parameters else check()  # 0.5.17 to 0.5.20 look at no model


def draft_scope() -> Any:
    """A context in which SGLang's settings are those of the draft, which may have other kernels than its target."""
    name = "configs.model_execution:draft_model_scope" if _IS_1 else "layers.moe.utils:speculative_moe_backend_context"
    return pkgutil.resolve_name(f"sglang.srt.{name}")()
