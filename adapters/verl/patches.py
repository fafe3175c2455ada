"""All that fp8sync changes in verl where verl has no extension point."""

import importlib
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from verl.checkpoint_engine.base import CheckpointEngineManager
from verl.single_controller.base import Worker
from verl.workers.rollout.replica import RolloutMode, RolloutReplicaRegistry

from fp8sync.adapters.verl import BACKEND

SERVERS = {"vllm": "fp8sync.adapters.verl.vllm_server", "sglang": "fp8sync.adapters.verl.sglang_server"}
_ATTRIBUTE = "checkpoint_engine"


def introduce_workers() -> None:
    """verl gives a checkpoint engine no model. From now on, a worker that stores one calls its `meet(worker)`."""

    def stored(worker: Any) -> Any:
        try:
            return vars(worker)[_ATTRIBUTE]
        except KeyError:
            raise AttributeError(_ATTRIBUTE) from None

    def store(worker: Any, engine: Any) -> None:
        vars(worker)[_ATTRIBUTE] = engine
        if getattr(engine, "wire_format", None) == BACKEND:
            engine.meet(worker)

    setattr(Worker, _ATTRIBUTE, property(stored, store))


def skip_gather(trainer: Any) -> None:
    """verl asks its training engine for whole tensors before each update. FSDP1 and LoRA would gather them at once."""
    trainer.get_per_tensor_param = lambda **_: (iter(()), None)


def replace_update(adapter: Any, update: Callable[[int | None], Awaitable[object]]) -> None:
    """Have a worker's adapter for its server call `update(global_steps)`, in place of sending tensors."""

    async def update_weights(weights: object, global_steps: int | None = None, **_: Any) -> None:
        await update(global_steps)

    adapter.update_weights = update_weights


def around_offload_after_a_step(
    trainer: Any, around: Callable[[], AbstractContextManager[None]], on_change: Callable[[], None]
) -> None:
    """Have a training engine offload the weights that it has just trained inside `around`.

    It calls `on_change` before it loads weights to the GPU, or from a checkpoint.
    """
    move, step, load = trainer.to, trainer.optimizer_step, trainer.load_checkpoint
    has_stepped = False

    def optimizer_step(*arguments: Any, **keywords: Any) -> Any:
        nonlocal has_stepped
        has_stepped = True
        return step(*arguments, **keywords)

    def load_checkpoint(*arguments: Any, **keywords: Any) -> Any:
        on_change()
        return load(*arguments, **keywords)

    def to(device: str, model: bool = True, **keywords: Any) -> None:
        nonlocal has_stepped
        if model and device != "cpu":
            on_change()
        with around() if model and device == "cpu" and has_stepped else nullcontext():
            move(device, model=model, **keywords)
        has_stepped &= not model

    trainer.to, trainer.optimizer_step, trainer.load_checkpoint = to, optimizer_step, load_checkpoint


def update_colocated_replicas_as_such() -> None:
    """verl updates colocated replicas under the name `naive`. Its older trainer (`use_v1=False`) does not set that."""
    stock_init = CheckpointEngineManager.__init__

    def init(manager: Any, *arguments: Any, **keywords: Any) -> None:
        stock_init(manager, *arguments, **keywords)
        if manager.backend == BACKEND and {each.rollout_mode for each in manager.replicas} == {RolloutMode.HYBRID}:
            manager.backend = "naive"

    CheckpointEngineManager.__init__ = init


def extend_replicas(engine: str) -> None:
    """Have replicas with this back end start servers that take syncs. The engine is imported only when one is made."""
    load_stock = RolloutReplicaRegistry._registry[engine]

    def load() -> type:
        class StartedForSyncs(load_stock()):  # type: ignore[misc]
            def __init__(self, *arguments: Any, **keywords: Any) -> None:
                super().__init__(*arguments, **keywords)
                takes_syncs = not (self.is_reward_model or self.is_teacher_model)
                if takes_syncs and self.config.checkpoint_engine.backend == BACKEND:
                    import ray

                    self.server_class = ray.remote(importlib.import_module(SERVERS[engine]).Fp8SyncServer)

        return StartedForSyncs

    RolloutReplicaRegistry.register(engine, load)
