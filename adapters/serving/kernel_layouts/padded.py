"""Padding stacks of matrices with zeros, and taking the padding off again, without waiting for the device."""

import torch
from torch.nn import functional


def as_stack(tensor: torch.Tensor) -> torch.Tensor:
    """The bytes of a matrix or a stack of them, as [matrices, rows, bytes]."""
    return tensor.view(torch.uint8).view(-1, tensor.shape[-2], tensor.shape[-1] * tensor.element_size())


def pad(stack: torch.Tensor, rows: int, cols: int, parts: int = 1) -> torch.Tensor:
    """Each matrix is `parts` equal parts, one above the other, and each part is padded."""
    if stack.shape[1:] == (rows, cols):
        return stack
    below = (rows - stack.shape[1]) // parts
    return functional.pad(stack.unflatten(1, (parts, -1)), (0, cols - stack.shape[2], 0, below)).flatten(1, 2)


def trim(stack: torch.Tensor, rows: int, cols: int, parts: int = 1) -> torch.Tensor:
    """Undo `pad`. The result is spoiled if the padding is not all zeros, because kernels compute with it."""
    if stack.shape[1:] == (rows, cols):
        return stack
    stack = stack.unflatten(1, (parts, -1))
    height = rows // parts
    is_dirty = stack[:, :, height:].any() | stack[..., cols:].any()
    return spoiled(stack[:, :, :height, :cols], is_dirty).flatten(1, 2)


def spoiled(tensor: torch.Tensor, is_wrong: torch.Tensor) -> torch.Tensor:
    """A copy, with one bit flipped if `is_wrong`. That is how a read-back reports what the loaded form cannot show."""
    copy = tensor.clone(memory_format=torch.contiguous_format)
    # Not a low bit, which could turn the zero of a scale that Marlin drops into that very scale.
    copy.view(-1).view(torch.uint8)[:1].bitwise_xor_(is_wrong.to(torch.uint8) << 7)
    return copy
