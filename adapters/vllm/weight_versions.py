"""Has vLLM label each token with the version of the weights that made it.

vLLM itself labels a batch when its output is read, by which time an engine that was not paused may have new weights.
"""

import functools
from collections.abc import Callable
from typing import Any

from vllm.v1.engine.core import EngineCore

from fp8sync.adapters.serving.guard_flags import Marker


class WeightVersions:
    """One scheduler's labels. The last commit sets the current one, unless a caller has set another since."""

    def __init__(self, marker: Marker) -> None:
        self.of_last_output = "default"
        self._marker = marker
        self._set_by_caller = 0, self.of_last_output  # the engine's version at that time, and the label
        self._by_batch: dict[int, str] = {}
        _extend_core()

    @property
    def current(self) -> str:
        version, weight_version = self._marker.versions
        set_at, label = self._set_by_caller
        return label if set_at == version else str(weight_version)

    def set(self, label: str) -> None:
        self._set_by_caller = self._marker.versions[0], label

    def note_scheduled(self, batch: object) -> None:
        """Workers take batches and syncs in order, so this batch runs on the weights of this moment."""
        self._by_batch[id(batch)] = self.current

    def note_output(self, batch: object) -> None:
        self.of_last_output = self._by_batch.pop(id(batch), self.current)


def _attach(versions: WeightVersions, outputs: dict[int, Any]) -> None:
    for output in outputs.values():
        output.weight_version = versions.of_last_output


@functools.cache
def _extend_core() -> None:
    """vLLM 0.24 has none of these methods, and labels nothing."""
    replacements: dict[str, Callable[..., Any]] = {
        "get_weight_version": lambda versions: versions.current,
        "set_weight_version": lambda versions, weight_version: versions.set(weight_version),
        "_attach_weight_version": _attach,
    }
    for name, replacement in replacements.items():
        if hasattr(EngineCore, name):
            setattr(EngineCore, name, _if_guarded(replacement, getattr(EngineCore, name)))


def _if_guarded(replacement: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def method(core: Any, *arguments: Any, **keywords: Any) -> Any:
        versions = getattr(core.scheduler, "weight_versions", None)  # another engine of this process may have no guard
        return replacement(versions, *arguments, **keywords) if versions else stock(core, *arguments, **keywords)

    return method
