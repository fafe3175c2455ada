"""fp8sync inside verl, behind `actor_rollout_ref.rollout.checkpoint_engine.backend=fp8sync`.

verl imports this through its `verl.plugins` entry point, in each of its processes. Without that setting, nothing here
changes what verl does.
"""

from typing import Any

from fp8sync.adapters.versions import VERL

BACKEND = "fp8sync"


def _register() -> None:
    from verl.checkpoint_engine.base import CheckpointEngineRegistry

    if VERL.doubt():
        # verl logs a plug-in's error only at debug level, so it is raised when the back end is made.
        CheckpointEngineRegistry.register(BACKEND)(_Refusal)
        return
    from fp8sync.adapters.verl import checkpoint_engine, patches

    CheckpointEngineRegistry.register(BACKEND)(checkpoint_engine.Fp8SyncCheckpointEngine)
    for engine in patches.SERVERS:
        patches.extend_replicas(engine)
    patches.update_colocated_replicas_as_such()


class _Refusal:
    def __init__(self, *_: Any, **__: Any) -> None:
        VERL.require()


_register()
