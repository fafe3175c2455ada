"""Older module paths, which still import."""

import importlib
import importlib.abc
import importlib.machinery
import sys
from types import ModuleType
from typing import Any

# Each old module, and those that now hold what it held. All are under `fp8sync.`.
MOVED = {
    "adapters.pairing": ["adapters.schemes"],
    "adapters.vllm.binding": ["adapters.vllm.worker.binding", "adapters.vllm.worker.accounting"],
    "adapters.vllm.derived": ["adapters.vllm.worker.post_load"],
    "adapters.vllm.handles": ["adapters.vllm"],
    "adapters.vllm.kernels": ["adapters.vllm.worker.kernel_layouts"],
    "adapters.vllm.marker": ["adapters.vllm.guard_flags"],
    "adapters.vllm.plugin": ["adapters.vllm.worker.plugin"],
    "adapters.vllm.reloading": ["adapters.vllm.worker.reload"],
    "adapters.vllm.rendezvous": ["adapters.vllm.discovery"],
    "adapters.vllm.sink": ["adapters.vllm.worker.sink"],
    "adapters.vllm.trace": ["adapters.vllm.worker.trace"],
    "bridge.catalog": ["bridge.plan.catalog"],
    "bridge.connection": ["bridge.sender.connection", "bridge.sender.records"],
    "bridge.control": ["bridge.sender.session"],
    "bridge.delta": ["bridge.kernels.delta"],
    "bridge.dispatch": ["bridge.sender.rank", "bridge.sender.call"],
    "bridge.intake": ["bridge.receiver.update"],
    "bridge.kernels.blockwise": ["bridge.formats.fp8_block"],
    "bridge.landing": ["bridge.receiver.conversion"],
    "bridge.leader": ["bridge.sender.coordinator"],
    "bridge.links.direct": ["bridge.links.cuda_ipc"],
    "bridge.links.framed": ["bridge.links.slots"],
    "bridge.links.rounds": ["bridge.links.nccl"],
    "bridge.loan": ["bridge.receiver.engine_thread"],
    "bridge.manifests": ["bridge.sender.assembly"],
    "bridge.messages": ["bridge.protocol.messages"],
    "bridge.planner": ["bridge.plan.planner"],
    "bridge.route": ["bridge.sender.route"],
    "bridge.talk": ["bridge.protocol.loop", "bridge.protocol.peer", "bridge.heartbeat", "bridge.threads"],
    "bridge.team": ["bridge.sender.agreement"],
    "bridge.tiles": ["bridge.kernels.tiles"],
}


class _Aliases(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports a new module only when its old path is asked for, since some of them need vLLM."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        is_moved = name.startswith("fp8sync.") and name.removeprefix("fp8sync.") in MOVED
        return importlib.machinery.ModuleSpec(name, self) if is_moved else None

    def exec_module(self, module: ModuleType) -> None:
        homes = [importlib.import_module(f"fp8sync.{new}") for new in MOVED[module.__name__.removeprefix("fp8sync.")]]
        if len(homes) == 1:
            sys.modules[module.__name__] = homes[0]
            return
        for home in reversed(homes):
            vars(module).update({name: value for name, value in vars(home).items() if not name.startswith("__")})


def install() -> None:
    sys.meta_path.append(_Aliases())
