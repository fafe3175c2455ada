"""The planner: which pieces of the catalog fill a rank's regions, from whom, and how. Pure, and local to a rank."""

import enum
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

from fp8sync.bridge.errors import RefusedError, some
from fp8sync.bridge.formats import ALIGNED, FLOATS, SAFE_CUT, Box, Format, Region, TensorSpec, cover_once
from fp8sync.bridge.formats.elements import INDICES
from fp8sync.bridge.plan.catalog import Catalog, Share

MOST_QUANTIZED_VALUES = 8 << 20  # in one piece; one that is cast or dequantized has at most as many bytes


class Way(enum.Enum):
    """How a region is filled, from the mildest way on. The value is the word that reports use."""

    EXACT = "exact"
    WIDEN_SCALES = "scales widened"  # the bytes as they are; 16-bit scales become FP32
    INVERT_SCALE = "tensor scale inverted"  # the bytes as they are, but for one FP32 that becomes its reciprocal
    QUANTIZE_AT_SOURCE = "quantized"
    QUANTIZE_ON_ARRIVAL = "quantized on arrival"  # no sender holds whole blocks
    REGRID = "re-gridded"
    DEQUANTIZE = "dequantized"
    CAST = "cast"


AT_SOURCE = (Way.QUANTIZE_AT_SOURCE, Way.DEQUANTIZE, Way.CAST)
"""The ways in which the sender converts. Such a piece travels in the receiver's format, and lands in place."""


def summarize_ways(ways: Iterable[tuple[str, str]]) -> dict[str, str]:
    """One word for each tensor, from pairs of name and word. Where its regions differ, the least mild counts."""
    order = {way.value: index for index, way in enumerate(Way)}
    summary: dict[str, str] = {}
    for name, way in ways:
        if name not in summary or order.get(way, len(order)) > order.get(summary[name], len(order)):
            summary[name] = way
    return summary


class Move(NamedTuple):
    """One piece, as the sender holds it, on its way into `regions[target]`."""

    sender: int
    piece: Region
    target: int
    way: Way


class Problem(NamedTuple):
    tensor: str
    reason: str


@dataclass
class Plan:
    """The moves that fill a rank's regions, and the reasons why some cannot be filled."""

    moves: list[Move] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)

    def require_sound(self) -> None:
        if self.problems:
            reasons = dict(self.problems)  # one for each tensor
            lines = [f"{tensor}: {reason}" for tensor, reason in reasons.items()]
            raise RefusedError("refused before any byte moved:\n  " + some(lines, separator="\n  "))


def plan(catalog: Catalog, regions: Sequence[Region], *, near: Collection[int] = (), regrid: bool = False) -> Plan:
    """Fill each element of `regions` exactly once, or say why not. Senders in `near` are preferred among replicas.

    Scales that several pieces share are left to `shared_scales.settle`.
    """
    entries = {entry.spec.name: entry for entry in catalog.entries}
    nearby = [[rank for rank in group if rank in near] for group in catalog.groups]
    result = Plan()
    for target, region in enumerate(regions):
        name = region.spec.name
        entry = entries.get(name)
        if entry is None:
            result.problems.append(Problem(name, "the trainer has no such tensor"))
            continue
        if region.box.rows == 0 or region.box.cols == 0:
            continue
        parts = [(share, box) for share in entry.shares if (box := share.box.overlap(region.box))]
        way = _way(entry.spec, parts, region, regrid)
        if isinstance(way, str):
            result.problems.append(Problem(name, way))
            continue
        for share, box in parts:
            sender = share.sender
            near_holders = nearby[share.holders]
            if near_holders and sender not in near:
                # The catalog spread the shares evenly over all holders. This keeps them spread over the near ones.
                sender = near_holders[sender % len(near_holders)]
            result.moves.append(Move(sender, Region(entry.spec, box, share.grid), target, way))
    return result


def in_buckets(moves: Iterable[Move], regions: Sequence[Region]) -> Iterator[Move]:
    """`moves` into `regions`, with the pieces that senders convert cut so that each fits a sender's bucket.

    Where a scale spans a matrix, each piece also lies within one matrix of its stack.
    """
    for move in moves:
        if move.way not in AT_SOURCE:
            yield move
            continue
        spec, box = move.piece.spec, move.piece.box
        format = regions[move.target].spec.format
        if move.way is Way.CAST:
            most = max(SAFE_CUT, MOST_QUANTIZED_VALUES // format.itemsize)
            height, width = max(1, most // box.cols), min(most, box.cols)
        else:
            most = MOST_QUANTIZED_VALUES // (format.itemsize if move.way is Way.DEQUANTIZE else 1)
            height, width = max(1, most // (SAFE_CUT * box.cols)) * SAFE_CUT, box.cols
        for part in [box] if format.shared_plane is None else spec.by_matrix(box):
            for top, left in product(range(part.top, part.bottom, height), range(part.left, part.right, width)):
                band = Box(top, left, min(top + height, part.bottom), min(left + width, part.right))
                yield move._replace(piece=Region(spec, band, move.piece.grid))


def _way(source: TensorSpec, parts: list[tuple[Share, Box]], region: Region, regrid: bool) -> Way | str:
    """The way to fill `region` from `parts`, or the reason that there is none."""
    if source.shape != region.spec.shape:
        return f"its shape is {list(source.shape)} in the trainer and {list(region.spec.shape)} in the receiver"
    boxes = [box for _, box in parts]
    if boxes != [region.box] and not cover_once(boxes, region.box):
        return f"the trainer's ranks do not hold each element of {region.box} exactly once"
    if region.splits_a_block:
        return f"the receiver holds {region.box}, which splits the blocks of {region.spec.format}"
    if any(Region(source, box).splits_a_block for box in boxes):
        return f"the receiver holds {region.box}, which splits the blocks of the trainer's {source.format}"
    if region.spec.format.block is None:
        return _way_into_plain(source.format, region.spec.format)
    if source.format.block is None:
        return _way_to_quantize(source.format, boxes, region)
    return _way_between_blocks(source.format, parts, region, regrid)


def _way_to_quantize(have: Format, boxes: list[Box], region: Region) -> Way | str:
    """The way from an unquantized tensor into a quantized region."""
    want = region.spec.format
    if have.dtype not in FLOATS or not can_be_made(want):
        return f"{have} cannot be quantized to {want}"
    # A block's scale depends on all of it, so a sender can quantize only blocks that it holds whole.
    cut = _first_cut(boxes, region)
    if region.grid == want.grid_at(region.box.top, region.box.left) == ALIGNED and cut is None:
        return Way.QUANTIZE_AT_SOURCE
    if want.shared_plane is not None:  # a receiver does not see all the values under such a scale
        return f"the trainer's shards meet {cut}, inside a block of {want}: shard it at multiples of the block"
    return Way.QUANTIZE_ON_ARRIVAL


def can_be_made(format: Format) -> bool:
    """Whether fp8sync can quantize to `format`. It makes no narrow scales where wider ones exist."""
    return format.block is not None and format.scale == format.scheme.scale_types[0]


def _way_between_blocks(have: Format, parts: list[tuple[Share, Box]], region: Region, regrid: bool) -> Way | str:
    """The way from a quantized tensor into a quantized region."""
    want = region.spec.format
    if have != want and not can_be_made(want):
        return f"{have} cannot be stored as {want}"
    if (have.scheme, have.columnwise) != (want.scheme, want.columnwise):
        misfit = f"it is {have} in the trainer and {want} in the receiver: start the engine in the trainer's format"
    elif cut := _first_cut([box for _, box in parts], region) or _other_grid(parts, region):
        rows, cols = want.unit
        misfit = (
            f"the two sides' {rows}x{cols} blocks do not line up {cut}: a block straddles a head, gate/up or shard "
            "boundary. `fp8sync check` lists parallel sizes that work"
        )
    elif have.tensor_scale != want.tensor_scale:
        return Way.INVERT_SCALE
    else:
        return Way.EXACT if have == want else Way.WIDEN_SCALES
    if not (regrid and can_be_made(want)):
        return f"{misfit}; regrid=True requantizes such tensors"
    return Way.REGRID


def _other_grid(parts: list[tuple[Share, Box]], region: Region) -> str | None:
    return next((f"at {box}" for share, box in parts if share.grid != region.grid), None)


def _way_into_plain(have: Format, want: Format) -> Way | str:
    """The way into an unquantized region."""
    if have == want:
        return Way.EXACT
    if want.dtype in FLOATS and have.block:
        return Way.DEQUANTIZE
    if can_be_cast(have, want):
        return Way.CAST
    return f"it is {have} in the trainer and {want} in the receiver"


def can_be_cast(have: Format, want: Format) -> bool:
    return any(have.dtype in kind and want.dtype in kind for kind in (FLOATS, INDICES))


def _first_cut(boxes: list[Box], region: Region) -> str | None:
    """Where two pieces meet inside one of the region's blocks. They tile it, so their starts tell."""
    grid_row, grid_col = region.grid
    rows, cols = region.spec.format.unit
    for box in boxes:
        if box.top != region.box.top and (box.top - grid_row) % rows:
            return f"at row {box.top}"
        if box.left != region.box.left and (box.left - grid_col) % cols:
            return f"at column {box.left}"
    return None
