"""Meta twins of a model's tensors, into which the engine's loaders can write without touching live memory."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from fp8sync.adapters.rectangles import View
from fp8sync.adapters.serving.model import EngineModel
from fp8sync.bridge.formats import TensorSpec


class Write(NamedTuple):
    """A copy that a loader made from one of the trainer's tensors."""

    source: TensorSpec
    read: View
    written: View


class Fill(NamedTuple):
    """A constant that a loader wrote, such as padding."""

    view: View
    value: float


@dataclass(eq=False)
class Target:
    """A parameter or buffer. `twin` has the layout that checkpoints are loaded into, before any post-processing."""

    model: EngineModel
    module_name: str
    module: Any
    key: str
    twin: torch.Tensor
    loadable: bool  # a parameter or persistent buffer that the model was built with, not one derived from others
    is_buffer: bool = False
    writes: list[Write] = field(default_factory=list)
    fills: list[Fill] = field(default_factory=list)
    computed: bool = False  # a loader wrote something else into it than a plain copy or a constant

    @property
    def name(self) -> str:
        return f"{self.module_name}.{self.key}" if self.module_name else self.key

    @property
    def live(self) -> Any:
        return getattr(self.module, self.key, None)

    @property
    def sources(self) -> list[str]:
        """The trainer's tensors that are written into it."""
        return list(dict.fromkeys(write.source.name for write in self.writes))


def has_form_of(live: torch.Tensor | None, record: torch.Tensor) -> bool:
    """Whether a live tensor still has the shape, type and strides that it was loaded in."""
    return live is not None and (live.shape, live.dtype, live.stride()) == (record.shape, record.dtype, record.stride())


@contextlib.contextmanager
def twins_installed(model: EngineModel, rebound: list[str]) -> Iterator[list[Target]]:
    """Swap each tensor of `model` for its twin. Afterwards all is as before, whatever a loader has set.

    `rebound` gets the names of the attributes that a loader set to a tensor meanwhile.
    """
    targets: list[Target] = []
    by_live: dict[int, torch.Tensor] = {}  # tied parameters stay tied
    with contextlib.ExitStack() as stack:
        for name, module in model.root.named_modules():
            stack.enter_context(restored(module))
            for store, built in zip((module._parameters, module._buffers), model.as_built(module), strict=True):
                for key, live in {**dict.fromkeys(built), **store}.items():
                    record = built.get(key, live)
                    if record is None or (key not in store and hasattr(module, key)):
                        continue
                    if live is None or id(live) not in by_live:
                        by_live[id(live)] = twin_of(record)
                        is_buffer = store is module._buffers
                        loadable = key in built and not (is_buffer and key in module._non_persistent_buffers_set)
                        targets.append(Target(model, name, module, key, by_live[id(live)], loadable, is_buffer))
                    store[key] = by_live[id(live)]
        stores = [(name, module, store) for name, module in model.root.named_modules() for store in _stores(module)]
        before = [dict(store) for *_, store in stores]
        yield targets
        for (name, module, store), saved in zip(stores, before, strict=True):
            changed = [key for key, value in store.items() if torch.is_tensor(value) and value is not saved.get(key)]
            if hasattr(module, "org_vocab_size"):  # a head may get its bias only now; no CUDA graph holds the logits
                changed = [key for key in changed if saved.get(key) is not None]
            rebound += [f"{name}.{key}" for key in changed]


def _stores(module: Any) -> list[dict[str, Any]]:
    return [vars(module), module._parameters, module._buffers]


def like(record: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """`data`, with the class and the attributes that loaders expect of `record`."""
    tensor = data.detach()
    tensor.__class__ = record.__class__
    tensor.__dict__ = record.__dict__.copy()
    return tensor


def twin_of(record: torch.Tensor) -> torch.Tensor:
    """A meta tensor of its form, with its class and attributes."""
    with torch._C.DisableTorchFunction():
        return like(record, torch.empty_strided(record.shape, record.stride(), dtype=record.dtype, device="meta"))


@contextlib.contextmanager
def restored(module: Any) -> Iterator[None]:
    """Afterwards the module has the tensors and attributes that it had before."""
    with contextlib.ExitStack() as stack:
        for store in _stores(module):
            stack.callback(_restore, store, dict(store))
        yield


def _restore(store: dict[str, Any], saved: dict[str, Any]) -> None:
    for key in store.keys() - saved.keys():
        del store[key]
    store.update(saved)
