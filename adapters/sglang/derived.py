"""What SGLang computes from the weights while it loads them, brought up to date where CUDA graphs read it."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch

from fp8sync.adapters.serving.layers.written import WrittenLayers
from fp8sync.adapters.serving.trace import Trace
from fp8sync.adapters.serving.twins import Target, has_form_of
from fp8sync.adapters.sglang.model import SglangModel
from fp8sync.bridge.errors import RefusedError, SyncError, some
from fp8sync.bridge.layout import Held

_KV_SCALES = ("k_scale", "v_scale")


class KvScales:
    """A `SideBuffer` that takes nothing: SGLang's CUDA graphs hold the scales of a KV cache as numbers."""

    def __init__(self, trace: Trace, device: torch.device) -> None:
        self.targets: Collection[Target] = [
            each for each in trace.targets if each.key in _KV_SCALES and hasattr(each.module, "k_scale_float")
        ]
        self.live = torch.zeros(1, device=device)
        if any(target.writes or target.computed for target in self.targets):  # its loader reads them as numbers
            names = [name for name in trace.reads if name.endswith(_KV_SCALES)]
            raise RefusedError(f"SGLang cannot take new KV-cache scales: name {some(names, 3)} in leave_out")

    def regions(self, buffer: int) -> Iterator[Held]:
        return iter(())


class Derived:
    """Of the `models` that a sync writes to, once their loaders have been traced."""

    def __init__(self, models: Sequence[SglangModel], kv_scales: KvScales) -> None:
        modules = [module for model in models for module in model.root.modules()]
        self._with_post_load = [model for model in models if model.post_loads]
        self._modules = modules
        self._norms = [module for module in modules if hasattr(module, "gemma_weight")]
        scales = [(each.live, getattr(each.module, f"{each.key}_float")) for each in kv_scales.targets]
        self._kv_scales = [(live.data, value) for live, value in scales if live is not None and value is not None]

    def refresh(self, layers: WrittenLayers) -> None:
        """Call it before the layers are filled: as in a cold load, it comes before their post-processing."""
        if self._norms:
            sums = [norm.gemma_weight for norm in self._norms]
            torch._foreach_copy_(sums, [norm.weight.data for norm in self._norms])
            torch._foreach_add_(sums, 1.0)
        if self._kv_scales:  # a sleep discards them, and SGLang 0.5.12's dummy loader makes them random
            scales, values = zip(*self._kv_scales, strict=True)
            torch._foreach_zero_(scales)
            torch._foreach_add_(scales, values)
        if self._with_post_load:
            with layers.in_loaded_form():
                self._run_post_loads()

    def _run_post_loads(self) -> None:
        """MLA's makes `w_kc` and `w_vc`. Whatever one binds anew is copied into the tensor that was there."""
        stores = [store for each in self._modules for store in (vars(each), each._parameters, each._buffers)]
        before = [
            (store, key, old, old.detach()) for store in stores for key, old in store.items() if torch.is_tensor(old)
        ]
        for model in self._with_post_load:
            model.post_load()
        for store, key, old, memory in before:
            new: Any = store.get(key)
            if new is old and new.data_ptr() == memory.data_ptr():
                continue
            if not (torch.is_tensor(new) and has_form_of(new, memory)):
                raise SyncError(f"SGLang does not make {key} again in the form in which CUDA graphs read it")
            memory.copy_(new)
            old.data, store[key] = memory, old
