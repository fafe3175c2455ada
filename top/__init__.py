"""What a first program needs. Each name is imported at its first use, so that a process loads only what it needs."""

import importlib
from typing import Any

_BY_MODULE = {
    "bridge": (
        *("Bridge", "Network", "Receiver", "Remote", "SyncReport", "status_of"),
        *("DivergedError", "InputError", "PeerError", "RefusedError", "SyncError", "SyncTimeout", "VerificationError"),
    ),
    "adapters.checkpoint": ("CheckpointSource", "export_checkpoint"),
    "adapters.compare": ("compare_formats",),
    "adapters.megatron": ("MegatronSource",),
    "adapters.sglang": ("SglangEngine", "SglangServer"),
    "adapters.store": ("Store",),
    "adapters.tensors": ("TensorSource",),
    "adapters.torch": ("ModuleSource",),
    "adapters.vllm": ("VllmLLM", "VllmServer", "engine_settings"),
}
_MODULES = {name: module for module, names in _BY_MODULE.items() for name in names}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
