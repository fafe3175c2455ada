"""Memory for tensors whose values mean nothing, as those that a probe sends."""

from collections.abc import Sequence

import torch

from fp8sync.bridge.errors import PeerError
from fp8sync.bridge.formats import TensorSpec
from fp8sync.bridge.layout import Arena, Held, Layout, Place

TENSOR_BYTES = 1 << 20
_MOST_PLACES = 96  # together they are larger than a GPU's cache


def scratch_layout(specs: Sequence[TensorSpec], device: torch.device) -> Layout:
    """However many tensors there are, they take turns in a few places."""
    if any(spec.format.block or spec.nbytes > TENSOR_BYTES for spec in specs):
        raise PeerError("a probe sends only small, unquantized tensors")
    arena = Arena(0)
    starts = [arena.place(1, TENSOR_BYTES).offset for _ in specs[:_MOST_PLACES]]
    held = [
        Held(spec, spec.box, Place(0, starts[number % len(starts)], spec.box.cols * spec.format.itemsize))
        for number, spec in enumerate(specs)
    ]
    buffer = arena.allocate(device).zero_()
    return Layout(held, lambda: [buffer], device)
