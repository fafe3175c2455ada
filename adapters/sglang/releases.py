"""What SGLang's releases keep in different places."""

import pkgutil
from typing import Any

import sglang

_IS_1 = not sglang.__version__.startswith("0.")


def data_parallel_rank(scheduler: Any) -> int:
    parallel = pkgutil.resolve_name("sglang.srt.runtime_context:get_parallel")() if _IS_1 else None
    return int((parallel or getattr(scheduler, "ps", scheduler)).dp_rank or 0)


def batches_under_way(scheduler: Any) -> list[tuple[Any, Any]]:
    """With overlap, the batch whose result the scheduler has not yet read, and that result."""
    if _IS_1:
        return [(step.batch, step.result) for step in scheduler.inflight_steps]
    return list(getattr(scheduler, "result_queue", ()))


def sleeping_tags(scheduler: Any) -> set[str]:
    return set(getattr(scheduler, "weight_updater", scheduler).offload_tags)


def label_tokens(scheduler: Any, weight_version: int) -> None:
    """From now on. Before 1.0, only the front end has a version, with which it labels whole answers."""
    if _IS_1:
        scheduler.record_weight_version_change(str(weight_version))


def drop_embeddings() -> None:
    """Of images and the like."""
    cache = pkgutil.resolve_name(f"sglang.srt.managers.{'mm_schedule' if _IS_1 else 'mm_utils'}").embedding_cache
    if cache is not None:
        cache.clear()


def why_no_updates(model: Any) -> str | None:
    """Some optimizations of 1.0 keep copies of weights that nothing refreshes."""
    updater = "sglang.srt.model_executor.model_runner_components.weight_updater"
    return pkgutil.resolve_name(updater)._unsupported_derived_weight_cache_error(model) if _IS_1 else None


def draft_scope() -> Any:
    """A context in which SGLang's settings are those of the draft, which may have other kernels than its target."""
    name = "configs.model_execution:draft_model_scope" if _IS_1 else "layers.moe.utils:speculative_moe_backend_context"
    return pkgutil.resolve_name(f"sglang.srt.{name}")()
