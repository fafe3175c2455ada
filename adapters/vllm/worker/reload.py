"""The slow path: whole tensors land in host memory, and vLLM's own reload takes them from there."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from vllm.model_executor.model_loader import reload

from fp8sync.adapters.tensors import named_tensors, require_memory
from fp8sync.adapters.vllm.worker import kv_scales
from fp8sync.adapters.vllm.worker.binding import SCALES, format_of
from fp8sync.adapters.vllm.worker.kernel_layouts import SAFE_FLAGS
from fp8sync.adapters.vllm.worker.trace import Trace
from fp8sync.adapters.vllm.worker.twins import Target
from fp8sync.bridge.errors import RefusedError, some
from fp8sync.bridge.formats import FP32, Region, TensorSpec
from fp8sync.bridge.heartbeat import Pulse
from fp8sync.bridge.layout import ALIGNMENT, Arena, Layout

_CHUNK_BYTES = 1 << 30  # pinned allocations are rounded up to a power of two
_MOST_PADDING = 2 * ALIGNMENT  # that an arena adds to a tensor's data and scales


def reload_layout(trace: Trace, offered: Sequence[TensorSpec], device: torch.device) -> Layout:
    """Host memory for each tensor of which this rank takes a part, in the format of the parameter that it goes to."""
    formats = {spec.name: format_of(target) for target in trace.targets for spec, _, _ in target.writes}
    computed = set(trace.computed)
    arenas = [Arena(0)]
    held = []
    for offer in offered:
        if offer.name not in trace.reads and offer.name not in computed:
            continue
        spec = TensorSpec(offer.name, offer.shape, formats.get(offer.name, offer.format))
        used = arenas[-1].size
        if used and used + spec.nbytes + _MOST_PADDING > _CHUNK_BYTES:
            arenas.append(Arena(len(arenas)))
        held.append(arenas[-1].hold(Region(spec, spec.box)))
    require_memory(sum(arena.size for arena in arenas), torch.device("cpu"), "vLLM's reload")
    pinned = device.type == "cuda"
    buffers = [torch.empty(arena.size, dtype=torch.uint8, device="cpu", pin_memory=pinned) for arena in arenas]
    return Layout(held, lambda: buffers, device)


def require_reloadable(trace: Trace, kept: Sequence[Target]) -> None:
    """Refuse if the engine loaded something that the trainer lacks: vLLM's reload starts each layer afresh."""
    scales = [target for target in trace.targets if kv_scales.is_kv_scale(target) and target.key == "k_scale"]
    lacking = [target for target in scales if not target.writes and kv_scales.has_own_scales(target.module)]
    if names := [target.name for target in (*lacking, *kept) if not target.is_buffer]:
        raise RefusedError(
            f"the engine loaded {some(names, 3)}, which the trainer lacks and vLLM's own reload would not keep: "
            f"give the source those tensors, or start the engine so that it is written in place ({SAFE_FLAGS})"
        )


def require_scales_loaded(model: Any, layout: Layout, pulse: Pulse) -> None:
    """Refuse if the reload would load an FP8 weight without its scales.

    Some loaders pass over scales that they do not expect. So this traces once more, with what the reload is given.
    """
    given = []
    for held in layout.held:
        spec = held.spec
        given.append(spec)
        if spec.format.block:
            given.append(TensorSpec(spec.scale_name, spec.scale_shape, FP32))
    targets = Trace(model, given, pulse).targets
    written = {(target.module, target.key) for target in targets if target.writes}
    quantized = [target for target in targets if target.writes and format_of(target).block]
    if names := [target.name for target in quantized if (target.module, target.key + SCALES) not in written]:
        raise RefusedError(
            f"vLLM's own reload would drop the scales of {some(names, 3)}: put those layers in ignored_layers, "
            f"as `fp8sync config` does, or start the engine so that it is written in place ({SAFE_FLAGS})"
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

    A layer that got none takes 1, which is what it uses: `require_reloadable` has refused the others.
    """
    layers = set(kv_scales.layers_of(model))
    for prefix, layer in model.named_modules():
        own = dict(layer.named_parameters(prefix, recurse=False)) if layer in layers else {}
        got_none = loaded is not None and own.keys().isdisjoint(loaded)
        for name, parameter in own.items():
            reload.direct.mark_loaded(model, name)
            if got_none and name.endswith(kv_scales.KV_SCALES):
                parameter.data.fill_(1.0)  # sleep level 2 may have discarded it
