"""Learning where a local parameter's elements go, by pushing index tensors through Megatron-Bridge's own mapping.

Nothing is sent: the other ranks of each group are played by `_Group`.
"""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from fp8sync.bridge.formats import Box, cover_once, matrix

Export = Callable[[torch.Tensor], dict[str, torch.Tensor]]
_ELSEWHERE = -1  # the index of an element that another rank holds
_LARGE, _NARROW = 1 << 22, 8
_WIDTH_BLIND = {"AutoMapping", "ColumnParallelMapping", "RowParallelMapping", "ReplicatedMapping", "GatedMLPMapping"}


class Patch(NamedTuple):
    """The rectangle `local` of the parameter is the rectangle `box` of the tensor `name`."""

    name: str
    shape: tuple[int, ...]
    box: Box
    local: Box


class _Group:
    """A process group in which only this rank has anything."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self._rank, self._size = rank, size

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

    def allgather(self, outputs: list[list[torch.Tensor]], inputs: list[torch.Tensor], *_: object) -> None:
        for rank, output in enumerate(outputs[0]):
            output.copy_(inputs[0]) if rank == self._rank else output.fill_(_ELSEWHERE)


def confine(mapping: Any, groups: Any, *, simulate: bool) -> None:
    """Keep `mapping` to this pipeline stage and these experts; with `simulate`, to this rank altogether."""
    tp, expert_tp = groups.tp, groups.expt_tp
    if simulate:
        tp, expert_tp = (_Group(group.rank(), group.size()) if group else _Group() for group in (tp, expert_tp))
    mapping.set_process_groups_from_pg_collection(SimpleNamespace(pp=_Group(), ep=_Group(), tp=tp, expt_tp=expert_tp))


def probe(export: Export, shape: tuple[int, ...], mapping: Any) -> list[Patch] | None:
    """None if the mapping does more than move rectangles: if it transposes, or changes values."""
    blind = type(mapping).__name__ in _WIDTH_BLIND and getattr(mapping, "permute_dims", None) is None
    if not (blind and len(shape) == 2 and math.prod(shape) > _LARGE):
        return _probe(export, shape)
    patches = _probe(export, (shape[0], _NARROW))  # an index tensor of a whole embedding takes gigabytes
    if patches is None or any(patch.local.cols != _NARROW or patch.shape[-1] % _NARROW for patch in patches):
        return _probe(export, shape)

    def widen(box: Box) -> Box:
        return box._replace(left=box.left // _NARROW * shape[1], right=box.right // _NARROW * shape[1])

    return [
        Patch(p.name, (p.shape[0], p.shape[1] // _NARROW * shape[1]), widen(p.box), widen(p.local)) for p in patches
    ]


def _probe(export: Export, shape: tuple[int, ...]) -> list[Patch] | None:
    whole = matrix(shape)
    indices = torch.arange(whole.rows * whole.cols, dtype=torch.int32, device="cpu").view(shape)
    patches = []
    for name, moved in export(indices).items():
        if moved.dtype != torch.int32:
            return None
        box = matrix(tuple(moved.shape))
        found = _rectangles(moved.reshape(box.rows, box.cols).numpy(), indices.view(whole.rows, whole.cols).numpy())
        if found is None:
            return None
        patches += [Patch(name, tuple(moved.shape), *pair) for pair in found]
    # Adding one to every index would look like a move, but not one that uses each element once.
    return patches if cover_once({patch.local for patch in patches}, whole) else None


def _rectangles(moved: np.ndarray, indices: np.ndarray) -> list[tuple[Box, Box]] | None:
    """Each rectangle of `moved` that is one of `indices`, with that one."""
    height, width = indices.shape
    rows = moved.max(1)
    first = moved[rows.argmax()]
    found = []
    for top, bottom in _runs(np.where(rows < 0, _ELSEWHERE, rows // width)):
        for left, right in _runs(np.where(first < 0, _ELSEWHERE, first % width)):
            row, col = divmod(int(moved[top, left]), width)
            local = Box(row, col, row + bottom - top, col + right - left)
            if row < 0 or not np.array_equal(
                moved[top:bottom, left:right], indices[row : local.bottom, col : local.right]
            ):
                return None
            found.append((Box(top, left, bottom, right), local))
            if len(found) > max(height, width):
                return None
    return found if sum(box.rows * box.cols for box, _ in found) == (moved != _ELSEWHERE).sum() else None


def _runs(numbers: np.ndarray) -> list[tuple[int, int]]:
    """The stretches in which `numbers` count up by one."""
    here = numbers != _ELSEWHERE
    follows = np.concatenate([[False], (np.diff(numbers) == 1) & here[:-1], [False]])
    starts, stops = np.flatnonzero(here & ~follows[:-1]), np.flatnonzero(here & ~follows[1:]) + 1
    return list(zip(starts.tolist(), stops.tolist(), strict=True))
