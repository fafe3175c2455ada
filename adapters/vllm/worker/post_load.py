"""Engine state that follows from the weights, brought up to date by the layers' own hooks after each write."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch

from fp8sync.adapters.vllm.worker import kv_scales
from fp8sync.bridge.errors import RefusedError, SyncError

_EXPERTS_SCALES = "w13_weight_scale_inv"


class _Hook:
    """One module's `process_weights_after_loading`, which must refill its tensors where they are."""

    def __init__(self, module: Any, dtype: torch.dtype) -> None:
        self.module = module
        takes_dtype = "act_dtype" in inspect.signature(module.process_weights_after_loading).parameters
        self._arguments = [dtype] if takes_dtype else []
        stores = [vars(module), module._parameters, module._buffers]
        if hasattr(module, "impl"):  # an attention back end
            stores.append(vars(module.impl))
        self._slots = [(store, key) for store in stores for key, value in store.items() if _is_on_gpu(value)]

    def run(self) -> None:
        before = [store[key].data_ptr() for store, key in self._slots]
        self.module.process_weights_after_loading(*self._arguments)
        for (store, key), address in zip(self._slots, before, strict=True):
            if store[key].data_ptr() != address:
                kind = type(self.module).__name__
                raise SyncError(f"{kind} moved {key}, which CUDA graphs still read: use reload=True")


def _is_on_gpu(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_cpu


class Derived:
    """What vLLM computes from the weights after loading them, for a model that is written in place."""

    def __init__(self, model: Any, dtype: torch.dtype, read_as_loaded: Iterable[Any]) -> None:
        """`read_as_loaded` has the layers whose kernels read the loaded form."""
        modules = list(model.modules())
        self._experts = [module for module in read_as_loaded if hasattr(module, _EXPERTS_SCALES)]
        # Children first, as vLLM does it. A module with `create_weights` is a quantization method, not a layer.
        self._hooks = [
            _Hook(module, dtype)
            for module in reversed(modules)
            if callable(getattr(module, "process_weights_after_loading", None))
            and not hasattr(module, "create_weights")
        ]
        self._attention = kv_scales.layers_of(model)
        _require_refreshable_sinks(model)

    def require_attached(self) -> None:
        """After vLLM 0.26's own reload, a MoE kernel keeps reading that reload's copy of the scales."""
        for module in self._experts:
            kernel = module.quant_method.moe_kernel.fused_experts
            if kernel.w1_scale.data_ptr() != getattr(module, _EXPERTS_SCALES).data_ptr():
                raise RefusedError(
                    f"the kernel of {module.layer_name} no longer reads the layer's own scales, because vLLM has "
                    "reloaded it: restart the engine, or sync with reload=True"
                )

    def refresh(self) -> None:
        with kv_scales.preserved(filter(kv_scales.has_own_scales, self._attention)):  # attention's hooks reset them
            for hook in self._hooks:
                hook.run()


def _require_refreshable_sinks(model: Any) -> None:
    """In vLLM 0.26, FlashInfer keeps an FP32 copy of the attention sinks, and forgets what it is a copy of."""
    parameters = {parameter.data_ptr() for parameter in model.parameters()}
    for layer in kv_scales.layers_of(model):
        backend = getattr(layer, "impl", None)
        sinks = getattr(backend, "sinks", None)
        if torch.is_tensor(sinks) and sinks.data_ptr() not in parameters and not hasattr(backend, "_sinks_source"):
            raise RefusedError(
                f"{type(backend).__name__} holds a copy of the attention sinks of {layer.layer_name} that nothing "
                "refreshes: start the engine with --attention-backend TRITON_ATTN, or use vLLM 0.35"
            )
