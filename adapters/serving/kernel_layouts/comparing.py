"""Comparing tensors bit for bit, whatever their type."""

import torch

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """A view that can be written, and compared bit for bit."""
    view = tensor.data.view(_INTEGERS[tensor.element_size()])
    return view.as_strided(
        [size if step else 1 for size, step in zip(view.shape, view.stride(), strict=True)], view.stride()
    )


def differ(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Whether any bit does. The answer stays on the device, so that nothing waits for it."""
    if one.shape != other.shape or one.element_size() != other.element_size():
        return torch.tensor(True, device=one.device)
    word = torch.int64.itemsize
    if all(t.is_contiguous() and t.numel() and t.nbytes % word == t.data_ptr() % word == 0 for t in (one, other)):
        one, other = (t.data.view(-1).view(torch.uint8).view(torch.int64) for t in (one, other))  # a smaller result
    return (bits(one) != bits(other)).any()
