"""The slow path: whole tensors land in host memory, and vLLM's own reload takes them from there."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from vllm.model_executor.model_loader import reload

from fp8sync.adapters.tensors import named_tensors, require_memory
from fp8sync.adapters.vllm.binding import KV_SCALES, format_of
from fp8sync.adapters.vllm.trace import Trace
from fp8sync.bridge.formats import Region, TensorSpec
from fp8sync.bridge.interfaces import Pulse
from fp8sync.bridge.layout import Arena, Layout

_CHUNK_BYTES = 1 << 30  # pinned allocations are rounded up to a power of two


def reload_layout(trace: Trace, offered: Sequence[TensorSpec], device: torch.device) -> Layout:
    """Each tensor of which this rank takes a part, in the format of the parameter that it goes to."""
    formats = {spec.name: format_of(target) for target in trace.targets for spec, _, _ in target.writes}
    computed, arenas, held = set(trace.computed), [Arena(0)], []
    for spec in offered:
        if spec.name in formats or spec.name in computed or spec.name.endswith(KV_SCALES):
            spec = TensorSpec(spec.name, spec.shape, formats.get(spec.name, spec.format))
            if arenas[-1].size and arenas[-1].size + spec.nbytes > _CHUNK_BYTES - 32:
                arenas.append(Arena(len(arenas)))
            held.append(arenas[-1].hold(Region(spec, spec.box)))
    require_memory(sum(arena.size for arena in arenas), torch.device("cpu"), "vLLM's reload")
    pinned = device.type == "cuda"
    buffers = [torch.empty(arena.size, dtype=torch.uint8, device="cpu", pin_memory=pinned) for arena in arenas]
    return Layout(held, lambda: buffers, device)


def run_reload(model: Any, model_config: Any, layout: Layout, pulse: Pulse) -> None:
    def weights() -> Iterator[tuple[str, torch.Tensor]]:
        for item in named_tensors(layout):
            pulse()
            yield item

    direct = hasattr(reload, "start_reload")  # vLLM 0.26 has only the layerwise kind
    with layout.device:
        reload.start_reload(model) if direct else reload.initialize_layerwise_reload(model)
        model.load_weights(weights())
        if direct:
            reload.finish_reload(model, model_config, layout.device)
        else:
            reload.finalize_layerwise_reload(model, model_config)
