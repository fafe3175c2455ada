"""LoRA's arithmetic: a weight with its low-rank updates added, a rectangle at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from fp8sync.bridge.formats import Box

MERGED = "merged"  # the word in reports
_ELEMENTS = 1 << 24  # merged at a time, which bounds the FP32 temporaries


class Update(NamedTuple):
    """`scaling * left @ right`. Each factor is a stack with one matrix for each of the weight's."""

    left: torch.Tensor
    right: torch.Tensor
    scaling: float

    def within(self, box: Box) -> torch.Tensor:
        """Its FP32 values in a rectangle of the weight. The rows of a stack count on from matrix to matrix."""
        height = self.left.shape[1]
        first, top = divmod(box.top, height)
        matrices = slice(first, (box.bottom - 1) // height + 1)
        left = self.left[matrices]
        if len(left) == 1:
            left = left[:, top : top + box.rows]
            top = 0
        product = left.float() @ self.right[matrices, :, box.left : box.right].float()
        return product.flatten(0, 1)[top : top + box.rows].mul_(self.scaling)


def merge(values: torch.Tensor, box: Box, updates: Sequence[Update]) -> torch.Tensor:
    """A new matrix: `values`, which are the rectangle `box` of a weight, plus its updates. It is rounded once."""
    merged = torch.empty(values.shape, dtype=values.dtype, device=values.device)
    step = max(1, _ELEMENTS // box.cols)
    with torch.autocast(values.device.type, enabled=False):
        for start in range(0, box.rows, step):
            rows = slice(start, start + step)
            band = Box(box.top + start, box.left, min(box.top + start + step, box.bottom), box.right)
            total = values[rows].float()
            for update in updates:
                total = update.within(band).add_(total)
            merged[rows] = total
    return merged
