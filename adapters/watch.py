"""Noticing an optimizer's step during a sync, by a sample of the weights' own bytes.

torch's counts of in-place writes miss fused optimizers, writes through `.data`, and those to a DTensor's shard.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple, TypeVar

import torch

T = TypeVar("T")

_TENSORS = 16
_BYTES = 1 << 14  # of each. A step at a learning rate of 1e-6 changes about one BF16 value in a hundred.


def spread(candidates: Sequence[T]) -> list[T]:
    """The few of `candidates` that are worth sampling: the first, the last, and others evenly between them."""
    if len(candidates) <= _TENSORS:
        return list(candidates)
    return [candidates[number * (len(candidates) - 1) // (_TENSORS - 1)] for number in range(_TENSORS)]


def have_equal_samples(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> bool:
    """Whether the two tensors of each pair, which may lie on different devices, start with the same values."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # an offload may be under way
    for pair in pairs:
        one, other = (each.detach().flatten()[: _BYTES // each.element_size()].cpu() for each in pair)
        if one.dtype != other.dtype or not one.equal(other):
            return False
    return True


class _Span(NamedTuple):
    """Some bytes of a storage, which the trainer remains free to drop."""

    storage: "weakref.ref[torch.UntypedStorage]"
    start: int
    size: int


@dataclass(eq=False)
class _Reading:
    """The weights at one moment. Only comparing two waits for the GPU."""

    write_counts: list[int]
    samples: list[torch.Tensor]  # one for each device

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, _Reading)
            and self.write_counts == other.write_counts
            and [each.device for each in self.samples] == [each.device for each in other.samples]
            and all(map(torch.equal, self.samples, other.samples))
        )


class Watch:
    """Gives a layout its `revision`. It keeps no weight's memory alive.

    Any in-place write that torch counts to one of the plain tensors in `counted` shows too.
    """

    def __init__(self, counted: Iterable[torch.Tensor] = ()) -> None:
        self._counters = [_counter_of(tensor) for tensor in counted if not tensor.is_inference()]
        self._spans: list[_Span] = []
        self._latest = _Reading([], [])

    def follow(self, tensors: Iterable[torch.Tensor]) -> None:
        """Sample these from now on. Call it before each sync, since their memory may have moved."""
        self._spans = [
            _Span(
                weakref.ref(tensor.untyped_storage()),
                int(tensor.storage_offset()) * tensor.element_size(),
                min(tensor.nbytes, _BYTES),
            )
            for tensor in tensors
            if tensor.is_contiguous()
        ]

    def revision(self) -> object:
        self._latest = _Reading(list(map(attrgetter("_version"), self._counters)), self._sample())
        return self._latest

    def excuse_writes(self) -> None:
        """What was written since the last `revision` was the source's own doing, and no step."""
        self._latest.samples = self._sample()

    def _sample(self) -> list[torch.Tensor]:
        by_device = defaultdict(list)
        for reference, start, size in self._spans:
            storage = reference()
            if storage is not None and storage.nbytes() >= start + size:
                raw = torch.empty(0, dtype=torch.uint8, device=storage.device)
                by_device[storage.device].append(raw.set_(storage, start, (size,), (1,)))
        return [torch.cat(parts) for parts in by_device.values()]


def _counter_of(tensor: torch.Tensor) -> torch.Tensor:
    """An empty tensor that shares the count of writes to `tensor`."""
    counter = tensor.detach()
    counter.data = tensor.new_empty(0)
    return counter
