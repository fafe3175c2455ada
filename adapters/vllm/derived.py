"""Engine state that follows from the weights, brought up to date in place after each write."""

import inspect
from typing import Any

import torch

from fp8sync.adapters.vllm.binding import KV_SCALES, SCALES
from fp8sync.adapters.vllm.kernels import kernel_name
from fp8sync.adapters.vllm.trace import Trace
from fp8sync.bridge.errors import RefusedError, SyncError

_FLASHINFER_SMALLEST_SCALE = 1e-10
_KV_STATE = [f"_{scale}{suffix}" for scale in KV_SCALES for suffix in ("", "_float")]


class Derived:
    def __init__(self, model: Any, trace: Trace, dtype: torch.dtype) -> None:
        self._fills = [(t, view, value) for t in trace.targets for view, value in t.fills if 0 not in view.shape]
        self._experts = [module for module in model.modules() if hasattr(module, f"w13_weight{SCALES}")]
        self._floored = [module for module in self._experts if kernel_name(module) == "FLASHINFER_CUTLASS"]
        # Children first, as vLLM does it. Plain attention has a hook too, but derives nothing from weights.
        self._hooked = [
            (module, [dtype] * ("act_dtype" in inspect.signature(module.process_weights_after_loading).parameters))
            for module in reversed(list(model.modules()))
            if callable(getattr(module, "process_weights_after_loading", None))
            and type(module).__name__ != "Attention"
            and not hasattr(module, "create_weights")
        ]

    def require_attached(self) -> None:
        """After vLLM 0.26's own reload, a MoE kernel keeps reading that reload's copy of the scales."""
        for module in self._experts:
            kernel = module.quant_method.moe_kernel.fused_experts
            if kernel.w1_scale.data_ptr() != getattr(module, f"w13_weight{SCALES}").data_ptr():
                raise RefusedError(
                    f"the kernel of {module.layer_name} no longer reads the layer's own scales, because vLLM has "
                    "reloaded it: restart the engine, or sync with reload=True"
                )

    def refresh(self) -> None:
        for target, view, value in self._fills:  # padding, which sleep level 2 discards
            live = target.live.data
            live.as_strided(view.shape, view.stride, live.storage_offset() + view.offset).fill_(value)
        for module in self._floored:
            for name in ("w13_weight", "w2_weight"):
                getattr(module, name + SCALES).data.clamp_(min=_FLASHINFER_SMALLEST_SCALE)
        for module, arguments in self._hooked:
            self._run_hook(module, arguments)

    def _run_hook(self, module: Any, arguments: list[torch.dtype]) -> None:
        """MLA's hook rebuilds its absorbed weights, and would also reset the KV-cache scales."""
        kept = {name: getattr(module, name) for name in _KV_STATE if hasattr(module, name)}
        kept = {name: value.clone() if torch.is_tensor(value) else value for name, value in kept.items()}
        before = _addresses(module)
        module.process_weights_after_loading(*arguments)
        for name, value in kept.items():
            getattr(module, name).copy_(value) if torch.is_tensor(value) else setattr(module, name, value)
        after = _addresses(module)
        if moved := [name for name in before if after.get(name) != before[name]]:
            raise SyncError(f"{type(module).__name__} moved {moved[0]}, which CUDA graphs still read: use reload=True")


def _addresses(module: Any) -> dict[str, int]:
    tensors = {**vars(module), **module._parameters, **module._buffers}
    return {name: value.data_ptr() for name, value in tensors.items() if torch.is_tensor(value) and not value.is_cpu}
