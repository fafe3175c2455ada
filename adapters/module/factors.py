"""What a model's adapters train, as whole tensors on the working device."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from fp8sync.adapters.module import flat
from fp8sync.adapters.module.adapted import Stored
from fp8sync.adapters.module.patches import is_cut
from fp8sync.adapters.module.state import local_part
from fp8sync.bridge.errors import InputError


class _Batch(NamedTuple):
    """Factors of one type that one buffer takes, side by side."""

    numbers: list[int]
    sizes: list[int]  # of the whole factors
    splits: list[int]  # for each factor: its elements before this rank's, this rank's, and those after them


class Factors:
    """Knows how each of `factors` is stored, and keeps none. In each sync, `gather` and then `wholes`.

    One that lies whole on `device` is read where it is. The others are put together in a few calls, however many.
    """

    def __init__(self, factors: Sequence[Stored], device: torch.device) -> None:
        self._device = device
        self._shapes = [factor.shape for factor in factors]
        self._batches: dict[tuple[dist.ProcessGroup | None, torch.dtype], _Batch] = defaultdict(
            lambda: _Batch([], [], [])
        )
        self._specs = {}  # of the DTensors that are cut otherwise than into rows
        for number, factor in enumerate(factors):
            shard, local = flat.as_flat(factor), local_part("a factor", factor)
            size = factor.shape.numel()
            if shard is None and is_cut(factor):
                assert isinstance(factor, DTensor)
                self._specs[number] = factor._spec
            elif shard or local.device != device or not local.is_contiguous():
                span = shard.span if shard else range(size)
                batch = self._batches[shard.group if shard else None, factor.dtype]
                batch.numbers.append(number)
                batch.sizes.append(size)
                batch.splits.extend([span.start, len(span), size - span.stop])
        self.are_in_place = not (self._batches or self._specs)
        self._gathered: dict[int, torch.Tensor] = {}

    def gather(self, local: Sequence[torch.Tensor]) -> None:
        """Collective, if any is sharded. `local` has this rank's part of each."""
        self._gathered = {}
        for (group, dtype), (numbers, sizes, splits) in self._batches.items():
            total = torch.zeros(sum(sizes), dtype=dtype, device=self._device)
            own = list(map(torch.Tensor.flatten, map(local.__getitem__, numbers)))
            torch._foreach_copy_(total.split(splits)[1::3], own)
            if group:
                dist.all_reduce(total, group=group)  # exact, since all other ranks add zeros
            wholes = map(torch.Tensor.view, total.split(sizes), map(self._shapes.__getitem__, numbers))
            self._gathered.update(zip(numbers, wholes, strict=True))
        for number, spec in self._specs.items():
            tensor = DTensor(local[number].to(self._device), spec, requires_grad=False)
            self._gathered[number] = tensor.full_tensor().contiguous()

    def wholes(self, local: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Each is contiguous."""
        if not (self.are_in_place or self._gathered):
            raise InputError("the adapters have not been read: call the layout's exchange() first")
        return list(itertools.starmap(self._gathered.get, enumerate(local)))  # type: ignore[arg-type]
