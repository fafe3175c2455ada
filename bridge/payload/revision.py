"""Noticing a trainer that steps during a sync. The digests cannot: each half of such a mixture matches its own."""

from collections.abc import Callable, Iterable
from itertools import filterfalse
from operator import attrgetter

import torch

from fp8sync.bridge.errors import InputError


def write_counts(tensors: Iterable[torch.Tensor]) -> Callable[[], object]:
    """A revision for a source that gives none: torch's count of the in-place writes to each tensor that has one."""
    counted = list(filterfalse(torch.Tensor.is_inference, tensors))
    return lambda: list(map(attrgetter("_version"), counted))


class Revision:
    """The state of the weights when a call began to read them."""

    def __init__(self, read: Callable[[], object]) -> None:
        self._read = read
        self._at_first = read()

    def require_unchanged(self) -> None:
        if self._read() != self._at_first:
            raise InputError(
                "the trainer's weights changed during the sync: let the optimizer step only after sync(), "
                "start_sync() or export_checkpoint() has returned"
            )
