"""The handle on a `vllm.LLM` in the trainer's own process."""

from typing import Any

import torch

from fp8sync.adapters.serving.discovery import Announcement
from fp8sync.adapters.vllm.client.base import RPC, VllmEngine
from fp8sync.bridge.protocol.messages import Link
from fp8sync.transport.address import Network


class VllmLLM(VllmEngine, stock=True):
    """A `vllm.LLM` in this process. It cannot pause: sync between `generate()` calls.

    It belongs to the trainer rank that passes it. Under vLLM's `external_launcher`, each rank's `LLM` is one worker
    of a larger engine: pass it on every one of those ranks, and they commit together.
    """

    in_process = True

    def __init__(self, llm: Any, *, link: Link | None = None, reload: bool = False) -> None:
        super().__init__(f"LLM at {id(llm):#x}", link, reload)
        self._llm = llm
        ranks = _ranks_of_engine(llm)
        if len(ranks) > 1:
            self.part_of = f"LLM on ranks {ranks[0]} to {ranks[-1]}"
            self.parts = len(ranks)
            self.name = self.part_of

    def probe(self, network: Network, timeout: float) -> None:
        """It is as alive as this process."""

    def _rpc(self, info: dict[str, Any], timeout: float) -> None:
        self._llm.collective_rpc(RPC, kwargs={"init_info": info})

    def _require_all(self, workers: list[Announcement], timeout: float) -> None:
        # A part has just the one worker. The bridge checks that all parts were given.
        if self.part_of is None:
            super()._require_all(workers, timeout)

    def _reset_prefix_cache(self, timeout: float) -> object:
        return self._llm.reset_prefix_cache(reset_connector=True)

    def _reset_encoder_cache(self, timeout: float) -> None:
        self._llm.llm_engine.reset_encoder_cache()


def _ranks_of_engine(llm: Any) -> range:
    """The job's ranks whose `LLM`s compute together with this one. Empty unless it has the `external_launcher`."""
    try:
        parallel = llm.llm_engine.vllm_config.parallel_config
    except AttributeError:  # a wrapper with only the methods; the roll call refuses it if it is a part
        return range(0)
    if parallel.distributed_executor_backend != "external_launcher":
        return range(0)
    # vLLM cuts the job into engines of consecutive ranks. With this executor, the size counts data-parallel replicas.
    size = parallel.world_size
    first = torch.distributed.get_rank() // size * size
    return range(first, first + size)
