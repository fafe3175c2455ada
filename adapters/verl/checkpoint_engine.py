"""The checkpoint engine that verl makes in each trainer worker, and in each worker beside a separate rollout."""

import asyncio
import contextlib
import dataclasses
import functools
import os
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any

import ray
import torch
import torch.distributed as dist
from verl.checkpoint_engine.base import CheckpointEngine
from verl.utils.device import get_device_name, get_torch_device

from fp8sync.adapters.models.choice import Choice
from fp8sync.adapters.torch import ModuleSource
from fp8sync.adapters.verl import BACKEND, patches
from fp8sync.adapters.verl.replica import replica_of, servers_of
from fp8sync.bridge import Bridge, Engine, InputError, Options, Source, SyncReport
from fp8sync.transport.address import LOOPBACK, Network

# verl stops and resumes the replicas itself, and resumes them all, updated or not.
_FIXED_OPTIONS = {"pause": "caller", "require_all": True}
_USABLE_SHARE = 0.9  # of a GPU's memory; the rest is for contexts and NCCL


class Fp8SyncCheckpointEngine(CheckpointEngine):
    """The trainer's workers write straight into the engines'.

    `format`, `only` and `ignore` are for the server. The other `options` are the bridge's.
    """

    wire_format = BACKEND

    def __init__(
        self,
        bucket_size: int,
        is_master: bool = False,
        ignore: Iterable[str] = (),
        format: str | None = None,
        only: str | None = None,
        **options: Any,
    ) -> None:
        Choice.of(format, only)  # refuses a slip before any server starts
        self.report: SyncReport | None = None  # of the last sync
        self._options = options | _FIXED_OPTIONS
        if Options.of(self._options).in_flight == "continue":
            raise InputError('in_flight="continue" does not work with verl, which ends all requests before an update')
        self._worker: Any = None
        self._source: Source | None = None
        self._colocated = _Rollout()
        self._separate = _Rollout()
        self._separate_servers: list[Any] = []
        patches.introduce_workers()

    def meet(self, worker: Any) -> None:
        self._worker = worker
        if getattr(worker, "actor", None) is None:
            return
        _require_supported(worker.config.rollout, worker.actor.engine)
        patches.skip_gather(worker.actor.engine)
        if getattr(worker, "rollout", None) is not None:
            patches.replace_update(worker.rollout, self._update_colocated)
        if worker.actor.engine.is_param_offload_enabled and not _is_megatron(worker.actor.engine):
            patches.around_offload_after_a_step(worker.actor.engine, self._keeping_weights, self._let_go)

    @functools.cached_property
    def _colocated_servers(self) -> list[Any]:
        """The server on this worker's GPU, or none if another worker calls it."""
        return servers_of(self._worker.rollout)

    @contextlib.contextmanager
    def _keeping_weights(self) -> Iterator[None]:
        """Collective. Keep the weights on the GPU for the next sync, if the engine's whole share fits beside them."""
        if not isinstance(self._source, ModuleSource):  # there has been no sync yet
            yield
            return
        self._source.keep_weights()
        yield
        is_colocated = getattr(self._worker, "rollout", None) is not None
        engines_share = self._worker.config.rollout.gpu_memory_utilization if is_colocated else 0
        device = get_torch_device()
        _, total = device.mem_get_info()
        fits = device.memory_allocated() <= total * (_USABLE_SHARE - engines_share)
        fits_everywhere = torch.tensor(int(fits), device=get_device_name())
        dist.all_reduce(fits_everywhere, dist.ReduceOp.MIN)
        if not fits_everywhere:
            self._let_go()

    def _let_go(self) -> None:
        if isinstance(self._source, ModuleSource):
            self._source.let_go()

    async def _update_colocated(self, global_steps: int | None) -> None:
        """The weights are awake. After this, verl offloads the trainer and wakes the KV cache."""
        await self._sync(self._colocated, self._colocated_servers, global_steps)

    def prepare(self) -> dict[str, Any]:
        """verl calls this and the next three before and after each update of a separate rollout."""
        adapter = getattr(self._worker, "server_adapter", None)
        if adapter is None:
            return {"servers": []}
        patches.replace_update(adapter, lambda _: asyncio.sleep(0))  # no weight passes through this worker
        return {"servers": servers_of(adapter)}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        """The first trainer rank gets all the servers."""
        servers = [server for each in metadata for server in each["servers"]]
        return {"servers": [servers] + [[]] * (actor_wg_world_size - 1)}, {"servers": [[]] * rollout_world_size}

    def init_process_group(self, servers: list[Any]) -> None:
        self._separate_servers = servers

    def finalize(self) -> None:
        """The bridge stays connected."""

    async def send_weights(self, weights: object, global_steps: int | None = None) -> dict[str, float]:
        report = await self._sync(self._separate, self._separate_servers, global_steps)
        trainer = self._worker.actor.engine
        if trainer.is_param_offload_enabled:
            trainer.to("cpu", model=True, optimizer=False, grad=False)
        return report.metrics()

    async def receive_weights(self, global_steps: int | None = None) -> AsyncIterator[Any]:
        """Yields nothing: the weights go straight into the workers."""
        return
        yield  # makes this a generator

    async def _sync(self, rollout: "_Rollout", servers: list[Any], global_steps: int | None) -> SyncReport:
        """Collective. `servers` are those that this rank calls."""
        trainer = self._worker.actor.engine
        if _is_megatron(trainer) and trainer.is_param_offload_enabled:  # FSDP's shards are read where they are
            trainer.to(get_device_name(), model=True, optimizer=False, grad=False)
        self._source = self._source or _source_of(trainer)
        replicas = [replica_of(server, self._worker.config.rollout) for server in servers]
        bridge = rollout.bridge(self._source, replicas, self._options)
        # The replicas serve nothing until this returns, so they can learn the step meanwhile.
        told = [] if global_steps is None else [server.set_global_steps.remote(global_steps) for server in servers]
        try:
            self.report = bridge.sync(step=global_steps)
        finally:
            self._let_go()
        if trainer.is_param_offload_enabled:
            bridge.release()
        await asyncio.gather(*told)
        return self.report


class _Rollout:
    """The bridge to a set of replicas, which verl may change from one update to the next."""

    def __init__(self) -> None:
        self._bridge: Bridge | None = None
        self._names: set[str] = set()

    def bridge(self, source: Source, replicas: list[Engine], options: dict[str, Any]) -> Bridge:
        if self._bridge is None:
            options = options | {"network": _on_this_node(Options.of(options).network)}
            self._bridge = Bridge(source, [], **options)
        names = {replica.name for replica in replicas}
        for name in self._names - names:
            self._bridge.remove(name)
        for replica in replicas:
            if replica.name not in self._names:
                self._bridge.add(replica)
        self._names = names
        return self._bridge


def _on_this_node(network: Network) -> Network:
    """Ray chooses the first rank's machine, so nobody can name it beforehand. Listen where Ray itself is reached.

    A run with no secret stays on loopback, unless its ranks span machines: the bridge then asks for a secret.
    """
    may_leave_loopback = network.secret is not None or network.insecure
    spans_machines = int(os.environ["RAY_LOCAL_WORLD_SIZE"]) < dist.get_world_size()
    if network.host != LOOPBACK or not (may_leave_loopback or spans_machines):
        return network
    return dataclasses.replace(network, host=ray.util.get_node_ip_address().strip("[]"))


def _is_megatron(trainer: Any) -> bool:
    return trainer.engine_config.strategy == "megatron"


def _source_of(trainer: Any) -> Source:
    if not _is_megatron(trainer):
        return ModuleSource(trainer.module, group=dist.group.WORLD, device=get_device_name())
    from fp8sync.adapters.megatron import MegatronSource

    return MegatronSource(trainer.module, trainer.bridge)


def _require_supported(rollout: Any, trainer: Any) -> None:
    strategy = trainer.engine_config.strategy
    unsupported = {
        f"rollout.name={rollout.name}": rollout.name not in patches.SERVERS,
        f"rollout.quantization={rollout.quantization}": rollout.quantization not in (None, "fp8"),
        "rollout.disaggregation": (rollout.get("disaggregation") or {}).get("enabled"),
        f"actor.strategy={strategy}": strategy not in ("fsdp", "fsdp2", "megatron"),
        "vanilla_mbridge": getattr(trainer, "vanilla_bridge", False),
        "quantization-aware training": getattr(trainer, "_qat_enabled", False),
    }
    for setting, applies in unsupported.items():
        if applies:
            raise InputError(f"checkpoint_engine.backend={BACKEND} does not work with {setting}")
