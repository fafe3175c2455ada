"""The planner: which pieces of the catalog fill a rank's regions, from whom, and how. Pure, and local to a rank."""

import enum
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fp8sync.bridge.errors import RefusedError, some
from fp8sync.bridge.formats import ALIGNED, BLOCK, FLOATS, Box, Format, Region, TensorSpec, cover_once
from fp8sync.bridge.plan.catalog import Catalog, Share

MOST_QUANTIZED_VALUES = 8 << 20  # in one piece


class Way(enum.Enum):
    """How a region is filled, from the mildest way on. The value is the word that reports use."""

    EXACT = "exact"
    WIDEN_SCALES = "scales widened"  # the bytes as they are; 16-bit scales become FP32
    QUANTIZE_AT_SOURCE = "quantized"
    QUANTIZE_ON_ARRIVAL = "quantized on arrival"  # no sender holds whole blocks
    REGRID = "re-gridded"
    DEQUANTIZE = "dequantized"
    CAST = "cast"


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
    """Fill each element of `regions` exactly once, or say why not. Senders in `near` are preferred among replicas."""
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


def in_bands(moves: Iterable[Move]) -> Iterator[Move]:
    """`moves`, with each large piece that its sender quantizes cut between rows of blocks, to fit a sender's window."""
    for move in moves:
        box = move.piece.box
        if move.way is not Way.QUANTIZE_AT_SOURCE or box.rows * box.cols <= MOST_QUANTIZED_VALUES:
            yield move
            continue
        step = max(1, MOST_QUANTIZED_VALUES // (BLOCK * box.cols)) * BLOCK
        for top in range(box.top, box.bottom, step):
            band = box._replace(top=top, bottom=min(top + step, box.bottom))
            yield move._replace(piece=Region(move.piece.spec, band, move.piece.grid))


def _way(source: TensorSpec, parts: list[tuple[Share, Box]], region: Region, regrid: bool) -> Way | str:
    """The way to fill `region` from `parts`, or the reason that there is none."""
    if source.shape != region.spec.shape:
        return f"its shape is {list(source.shape)} in the trainer and {list(region.spec.shape)} in the receiver"
    boxes = [box for _, box in parts]
    if boxes != [region.box] and not cover_once(boxes, region.box):
        return f"the trainer's ranks do not hold each element of {region.box} exactly once"
    if region.spec.format.block is None:
        return _way_into_plain(source.format, region.spec.format)
    if source.format.block is None:
        return _way_to_quantize(source.format, boxes, region)
    return _way_between_blocks(source.format, parts, region, regrid)


def _way_to_quantize(have: Format, boxes: list[Box], region: Region) -> Way | str:
    """The way from an unquantized tensor into a quantized region."""
    want = region.spec.format
    if have.dtype not in FLOATS or want.scale != "float32":
        return f"{have} cannot be quantized to {want}"
    # A block's scale depends on all of it, so a sender can quantize only blocks that it holds whole.
    if region.grid == ALIGNED and region.box.starts_on_a_block and _first_cut(boxes, region) is None:
        return Way.QUANTIZE_AT_SOURCE
    return Way.QUANTIZE_ON_ARRIVAL


def _way_between_blocks(have: Format, parts: list[tuple[Share, Box]], region: Region, regrid: bool) -> Way | str:
    """The way from a quantized tensor into a quantized region."""
    want = region.spec.format
    if have != want and want.scale != "float32":
        return f"{have} cannot be stored as {want}"
    cut = _first_cut([box for _, box in parts], region)
    if cut is None:
        cut = next((f"at {box}" for share, box in parts if share.grid != region.grid), None)
    if cut is None:
        return Way.EXACT if have == want else Way.WIDEN_SCALES
    if regrid and want.scale == "float32":
        return Way.REGRID
    return (
        f"the two sides' {BLOCK}x{BLOCK} blocks do not line up {cut}: a block straddles a head, gate/up or shard "
        "boundary. `fp8sync check` lists parallel sizes that work; regrid=True requantizes such tensors"
    )


def _way_into_plain(have: Format, want: Format) -> Way | str:
    """The way into an unquantized region."""
    if have == want:
        return Way.EXACT
    if want.dtype in FLOATS and have.block:
        return Way.DEQUANTIZE
    if want.dtype in FLOATS and have.dtype in FLOATS:
        return Way.CAST
    return f"it is {have} in the trainer and {want} in the receiver"


def _first_cut(boxes: list[Box], region: Region) -> str | None:
    """Where two pieces meet inside one of the region's blocks. They tile it, so their starts tell."""
    grid_row, grid_col = region.grid
    for box in boxes:
        if box.top != region.box.top and (box.top - grid_row) % BLOCK:
            return f"at row {box.top}"
        if box.left != region.box.left and (box.left - grid_col) % BLOCK:
            return f"at column {box.left}"
    return None
