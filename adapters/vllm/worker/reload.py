"""`reload=True`: whole tensors land in host memory, and vLLM's own reload takes them from there."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from vllm.model_executor.model_loader import reload

from fp8sync.adapters.serving.by_loader import host_layout, with_scales
from fp8sync.adapters.serving.layers.loaded import Layer
from fp8sync.adapters.serving.model import EngineModel
from fp8sync.adapters.serving.trace import Trace
from fp8sync.adapters.serving.twins import Target
from fp8sync.adapters.tensors import named_tensors
from fp8sync.adapters.vllm.worker import kv_scales
from fp8sync.adapters.vllm.worker.kernels import is_vllms_own_blockwise
from fp8sync.bridge.errors import RefusedError, some
from fp8sync.bridge.formats import FP8, Format, TensorSpec, dtype_name
from fp8sync.bridge.heartbeat import Pulse
from fp8sync.bridge.layout import Layout

_SCALES = "_scale_inv"
_IN_PLACE = "sync without reload=True"


def require_blockwise(model: EngineModel) -> None:
    """Refuse the formats whose checkpoints have other names or tensors than the trainer's."""
    for name, module in model.root.named_modules():
        kernel = model.kernel_of(module)
        if kernel and kernel.is_quantized and not is_vllms_own_blockwise(module):
            format = Layer.of(model, name, module, kernel).weights[0].spec.format
            raise RefusedError(f"the engine holds {name} in {format}, so it can be written only in place: {_IN_PLACE}")


def scales_in(trace: Trace) -> list[Target]:
    """The block scales, which are loaded with their weights."""
    return [target for target in trace.targets if target.key.endswith(_SCALES)]


def reload_layout(
    trace: Trace, offered: Sequence[TensorSpec], kept: Sequence[Target], device: torch.device, pulse: Pulse
) -> Layout:
    """Host memory for each tensor of which this rank takes a part, in the format of the parameter that it goes to."""
    _require_nothing_lost(trace, kept)
    formats = {name: _format_of(target) for target in trace.targets for name in target.sources}
    taken = {*trace.reads, *trace.computed}
    specs = [TensorSpec(s.name, s.shape, formats.get(s.name, s.format)) for s in offered if s.name in taken]
    _require_scales_loaded(Trace(trace.model, with_scales(specs), pulse))
    return host_layout(specs, device, "vLLM's reload")


def _format_of(target: Target) -> Format:
    return FP8 if target.twin.dtype == torch.float8_e4m3fn else Format(dtype_name(target.twin.dtype))


def _require_nothing_lost(trace: Trace, kept: Sequence[Target]) -> None:
    """Refuse if the engine loaded something that the trainer lacks: vLLM's reload starts each layer afresh."""
    scales = [target for target in trace.targets if kv_scales.is_kv_scale(target) and target.key == "k_scale"]
    lacking = [target for target in scales if not target.writes and kv_scales.has_own_scales(target.module)]
    if names := [target.name for target in (*lacking, *kept) if not target.is_buffer]:
        raise RefusedError(
            f"the engine loaded {some(names, 3)}, which the trainer lacks and vLLM's own reload would not keep: "
            f"give the source those tensors, or {_IN_PLACE}"
        )


def _require_scales_loaded(trace: Trace) -> None:
    """Some loaders pass over scales that they do not expect. `trace` is of all that the reload is given."""
    written = {(target.module, target.key) for target in trace.targets if target.writes}
    quantized = [target for target in trace.targets if target.writes and _format_of(target).block]
    if names := [target.name for target in quantized if (target.module, target.key + _SCALES) not in written]:
        raise RefusedError(
            f"vLLM's own reload would drop the scales of {some(names, 3)}: put those layers in ignored_layers, "
            f"as `fp8sync config` does, or {_IN_PLACE}"
        )


def run_reload(model: Any, model_config: Any, layout: Layout, pulse: Pulse) -> None:
    """Load the tensors of `layout` into the model, through its own loader and post-processing."""

    def weights() -> Iterator[tuple[str, torch.Tensor]]:
        for item in named_tensors(layout):
            pulse()
            yield item

    with layout.device:
        if hasattr(reload, "start_reload"):
            reload.start_reload(model)
            loaded = model.load_weights(weights())
            _pass_over_kv_scales(model, loaded)
            reload.finish_reload(model, model_config, layout.device)
        else:  # vLLM 0.26 has only the layerwise kind
            reload.initialize_layerwise_reload(model)
            model.load_weights(weights())
            reload.finalize_layerwise_reload(model, model_config)


def _pass_over_kv_scales(model: Any, loaded: Collection[str] | None) -> None:
    """vLLM insists on each parameter that it has once loaded, also on the scales of a KV cache that uses none.

    A layer that got none takes 1, which is what it uses: `_require_nothing_lost` has refused the others.
    """
    layers = set(kv_scales.layers_of(model))
    for prefix, layer in model.named_modules():
        own = dict(layer.named_parameters(prefix, recurse=False)) if layer in layers else {}
        got_none = loaded is not None and own.keys().isdisjoint(loaded)
        for name, parameter in own.items():
            reload.direct.mark_loaded(model, name)
            if got_none and name.endswith(kv_scales.KV_SCALES):
                parameter.data.fill_(1.0)  # sleep level 2 may have discarded it
