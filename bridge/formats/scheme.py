"""What a quantized format is made of. Each of the formats' files fills in one `Scheme`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fp8sync.bridge.formats.units import ALIGNED, Block, Grid


class Context(NamedTuple):
    """What the arithmetic needs besides a rectangle's own values. Most schemes use little of it."""

    amax: torch.Tensor | None = None  # for a scale that spans whole rows or matrices: their largest magnitude, [n, 1]
    power_of_two: bool = True
    inset: Grid = ALIGNED  # the place of the rectangle's corner in its block
    divides: bool = False  # the tensor's scale is stored as a divisor


@dataclass(frozen=True)
class Scheme:
    """A way to quantize a matrix, whose blocks run along its rows. A value is its element times its scales.

    `quantize` takes a rectangle of one matrix in the type of the forward pass, and gives its planes: the data, the
    blocks' scales and perhaps the tensor's. `dequantize` gives FP32 from those. Both work on any device.
    """

    name: str  # as in `--format`
    element: str
    block: Block
    scale_types: tuple[str, ...]  # the first is the one that `quantize` gives
    quantize: Callable[[torch.Tensor, Context], tuple[torch.Tensor, ...]]
    dequantize: Callable[[list[torch.Tensor], Context], torch.Tensor]
    has_tensor_scale: bool = False  # an FP32 for the whole matrix, on top of the blocks' scales
    has_partial_blocks: bool = False  # a rectangle may start or end inside a block
