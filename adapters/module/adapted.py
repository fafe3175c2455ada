"""Weights that a trainer's forward pass computes from what it stores."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fp8sync.adapters.lora import LowRankUpdate, ReplacedRows
from fp8sync.adapters.module.flat import FlatShard

Stored = torch.Tensor | FlatShard


class LoraAdapter(NamedTuple):
    """One active LoRA adapter on one weight, with its factors as PEFT holds them."""

    a: Stored
    b: Stored
    scaling: float
    experts: int  # the number of matrices in the weight
    transposed: bool  # the weight's rows are inputs

    @property
    def trained(self) -> tuple[Stored, ...]:
        return self.a, self.b

    def with_trained(self, a: torch.Tensor, b: torch.Tensor) -> "LoraAdapter":
        return self._replace(a=a, b=b)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        outputs, inputs = self.b.shape[0], self.a.shape[1]
        return (inputs, outputs) if self.transposed else (outputs, inputs)

    def update(self, a: torch.Tensor, b: torch.Tensor) -> LowRankUpdate:
        """From the whole factors. The experts follow each other in the rows of `a`, and alternate in those of `b.T`."""
        a = a.unflatten(0, (self.experts, -1))
        b = b.unflatten(1, (-1, self.experts)).permute(2, 0, 1)
        return LowRankUpdate(a.mT, b.mT, self.scaling) if self.transposed else LowRankUpdate(b, a, self.scaling)


class TokenAdapter(NamedTuple):
    """The rows of an embedding or a head that one adapter trains in place of the weight's own."""

    tokens: tuple[int, ...]
    rows: Stored

    @property
    def trained(self) -> tuple[Stored, ...]:
        return (self.rows,)

    def with_trained(self, rows: torch.Tensor) -> "TokenAdapter":
        return self._replace(rows=rows)

    def update(self, rows: torch.Tensor) -> ReplacedRows:
        return ReplacedRows(self.tokens, rows)


class Packing(NamedTuple):
    """What a weight that is stored in four bits stands for."""

    shape: torch.Size
    dtype: torch.dtype
    unpack: Callable[[torch.Tensor], torch.Tensor]


Adapter = LoraAdapter | TokenAdapter


def without_values(adapter: Adapter) -> Adapter:
    """The same on meta tensors, so that it keeps no weight alive."""
    blanks = (torch.empty(each.shape, dtype=each.dtype, device="meta") for each in adapter.trained)
    return adapter.with_trained(*blanks)


def settings_of(adapter: Adapter) -> tuple[object, ...]:
    """All of it but what it trains."""
    return tuple(field for field in adapter if not isinstance(field, Stored))


@dataclass(eq=False)
class Adapted:
    """A weight that the forward pass sees unpacked, or with its adapters' updates, or both."""

    base: Stored
    adapters: list[Adapter]
    packing: Packing | None = None

    @property
    def shape(self) -> torch.Size:
        return (self.packing or self.base).shape

    @property
    def dtype(self) -> torch.dtype:
        return (self.packing or self.base).dtype


def all_stored(weight: Stored | Adapted) -> list[Stored]:
    """What is stored of a weight: itself, and then what its adapters train."""
    if not isinstance(weight, Adapted):
        return [weight]
    return [weight.base, *(factor for adapter in weight.adapters for factor in adapter.trained)]
