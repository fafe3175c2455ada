"""Marlin's shuffle and its inverse in Triton: one launch and one pass for all matrices of a stack."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl

from fp8sync.adapters.serving.kernel_layouts.marlin_tiles import TILE_ROWS, Tiling
from fp8sync.bridge.formats import ceil_div

_ROWS = tl.constexpr(TILE_ROWS)
_WIDTH = tl.constexpr(128)  # the bytes of each row that one program moves: a cache line


@triton.jit
def _move(
    plain: tl.tensor,
    tiled: tl.tensor,
    table: tl.tensor,
    flag: tl.tensor,
    rows: tl.int32,
    width: tl.int32,
    TILE_WIDTH: tl.constexpr,
    SHAPE: tl.constexpr,
    ORDER: tl.constexpr,
    NIBBLES: tl.constexpr,
    UNDO: tl.constexpr,
) -> None:
    """Move a few tiles that lie side by side. Both ends are read and written in long runs.

    With a `flag`, nothing is moved: it is set if `plain`, through the `table`, is not what undoing gives.
    """
    TILES: tl.constexpr = _WIDTH // TILE_WIDTH
    TILE_BYTES: tl.constexpr = _ROWS * TILE_WIDTH
    across = (width + _WIDTH - 1) // _WIDTH
    left = tl.program_id(0) % across * _WIDTH
    top = tl.program_id(0) // across * _ROWS
    matrix = tl.program_id(1).to(tl.int64) * rows * width

    row = top.to(tl.int64) + tl.arange(0, _ROWS)[:, None]
    col = left + tl.arange(0, _WIDTH)[None, :]
    in_plain = plain + matrix + row * width + col
    tile_left = left + tl.arange(0, TILES)[:, None] * TILE_WIDTH
    in_tiled = tiled + matrix + tile_left.to(tl.int64) * rows + top * TILE_WIDTH + tl.arange(0, TILE_BYTES)[None, :]

    elements = tl.load(in_tiled, tile_left < width, 0) if UNDO else tl.load(in_plain, col < width, 0)
    if table is not None and flag is None:
        elements = tl.load(table + elements.to(tl.int32))
    if NIBBLES:
        elements = tl.join(elements & 0xF, elements >> 4)
    # `permute` wants a bare tuple. The compiler wraps `ORDER`, and the interpreter does not.
    elements = tl.permute(tl.reshape(elements, SHAPE), tl.constexpr(ORDER).value)
    if NIBBLES:
        low, high = tl.split(tl.reshape(elements, (_ROWS * _WIDTH, 2)))
        elements = low | (high << 4)
    if flag is not None:
        given = tl.load(in_plain, col < width, 0)
        if table is not None:
            given = tl.load(table + given.to(tl.int32), col < width, 0)
        unequal = tl.reshape(elements, (_ROWS, _WIDTH)) != given  # both are 0 outside
        tl.store(flag, 1, tl.max(unequal.to(tl.int32)) != 0)
    elif UNDO:
        tl.store(in_plain, tl.reshape(elements, (_ROWS, _WIDTH)), col < width)
    else:
        tl.store(in_tiled, tl.reshape(elements, (TILES, TILE_BYTES)), tile_left < width)


@functools.cache
def _constants(tiling: Tiling, undo: bool) -> dict[str, Any]:
    """What the kernel is compiled for."""
    shape, order = tiling.steps(_WIDTH.value // tiling.width, undo=undo)
    return {"TILE_WIDTH": tiling.width, "SHAPE": shape, "ORDER": order, "NIBBLES": tiling.bits == 4, "UNDO": undo}


def move(plain: torch.Tensor, tiled: torch.Tensor, tiling: Tiling, table: torch.Tensor | None, undo: bool) -> None:
    _, rows, width = plain.shape
    _move[_grid(plain)](plain, tiled, table, None, rows, width, **_constants(tiling, undo))


def differs(plain: torch.Tensor, tiled: torch.Tensor, tiling: Tiling, table: torch.Tensor | None) -> torch.Tensor:
    _, rows, width = plain.shape
    flag = torch.zeros((), dtype=torch.bool, device=plain.device)
    _move[_grid(plain)](plain, tiled, table, flag, rows, width, **_constants(tiling, undo=True))
    return flag


def _grid(plain: torch.Tensor) -> tuple[int, int]:
    matrices, rows, width = plain.shape
    return rows // TILE_ROWS * ceil_div(width, _WIDTH.value), matrices
