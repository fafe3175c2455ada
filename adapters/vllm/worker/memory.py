"""Setting aside the GPU memory that syncs need in a worker. vLLM would give all that is free to its KV cache."""

from typing import Any

from fp8sync.adapters.serving.memory import LayerNeeds

_VLLMS_MARGIN = 1 << 30  # the least that vLLM leaves free for itself, beside its batches' peak
_FOR_LINKS = 1 << 30  # NCCL's own memory, its buffers, and the tables


def set_aside(worker: Any, needs: LayerNeeds) -> None:
    """Lower a GPU worker's budget, before vLLM sizes its KV cache by it. One that leaves enough free stays."""
    left_free = _VLLMS_MARGIN + _FOR_LINKS + needs.peak + needs.kept
    worker.requested_memory = min(worker.requested_memory, worker.init_snapshot.free_memory - left_free)
