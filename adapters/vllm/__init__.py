"""vLLM. The handles here run in the trainer and never import it; the plug-in runs in its workers."""

import logging
import sys

from fp8sync.adapters.versions import VLLM
from fp8sync.adapters.vllm import loading, workers
from fp8sync.adapters.vllm.client.actor import VllmActor
from fp8sync.adapters.vllm.client.llm import VllmLLM
from fp8sync.adapters.vllm.client.server import VllmServer
from fp8sync.adapters.vllm.settings import BACKEND, SCHEDULER, engine_settings
from fp8sync.bridge.errors import RefusedError

__all__ = ["BACKEND", "SCHEDULER", "VllmActor", "VllmLLM", "VllmServer", "engine_settings", "register"]


def register() -> None:
    """The `vllm.general_plugins` entry point."""
    try:
        with VLLM.blamed():
            from vllm.distributed.weight_transfer import WeightTransferEngineFactory as Factory

            if BACKEND not in Factory._registry:
                Factory.register_engine(BACKEND, "fp8sync.adapters.vllm.worker.plugin", "Fp8SyncEngine")
            workers.install()
            loading.install()
            if "vllm.engine.arg_utils" in sys.modules:  # other processes configure no engine, and the import is slow
                from fp8sync.adapters.vllm import front_end

                front_end.install()
    except RefusedError as error:  # this runs in every engine, also in those that take no weights
        logging.getLogger("fp8sync").warning("%s", error)
