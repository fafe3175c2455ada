"""Knowing the workers of this process. vLLM shows a weight-transfer engine neither its worker nor its draft model."""

import functools
import weakref
from typing import Any

from fp8sync.adapters.vllm import kernel_choice

_workers: "weakref.WeakSet[Any]" = weakref.WeakSet()


@functools.cache
def install() -> None:
    """Call it before a worker is made."""
    from vllm.v1.worker.worker_base import WorkerBase

    initialize = WorkerBase.__init__

    @functools.wraps(initialize)
    def initialize_and_note(worker: Any, *arguments: Any, **keywords: Any) -> None:
        initialize(worker, *arguments, **keywords)
        _workers.add(worker)
        kernel_choice.prepare_for(worker.vllm_config)

    WorkerBase.__init__ = initialize_and_note


def worker_with(parallel_config: Any) -> Any:
    """The worker that has this very object, and has loaded its model."""
    return next(each for each in _workers if each.parallel_config is parallel_config and each.model_runner is not None)
