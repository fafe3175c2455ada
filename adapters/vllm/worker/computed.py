"""The few unquantized tensors that a loader computes on, such as Mamba's `A_log`. The rest still go in place."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fp8sync.adapters.vllm.worker.kernel_layouts import Arrangement, arrangement
from fp8sync.adapters.vllm.worker.rectangles import NotInPlace
from fp8sync.adapters.vllm.worker.trace import Trace
from fp8sync.bridge.formats import Format, Region, TensorSpec, dtype_name
from fp8sync.bridge.interfaces import Pulse
from fp8sync.bridge.layout import Arena, Held


class Computed:
    """Those tensors arrive whole in a buffer of their own, and vLLM's loader takes them from there."""

    def __init__(
        self, model: Any, trace: Trace, offered: Sequence[TensorSpec], dtype: torch.dtype, pulse: Pulse
    ) -> None:
        """Raises NotInPlace unless the loader, given only those tensors, writes nothing but plain live memory."""
        self._model = model
        self.names = set(trace.computed)
        self.names |= {write.source.name for target in trace.targets if target.computed for write in target.writes}
        specs = [spec for spec in offered if spec.name in self.names]
        # FP8 is dequantized on arrival, since such a loader knows nothing of scales.
        self._specs = [TensorSpec(s.name, s.shape, Format(dtype_name(dtype))) if s.format.block else s for s in specs]
        self._held: list[Held] = []
        if specs and not _writes_plainly(Trace(model, self._specs, pulse), self.names):
            raise NotInPlace(f"its loader computes on {trace.computed[0]}")

    def allocate(self, buffer: int, device: torch.device) -> list[Held]:
        """Makes `arrived`, and returns the tensors' places in it, as a layout's buffer number `buffer`."""
        arena = Arena(buffer)
        self._held = [arena.hold(Region(spec, spec.box)) for spec in self._specs]
        self.arrived = arena.allocate(device)
        return self._held

    def load(self) -> None:
        if self._held:
            self._model.load_weights(self._tensors())

    def _tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        for held in self._held:
            buffers: Any = {held.data.buffer: self.arrived}
            # A copy, in case the loader changes what it is given: a delta builds on what arrived.
            yield held.spec.name, held.views(buffers)[0].reshape(held.spec.shape).clone()


def _writes_plainly(trace: Trace, names: set[str]) -> bool:
    touched = [target for target in trace.targets if target.writes or target.fills or target.computed]
    plain = all(t.twin.dtype != torch.float8_e4m3fn and arrangement(t) is Arrangement.PLAIN for t in touched)
    return plain and not (trace.rejected or trace.rebound) and trace.reads.keys() == names
