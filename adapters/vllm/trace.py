"""Learning where each tensor goes, by running vLLM's own loaders from meta tensors into meta twins of the model."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm.model_executor.model_loader.reload import layerwise, meta, sanitize

from fp8sync.bridge.errors import RefusedError
from fp8sync.bridge.formats import DTYPES, TensorSpec
from fp8sync.bridge.interfaces import Pulse

_aten = torch.ops.aten


class View(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "View":
        """Without its dimensions of size 1."""
        kept = [(size, step) for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size != 1]
        return cls(tuple(size for size, _ in kept), tuple(step for _, step in kept), int(tensor.storage_offset()))


@dataclass(eq=False)
class Target:
    """A parameter or buffer. `twin` has the layout that checkpoints are loaded into, before any post-processing."""

    module_name: str
    module: Any
    key: str
    twin: torch.Tensor
    required: bool
    writes: list[tuple[TensorSpec, View, View]] = field(default_factory=list)  # the tensor, read and written
    fills: list[tuple[View, Any]] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"{self.module_name}.{self.key}"

    @property
    def live(self) -> Any:
        return getattr(self.module, self.key, None)


def _storage(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


class Trace(TorchDispatchMode):
    """Only weights are traced: the places of their scales follow by arithmetic. No live memory is touched."""

    def __init__(self, model: Any, offered: Sequence[TensorSpec], pulse: Pulse) -> None:
        super().__init__()
        self.targets: list[Target] = []
        self.computed: list[str] = []  # tensors on which a loader did more than slice and copy
        self._targets: dict[int, Target] = {}
        self._sources: dict[int, tuple[TensorSpec, torch.Tensor]] = {}
        self._current = ""
        with self._twins(model), self:
            try:
                model.load_weights(self._feed(offered, pulse))
            except Exception as error:
                raise RefusedError(
                    f"vLLM cannot load {self._current}: {type(error).__name__}: {error}"[:800]
                ) from error
        self._sources.clear()

    def _feed(self, offered: Sequence[TensorSpec], pulse: Pulse) -> Iterator[tuple[str, torch.Tensor]]:
        for spec in offered:
            self._current = f"{spec.name} {list(spec.shape)}"
            tensor = torch.empty(spec.shape, dtype=DTYPES[spec.format.dtype], device="meta")
            self._sources[_storage(tensor)] = spec, tensor
            pulse()
            yield spec.name, tensor

    @contextlib.contextmanager
    def _twins(self, model: Any) -> Iterator[None]:
        """vLLM keeps meta copies from construction, with the classes and attributes that post-processing strips."""
        by_live: dict[int, torch.Tensor] = {}  # tied parameters stay tied
        with contextlib.ExitStack() as stack:
            for name, module in model.named_modules():
                records = layerwise.get_layerwise_info(module).restore_metadata
                for store, recorded in zip((module._parameters, module._buffers), records, strict=True):
                    stack.callback(_restore, store, dict(store))
                    for key, live in {**dict.fromkeys(recorded), **store}.items():
                        record = recorded.get(key, live)
                        if record is None or (key not in store and hasattr(module, key)):
                            continue
                        if live is None or id(live) not in by_live:
                            twin = by_live[id(live)] = sanitize.restore_layer_refs(meta.to_meta_tensor(record), module)
                            required = store is module._parameters and _is_loaded(key, recorded)
                            self._add(Target(name, module, key, twin, required))
                        store[key] = by_live[id(live)]
            yield

    def _add(self, target: Target) -> None:
        with torch._C.DisableTorchFunction():
            target.twin.data = torch.empty_strided(
                target.twin.shape, target.twin.stride(), dtype=target.twin.dtype, device="meta"
            )  # meta copies of one record share their storage
            self._targets[_storage(target.twin)] = target
        self.targets.append(target)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.is_view or func is _aten.empty.memory_format:
            return func(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        target = self._targets.get(_storage(tensors[0])) if tensors else None
        source = next((self._sources[key][0] for key in map(_storage, tensors) if key in self._sources), None)
        if target and source and func is _aten.copy_.default:
            written, read = tensors
            if written.numel() != read.numel():
                raise ValueError(f"{target.name} takes {list(written.shape)} of it, not {list(read.shape)}")
            target.writes.append((source, View.of(read), View.of(written)))
            return written
        if target and not source and func in (_aten.fill_.Scalar, _aten.zero_.default):
            target.fills.append((View.of(tensors[0]), args[1] if len(args) > 1 else 0))
            return args[0]
        if not (source or target):
            return func(*args, **(kwargs or {}))
        self.computed.append(source.name if source else self._current.partition(" ")[0])
        if func is _aten._local_scalar_dense.default:
            return 1.0
        result = func(*args, **(kwargs or {}))
        if source and isinstance(result, torch.Tensor) and _storage(result) not in self._targets:
            self._sources[_storage(result)] = source, result
        return result


def _is_loaded(key: str, recorded: dict[str, torch.Tensor]) -> bool:
    """Parameters made by post-processing are derived, not loaded. vLLM records no twin for these two kinds."""
    return key in recorded or key in ("bias", "e_score_correction_bias")


def _restore(store: dict[str, Any], saved: dict[str, Any]) -> None:
    store.clear()
    store.update(saved)
