"""Learning where a local parameter's elements go, by pushing index tensors through Megatron-Bridge's own mapping.

Nothing is sent: the other ranks of each group are played by `_Group`.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from fp8sync.adapters.replacing import replaced
from fp8sync.bridge.formats import Box, cover_once, matrix

Export = Callable[[torch.Tensor], dict[str, torch.Tensor]]
_ELSEWHERE = -1  # the index of an element that another rank holds
_LARGE = 1 << 22  # elements
_NARROW = 8  # columns
_FEW = 16  # rectangles
_THIN = 4  # rows or columns
_WIDTH_BLIND = {"AutoMapping", "ColumnParallelMapping", "RowParallelMapping", "ReplicatedMapping", "GatedMLPMapping"}


class MappedPart(NamedTuple):
    """The rectangle `local` of the parameter is the rectangle `box` of the tensor `name`, or its transpose."""

    name: str
    shape: tuple[int, ...]
    box: Box
    local: Box
    transposed: bool = False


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


@contextlib.contextmanager
def confined(groups: Any, *, simulate: bool) -> Iterator[None]:
    """Keep all mappings to this pipeline stage and these experts; with `simulate`, to this rank altogether.

    It is done on their class. A mapping hands its work to others that it makes on the way, and in Megatron-Bridge 0.5
    those take the real groups, whatever it was given.
    """
    from megatron.bridge.models.conversion.param_mapping import MegatronParamMapping

    tp, expert_tp = groups.tp, groups.expt_tp
    if simulate:
        tp, expert_tp = (_Group(group.rank(), group.size()) if group else _Group() for group in (tp, expert_tp))
    by_name = {"pp_group": _Group(), "ep_group": _Group(), "_tp_group": tp, "_etp_group": expert_tp}
    fixed: dict[str, Any] = {name: _reads_as(group, name) for name, group in by_name.items()}
    with replaced(MegatronParamMapping, **fixed):
        yield


def _reads_as(value: object, name: str) -> property:
    """What is assigned meanwhile is kept for later."""
    return property(lambda _: value, lambda owner, assigned: vars(owner).update({name: assigned}))


def probe(export: Export, shape: tuple[int, ...], mapping: Any) -> list[MappedPart] | None:
    """Where `export` puts a parameter of this shape. None if it changes values, or moves very thin rectangles."""
    blind = type(mapping).__name__ in _WIDTH_BLIND and getattr(mapping, "permute_dims", None) is None
    if not (blind and len(shape) == 2 and math.prod(shape) > _LARGE):
        return _probe(export, shape)
    patches = _probe(export, (shape[0], _NARROW))  # an index tensor of a whole embedding takes gigabytes
    if patches is None or not all(map(_keeps_rows_whole, patches)):
        return _probe(export, shape)

    def widen(box: Box) -> Box:
        return box._replace(left=box.left // _NARROW * shape[1], right=box.right // _NARROW * shape[1])

    return [
        MappedPart(p.name, (p.shape[0], p.shape[1] // _NARROW * shape[1]), widen(p.box), widen(p.local))
        for p in patches
    ]


def _keeps_rows_whole(patch: MappedPart) -> bool:
    return not patch.transposed and patch.local.cols == _NARROW and patch.shape[-1] % _NARROW == 0


def _probe(export: Export, shape: tuple[int, ...]) -> list[MappedPart] | None:
    whole = matrix(shape)
    indices = torch.arange(whole.rows * whole.cols, dtype=torch.int32, device="cpu").view(shape)
    exported = export(indices)
    patches = []
    for name, moved in exported.items():
        found = _patches(name, moved, indices.view(whole.rows, whole.cols).numpy())
        if found is None:
            return None
        patches += found
    # Adding one to every index would look like a move, but not like one that uses each element once.
    if cover_once({patch.local for patch in patches}, whole) or _only_moves(export, indices, exported):
        return patches
    return None


def _only_moves(export: Export, indices: torch.Tensor, exported: dict[str, torch.Tensor]) -> bool:
    """Whether the same elements come out when they have other values. Mappings may drop rows that are never used."""
    last = indices.numel() - 1
    again = export(last - indices)
    expected = {name: torch.where(moved == _ELSEWHERE, moved, last - moved) for name, moved in exported.items()}
    return all(torch.equal(again[name], expected[name]) for name in expected)


def _patches(name: str, moved: torch.Tensor, indices: np.ndarray) -> list[MappedPart] | None:
    """The rectangles of `indices` that make up the exported tensor `moved`."""
    if moved.dtype != torch.int32:
        return None
    shape = tuple(moved.shape)
    rows = moved.reshape(matrix(shape).rows, -1).numpy()
    if (found := _rectangles(rows, indices)) is not None:
        return [MappedPart(name, shape, box, local) for box, local in found]
    if len(shape) == 2 and (found := _rectangles(rows.T, indices)) is not None:
        return [MappedPart(name, shape, box.transposed(), local, transposed=True) for box, local in found]
    return None


def _rectangles(moved: np.ndarray, indices: np.ndarray) -> list[tuple[Box, Box]] | None:
    """Each rectangle of `moved` that is one of `indices`, with that one."""
    height, width = indices.shape
    most = max(_FEW, max(height, width) // _THIN)  # a table of single rows costs more than a copy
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
            if len(found) > most:
                return None
    return found if sum(box.rows * box.cols for box, _ in found) == (moved != _ELSEWHERE).sum() else None


def _runs(numbers: np.ndarray) -> list[tuple[int, int]]:
    """The stretches in which `numbers` count up by one."""
    here = numbers != _ELSEWHERE
    follows = np.concatenate([[False], (np.diff(numbers) == 1) & here[:-1], [False]])
    starts, stops = np.flatnonzero(here & ~follows[:-1]), np.flatnonzero(here & ~follows[1:]) + 1
    return list(zip(starts.tolist(), stops.tolist(), strict=True))
