"""The weight-transfer engine that vLLM makes in each worker."""

import logging
import os
import traceback
from dataclasses import dataclass
from typing import Any

from vllm.distributed.weight_transfer import WeightTransferEngine

from fp8sync.adapters.vllm.discovery import Announcement, Call, announce
from fp8sync.adapters.vllm.worker.sink import VllmSink
from fp8sync.bridge.errors import Failure
from fp8sync.bridge.receiver.server import Receiver
from fp8sync.transport.address import Network, any_port, facing

log = logging.getLogger("fp8sync")


def _model_runner() -> Any:
    """That of the worker that is making this engine. vLLM passes only the target model, not the draft."""
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    return next((owner.model_runner for owner in owners if owner is not None and hasattr(owner, "model_runner")), None)


def _has_siblings(parallel: Any) -> bool:
    """vLLM tells each replica of a dense model that it is alone, but leaves it the ports that replicas share."""
    return bool(parallel._data_parallel_master_port_list) or parallel.data_parallel_index > 0


@dataclass
class _NoUpdate:
    pass


class Fp8SyncEngine(WeightTransferEngine):
    """Runs a receiver on a thread of its own, from the first call on. vLLM's update sessions are not used."""

    init_info_cls = Call
    update_info_cls = _NoUpdate

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._sink = VllmSink(self.model, self.vllm_config, self.device, _model_runner())
        self._receiver: Receiver | None = None
        if self._sink.starts_on_dummy_weights and not self.vllm_config.scheduler_config.scheduler_cls:
            # The guard would say this at the first request.
            log.warning("fp8sync: until the first sync, the dummy weights answer with noise")

    def init_transfer_engine(self, call: Call) -> None:
        """Never raises: after a worker's error, vLLM would read its stale replies."""
        try:
            if not call.loan:
                self._call_back(call)
            elif self._receiver:
                self._receiver.lend(call.loan)
        except Exception as error:
            log.error("cannot answer the trainer: %s", error)

    def _call_back(self, call: Call) -> None:
        parallel, network = self.parallel_config, Network()
        rank = parallel.data_parallel_index * parallel.world_size + parallel.rank
        address, failure = "", None
        try:
            self._sink.always_reload = call.reload
            if self._receiver is None:
                host = os.environ.get("FP8SYNC_WORKER_HOST") or facing(call.rendezvous)
                self._receiver = Receiver(self._sink, any_port(host), network=network, borrows=True).start()
            address = self._receiver.address
        except Exception as error:
            failure = Failure.of(error)
        has_connector = self.vllm_config.kv_transfer_config is not None
        clears_cache = self._sink.guarded and not has_connector
        multimodal = self.model_config.is_multimodal_model
        announcement = Announcement(
            token=call.token,
            rank=rank,
            ranks=parallel.world_size,
            address=address,
            multimodal=multimodal,
            clears_cache=clears_cache,
            failure=failure,
            holds_idle=clears_cache and not multimodal and parallel.data_parallel_size == 1,
            guarded=self._sink.guarded,
            has_connector=has_connector,
            coupled_replicas=parallel.data_parallel_size,
            has_siblings=_has_siblings(parallel),
            balanced_outside=parallel.data_parallel_external_lb or parallel.data_parallel_hybrid_lb,
        )
        announce(call, announcement, network)

    def start_weight_update(self) -> None:
        pass

    def receive_weights(self, update_info: _NoUpdate) -> None:
        raise RuntimeError("the fp8sync back end takes weights from Bridge.sync() or `fp8sync send` only")

    def finish_weight_update(self) -> None:
        pass

    @staticmethod
    def trainer_send_weights(*_: object, **__: object) -> None:
        raise RuntimeError("the fp8sync back end takes weights from Bridge.sync() or `fp8sync send` only")

    def shutdown(self) -> None:
        if self._receiver and self._receiver.status.whole:  # one that is not must go on saying so
            self._receiver.close()
            self._receiver = None
