"""The weight-transfer engine that vLLM makes in each worker."""

import functools
import logging
from dataclasses import dataclass
from typing import Any

from vllm.distributed.weight_transfer import WeightTransferEngine

from fp8sync.adapters.serving.discovery import Announcement, WorkerCall
from fp8sync.adapters.serving.worker_end import WorkerEnd
from fp8sync.adapters.versions import VLLM
from fp8sync.adapters.vllm.worker import checkpoint_start, memory
from fp8sync.adapters.vllm.worker.sink import VllmSink
from fp8sync.adapters.vllm.workers import worker_with

log = logging.getLogger("fp8sync")
_NOT_THIS_WAY = "the fp8sync back end takes weights from Bridge.sync() or `fp8sync send` only"


def _follow_sleep(worker: Any, sink: VllmSink) -> None:
    """A sleep at level 2 discards the weights. A sync brings them back, and so does vLLM's reload of a checkpoint."""
    sleep, reload_weights = worker.sleep, worker.reload_weights

    @functools.wraps(sleep)
    def noting_sleep(level: int = 1, *arguments: Any, **keywords: Any) -> Any:
        if level == 2:
            sink.set_unfilled(True)
        return sleep(level, *arguments, **keywords)

    @functools.wraps(reload_weights)
    def noting_reload(*arguments: Any, **keywords: Any) -> Any:
        result = reload_weights(*arguments, **keywords)
        if not sink.starts_on_dummy_weights:
            sink.set_unfilled(False)
        return result

    worker.sleep = noting_sleep
    worker.reload_weights = noting_reload


def _has_siblings(parallel: Any) -> bool:
    """vLLM tells each replica of a dense model that it is alone, but leaves it the ports that replicas share."""
    return bool(parallel._data_parallel_master_port_list) or parallel.data_parallel_index > 0


@dataclass
class _NoUpdate:
    """vLLM wants a type for the arguments of its update sessions."""


class Fp8SyncEngine(WeightTransferEngine):
    """Hands each call to the worker's end. vLLM's update sessions are not used."""

    init_info_cls = WorkerCall
    update_info_cls = _NoUpdate

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        with VLLM.blamed():
            worker = worker_with(self.parallel_config)
            self._config = worker.vllm_config
            checkpoint_start.fill(self.model, self._config, worker.device, worker)
            self._sink = VllmSink(self.model, self._config, worker.device, worker.model_runner)
            if self._sink.device.type == "cuda":
                memory.set_aside(worker, self._sink.layer_needs)
            _follow_sleep(worker, self._sink)
        self._end = WorkerEnd(self._sink, self._describe)
        if doubt := VLLM.doubt():
            log.warning("%s", doubt)

    def init_transfer_engine(self, call: WorkerCall) -> None:
        """Never raises: after a worker's error, vLLM would read its stale replies."""
        if call.loan:
            self._sink.continues = call.continues
        else:
            self._sink.choose_way(call.reload)
            self._sink.is_paused_by_sleep = call.pauses_by_sleep
        try:
            self._end.answer(call)
        except Exception as error:
            log.error("cannot answer the trainer: %s", error)

    @VLLM.blamed()
    def _describe(self, token: str) -> Announcement:
        """What the trainer must know of this worker and its engine."""
        parallel = self.parallel_config
        has_connector = self._config.kv_transfer_config is not None
        clears_cache = self._sink.guarded and not has_connector
        multimodal = self._config.model_config.is_multimodal_model
        return Announcement(
            token=token,
            rank=parallel.data_parallel_index * parallel.world_size + parallel.rank,
            ranks=parallel.world_size,
            multimodal=multimodal,
            clears_cache=clears_cache,
            holds_idle=clears_cache and not multimodal and parallel.data_parallel_size == 1,
            guarded=self._sink.guarded,
            misses_guard=self._sink.is_first_worker and not self._sink.guarded,
            has_connector=has_connector,
            coupled_replicas=parallel.data_parallel_size,
            has_siblings=_has_siblings(parallel),
            balanced_outside=parallel.data_parallel_external_lb or parallel.data_parallel_hybrid_lb,
        )

    def start_weight_update(self) -> None:
        pass

    def receive_weights(self, *_: object, **__: object) -> None:
        raise RuntimeError(_NOT_THIS_WAY)

    def finish_weight_update(self) -> None:
        pass

    @staticmethod
    def trainer_send_weights(*_: object, **__: object) -> None:
        raise RuntimeError(_NOT_THIS_WAY)

    def shutdown(self) -> None:
        self._end.close()
