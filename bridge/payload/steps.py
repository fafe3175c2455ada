"""Deciding what each piece that a receiver asks for needs. It gets nothing but what was offered."""

import enum
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fp8sync.bridge.errors import PeerError
from fp8sync.bridge.formats import ALIGNED, FLOATS, Format, Region, TensorSpec, fits
from fp8sync.bridge.formats.elements import INDICES
from fp8sync.bridge.layout import Held, Layout
from fp8sync.bridge.low_rank import LowRank
from fp8sync.bridge.plan.planner import can_be_cast, can_be_made
from fp8sync.bridge.protocol.messages import Piece


class Readable(enum.Enum):
    """When a piece's source can be read."""

    ANY_TIME = enum.auto()
    ONCE = enum.auto()  # it is fed, so what is needed of it is kept for the sync
    AGAIN = enum.auto()  # it is fed again for each bucket, because keeping it would take too much memory


class PieceStep(NamedTuple):
    """A piece, where the trainer has it, and its region in the format in which it travels."""

    piece: Piece
    source: Held
    region: Region
    readable: Readable
    update: LowRank | None  # is added to `source`

    @property
    def casts_indices(self) -> bool:
        """Only the cast itself shows an overflow, so it is done before anything is sent."""
        return self.piece.convert and self.source.spec.format.dtype in INDICES


def steps_for(pieces: Sequence[Piece], layout: Layout, bucket_bytes: int) -> list[PieceStep]:
    by_name = defaultdict(list)
    for held in layout.held:
        by_name[held.spec.name].append(held)
    steps = []
    for piece in pieces:
        source = _find(piece, by_name.get(piece.name, ()))
        # What the receiver will quantize is screened as it lies in memory, so it must lie there merged.
        source, update = (source, None) if piece.finite else layout.unmerged(source)
        readable = Readable.ONCE if layout.fed_buffers(source) else Readable.ANY_TIME
        steps.append(PieceStep(piece, source, _as_sent(piece, source), readable, update))
    if layout.feed.can_be_bucketed and sum(step.region.nbytes for step in steps if _can_repeat(step)) > bucket_bytes:
        return [step._replace(readable=Readable.AGAIN) if _can_repeat(step) else step for step in steps]
    return steps


def _can_repeat(step: PieceStep) -> bool:
    """The planes of a quantized source may come in different buffers, and could not be screened one at a time."""
    return step.readable is Readable.ONCE and not (step.source.spec.format.block or step.casts_indices)


def _as_sent(piece: Piece, source: Held) -> Region:
    if not (piece.convert or piece.rescale):
        return source.region
    spec = TensorSpec(piece.name, source.spec.shape, piece.format)
    return Region(spec, piece.box, source.grid if piece.rescale else ALIGNED)


def _can_rescale(have: Format, want: Format) -> bool:
    """Whether the two formats differ at most in their last plane."""
    return can_be_made(want) and (have.dtype, have.block, have.columnwise) == (want.dtype, want.block, want.columnwise)


def _find(piece: Piece, candidates: Sequence[Held]) -> Held:
    """The memory of `piece` among the regions of its tensor."""
    for held in candidates:
        if held.box.overlap(piece.box) != piece.box:
            continue
        if _can_give(held.spec, piece):
            return held.part(piece.box)
    raise PeerError(f"the receiver asks for {piece.name} {piece.box}, which was not offered")


def _can_give(spec: TensorSpec, piece: Piece) -> bool:
    """Whether `piece` can be read, or converted, from a region of `spec` that holds it."""
    box = piece.box
    if piece.rescale and (piece.convert or not _can_rescale(spec.format, piece.format)):
        return False
    if not piece.convert:
        return not Region(spec, box).splits_a_block and (spec.format.shared_plane is not None or not piece.compared)
    format = piece.format
    if not piece.quantize:
        can_be_read = format.dtype in FLOATS if spec.format.block else can_be_cast(spec.format, format)
        return can_be_read and not (piece.compared or Region(spec, box).splits_a_block)
    if spec.format.dtype not in FLOATS or piece.compared or not (can_be_made(format) and fits(spec.shape, format)):
        return False
    if format.shared_plane is not None and len(list(spec.by_matrix(box))) > 1:
        return False
    region = Region(TensorSpec(spec.name, spec.shape, format), box)
    return format.grid_at(box.top, box.left) == ALIGNED and not region.splits_a_block
