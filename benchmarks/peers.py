"""checkpoint-engine and verl's bucketed transfer, fed tensors that are already exported. Both sides of each.

pip install --no-deps checkpoint-engine==0.4.2 verl==0.9.1
"""

import asyncio
import importlib
import importlib.util
import os
import sys
import types
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import torch

from tests.support.stack.engines import Server
from tests.support.stack.inspection import Inspector

Tensors = dict[str, torch.Tensor]


async def _as_async(items: Iterable[Any]) -> AsyncIterator[Any]:
    for item in items:
        yield item


def _verl() -> Any:
    """Its transfer module alone: the packages above it import all of verl."""
    if "verl" not in sys.modules:
        root = importlib.util.find_spec("verl").submodule_search_locations[0]
        for name in ("", ".utils", ".workers", ".workers.rollout", ".workers.rollout.vllm_rollout"):
            sys.modules[f"verl{name}"] = package = types.ModuleType(f"verl{name}")
            package.__path__ = [root + name.replace(".", "/")]
        # The transfer takes one helper from this module, whose other imports need Ray and more.
        sys.modules["verl.workers.rollout.utils"] = helpers = types.ModuleType("utils")
        helpers.ensure_async_iterator = _as_async
    return importlib.import_module("verl.workers.rollout.vllm_rollout.bucketed_weight_transfer")


class Worker(Inspector):
    """vLLM's worker extension."""

    def receive_from_checkpoint_engine(self, address: str) -> None:
        import zmq
        from checkpoint_engine.worker import update_weights_from_ipc

        load = self.get_model().load_weights
        update_weights_from_ipc(
            zmq.Context.instance(), address, self.device.index, run=load, post_hook=self._finish_peer
        )

    def receive_from_verl(self, address: str) -> None:
        receiver = _verl().BucketedWeightReceiver(address, self.device)
        receiver.receive_weights(lambda weights, _: self.get_model().load_weights(weights))
        self._finish_peer()

    def _finish_peer(self) -> None:
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader.utils import process_weights_after_loading

        with set_current_vllm_config(self.vllm_config):
            process_weights_after_loading(self.get_model(), self.model_config, self.device)


def _call(server: Server, method: str, address: str) -> None:
    server.post("/collective_rpc", {"method": method, "args": [address]})


def verl(server: Server, tensors: Tensors) -> Callable[[], None]:
    address = f"ipc://@fp8sync-benchmark-{os.getpid()}"

    def send() -> None:
        with ThreadPoolExecutor(1) as pool:
            receiving = pool.submit(_call, server, "receive_from_verl", address)
            asyncio.run(_verl().BucketedWeightSender(address).async_send_weights(tensors.items()))
            receiving.result()

    return send


def checkpoint_engine(server: Server, tensors: Tensors) -> tuple[Callable[[], None], Callable[[], None]]:
    """Its two steps: copying the weights to pinned host memory, and updating the engine, which must be paused."""
    from checkpoint_engine import device_utils, p2p_store, ps

    for module in (device_utils, p2p_store, ps):  # it would find its address with a socket aimed at a public host
        module.get_ip = lambda: "127.0.0.1"
    os.environ.update(RANK="0", WORLD_SIZE="1")
    with mock.patch("torch.distributed.TCPStore", lambda *_, **__: torch.distributed.HashStore()):  # no open port
        parameters = ps.ParameterServer(auto_pg=False, master_addr="127.0.0.1", master_port=1)

    def register() -> None:
        parameters.register_checkpoint("weights", named_tensors=tensors, use_shared_memory_pool=True)
        parameters.gather_metas("weights")

    def update() -> None:
        parameters.update("weights", lambda paths: _call(server, "receive_from_checkpoint_engine", paths[0][1]))
        parameters.unregister_checkpoint("weights")

    return register, update
