"""Meta twins of a model's tensors, into which vLLM's loaders can write without touching live memory."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from vllm.model_executor.model_loader.reload import layerwise, meta, sanitize

from fp8sync.adapters.vllm.worker.rectangles import View
from fp8sync.bridge.formats import TensorSpec

_UNRECORDED = ("bias", "e_score_correction_bias")  # loaded, though vLLM keeps no meta copy of them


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


@contextlib.contextmanager
def twins_installed(model: Any, rebound: list[str]) -> Iterator[list[Target]]:
    """Swap each tensor of `model` for its twin. Afterwards all is as before, whatever a loader has set.

    `rebound` gets the names of the attributes that a loader set to a tensor meanwhile.
    """
    targets: list[Target] = []
    by_live: dict[int, torch.Tensor] = {}  # tied parameters stay tied
    with contextlib.ExitStack() as stack:
        for name, module in model.named_modules():
            for store in _stores(module):
                stack.callback(_restore, store, dict(store))
            # vLLM keeps meta copies from construction, with the classes and attributes that post-processing strips.
            records = layerwise.get_layerwise_info(module).restore_metadata
            for store, recorded in zip((module._parameters, module._buffers), records, strict=True):
                for key, live in {**dict.fromkeys(recorded), **store}.items():
                    record = recorded.get(key, live)
                    if key == "bias" and key not in recorded and live is not None:
                        record = unpadded_bias(module, live)
                    if record is None or (key not in store and hasattr(module, key)):
                        continue
                    if live is None or id(live) not in by_live:
                        by_live[id(live)] = _twin_of(record, module)
                        is_buffer = store is module._buffers
                        persistent = not is_buffer or key not in module._non_persistent_buffers_set
                        loadable = persistent and (key in recorded or key in _UNRECORDED)
                        targets.append(Target(name, module, key, by_live[id(live)], loadable, is_buffer))
                    store[key] = by_live[id(live)]
        stores = [(name, store) for name, module in model.named_modules() for store in _stores(module)]
        before = [dict(store) for _, store in stores]
        yield targets
        for (name, store), saved in zip(stores, before, strict=True):
            changed = [key for key, value in store.items() if torch.is_tensor(value) and value is not saved.get(key)]
            rebound += [f"{name}.{key}" for key in changed]


def unpadded_bias(module: Any, bias: torch.Tensor) -> torch.Tensor:
    """A meta copy of a layer's bias as it was loaded. vLLM keeps none, and Marlin pads the live one."""
    record: torch.Tensor = meta.to_meta_tensor(bias)
    length = getattr(module, "output_size_per_partition", None)
    if length and bias.dim() == 1 and len(bias) > length:
        record.data = torch.empty(length, dtype=bias.dtype, device="meta")
    if length and not hasattr(record, "weight_loader"):  # before vLLM 0.31, Marlin leaves a bare parameter
        vars(record).update(weight_loader=module.weight_loader, output_dim=0)
    return record


def _stores(module: Any) -> list[dict[str, Any]]:
    return [vars(module), module._parameters, module._buffers]


def _twin_of(record: torch.Tensor, module: Any) -> torch.Tensor:
    twin: torch.Tensor = sanitize.restore_layer_refs(meta.to_meta_tensor(record), module)
    with torch._C.DisableTorchFunction():  # meta copies of one record share their storage
        twin.data = torch.empty_strided(twin.shape, twin.stride(), dtype=twin.dtype, device="meta")
    # vLLM 0.24's reload leaves its own loader on the record, and outside a reload that one does nothing.
    while getattr(getattr(twin, "weight_loader", None), "__name__", None) == "online_process_loader":
        twin.weight_loader = twin.weight_loader.__wrapped__  # type: ignore[attr-defined]
    return twin


def _restore(store: dict[str, Any], saved: dict[str, Any]) -> None:
    for key in store.keys() - saved.keys():
        del store[key]
    store.update(saved)
