"""The scales of an FP8 KV cache. Attention layers load them as parameters, then use copies of their own."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import torch

from fp8sync.adapters.serving.twins import Target
from fp8sync.bridge.errors import RefusedError, SyncError
from fp8sync.bridge.formats import FP32, TensorSpec
from fp8sync.bridge.layout import Held, Place

KV_SCALES = ("k_scale", "v_scale", "q_scale", "prob_scale")
_COPIES = [f"_{scale}{suffix}" for scale in KV_SCALES for suffix in ("", "_float", "_cpu")]
_NOT_LOADED = -1.0  # vLLM's mark on a scale that no checkpoint gave
_READS_TENSORS_ONLY = "TRITON_ATTN"  # other back ends pass scales as numbers, which a CUDA graph then keeps


def is_kv_scale(target: Target) -> bool:
    """Whether `target` is one of those parameters, or the layer's copy of one."""
    return target.key.removeprefix("_") in KV_SCALES and hasattr(target.module, "_k_scale")


def is_kv_zero_point(target: Target) -> bool:
    """compressed-tensors has parameters for these, and never reads them."""
    return target.key.endswith("_zero_point") and hasattr(target.module, "_k_scale")


def layers_of(model: Any) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "_k_scale")]


def keep_in_buffers(model: Any) -> None:
    """Turn the layers' copies of the scales into buffers, which sleep level 2 keeps.

    vLLM 0.24 makes parameters of them for compressed-tensors.
    """
    for layer in layers_of(model):
        for name in layer._parameters.keys() & _COPIES:
            layer.register_buffer(name, layer._parameters.pop(name).data)


def reset(model: Any) -> None:
    """Replace the dummy loader's random scales by those of a checkpoint that has none."""
    for layer in layers_of(model):
        _assign(layer, {name: 1.0 for name in _COPIES if hasattr(layer, name)})
        _assign(layer, {name: _NOT_LOADED for name in KV_SCALES if hasattr(layer, name)})
    for module in model.modules():
        for name in module._buffers.keys() & KV_SCALES:  # Inkling's attention has them as constants
            module._buffers[name].fill_(1)
            module._non_persistent_buffers_set.add(name)


def has_own_scales(layer: Any) -> bool:
    return any(getattr(layer, f"_{scale}_float", 1.0) != 1.0 for scale in KV_SCALES)


@contextlib.contextmanager
def preserved(layers: Iterable[Any]) -> Iterator[None]:
    """Give `layers` their scales back after code that resets them."""
    saved = [(layer, {name: _snapshot(layer, name) for name in _COPIES if hasattr(layer, name)}) for layer in layers]
    yield
    for layer, values in saved:
        _assign(layer, values)


def _snapshot(layer: Any, name: str) -> Any:
    value = getattr(layer, name)
    return value.clone() if torch.is_tensor(value) else value


def _assign(layer: Any, values: dict[str, Any]) -> None:
    for name, value in values.items():
        if torch.is_tensor(held := getattr(layer, name)):
            held.data.copy_(value)
        else:
            setattr(layer, name, value)


class KvScales:
    """A `SideBuffer` for the scales that the trainer has. `apply` hands them to the layers."""

    def __init__(self, targets: Sequence[Target], device: torch.device) -> None:
        self.targets: Collection[Target] = [target for target in targets if is_kv_scale(target)]
        self._written = [target for target in self.targets if target.writes]
        if several := [target.name for target in self._written if target.twin.numel() > 1]:
            raise RefusedError(f"{several[0]} has a scale for each head: name the KV-cache scales in leave_out")
        self.live = torch.zeros(max(1, len(self._written)), dtype=torch.float32, device=device)

    def regions(self, buffer: int) -> Iterator[Held]:
        """Their places, where `live` is a layout's buffer number `buffer`."""
        for index, target in enumerate(self._written):
            source = target.writes[0].source
            spec = TensorSpec(source.name, source.shape, FP32)
            yield Held(spec, spec.box, Place(buffer, index * FP32.itemsize, FP32.itemsize))

    def apply(self, uses_graphs: bool) -> None:
        """Run each layer's own post-processing on the scales that have arrived."""
        if not self._written:
            return
        by_layer: dict[Any, dict[str, float]] = defaultdict(dict)
        for target, value in zip(self._written, self.live.tolist(), strict=True):
            by_layer[target.module][target.key] = value
        for layer, values in by_layer.items():
            before = layer._k_scale_float, layer._v_scale_float, layer._q_scale_float
            if not hasattr(layer, "k_scale"):  # vLLM 0.26 deletes the parameters once it has read them
                layer.quant_method.create_weights(layer)
            _assign(layer, values)
            _post_process_in_place(layer)
            changed = before != (layer._k_scale_float, layer._v_scale_float, layer._q_scale_float)
            if changed and uses_graphs and layer.attn_backend.get_name() != _READS_TENSORS_ONLY:
                layer._k_scale_float, layer._v_scale_float, layer._q_scale_float = before  # so the next sync fails too
                raise SyncError(
                    f"the KV-cache scales of {layer.layer_name} have changed, but its CUDA graphs hold the old ones: "
                    f"start the engine with --attention-backend {_READS_TENSORS_ONLY} or --enforce-eager"
                )


def _post_process_in_place(layer: Any) -> None:
    """Run the layer's post-processing, and keep its copies of the scales where CUDA graphs read them.

    In vLLM 0.24, compressed-tensors replaces them with new parameters.
    """
    copies = {name: layer._buffers[name] for name in layer._buffers.keys() & _COPIES}
    layer.quant_method.process_weights_after_loading(layer)
    for name in layer._parameters.keys() & copies.keys():
        replacement = layer._parameters.pop(name)
        copies[name].copy_(replacement)
        layer.register_buffer(name, copies[name])
