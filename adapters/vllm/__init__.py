"""vLLM. The handles here run in the trainer and never import it; the plug-in runs in its workers."""

from fp8sync.adapters.vllm.client.actor import VllmActor
from fp8sync.adapters.vllm.client.llm import VllmLLM
from fp8sync.adapters.vllm.client.server import VllmServer

__all__ = ["BACKEND", "SCHEDULER", "VllmActor", "VllmLLM", "VllmServer", "register"]

BACKEND = "fp8sync"
SCHEDULER = "fp8sync.adapters.vllm.scheduler.GuardedScheduler"


def register() -> None:
    """The `vllm.general_plugins` entry point."""
    from vllm.distributed.weight_transfer import WeightTransferEngineFactory

    if BACKEND not in WeightTransferEngineFactory._registry:
        WeightTransferEngineFactory.register_engine(BACKEND, "fp8sync.adapters.vllm.worker.plugin", "Fp8SyncEngine")
