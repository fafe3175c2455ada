"""Where a receiver's pieces land, and the conversions that follow for those that cannot land in place."""

from collections import defaultdict
from collections.abc import Collection, Mapping

import numpy as np
import torch

from fp8sync.bridge.formats import DTYPES, FP8, Recipe, Region, forward_dtype
from fp8sync.bridge.heartbeat import Pulse
from fp8sync.bridge.kernels import values
from fp8sync.bridge.layout import Arena, Held, Layout, Memory
from fp8sync.bridge.plan.planner import AT_SOURCE, Move, Plan, Way, in_buckets, summarize_ways
from fp8sync.bridge.plan.shared_scales import Sharing, cell_numbers
from fp8sync.bridge.protocol.messages import Piece

_SCRATCH = -1  # the index of the scratch buffer, which is appended to the layout's
_RESCALED = (Way.WIDEN_SCALES, Way.INVERT_SCALE)
_ON_ARRIVAL = (Way.QUANTIZE_ON_ARRIVAL, Way.REGRID)


class Conversions:
    """Says where each piece of a plan lands, and converts those that do not arrive in their final form.

    Pieces that are exact, or that their sender converts, land in live memory. The rest land in scratch memory as they
    were sent, until `convert`. That memory is held only from `reserve` to `release`.
    `sharing` and `compared` are as `shared_scales` finds them.
    """

    def __init__(
        self, layout: Layout, plan: Plan, recipe: Recipe, sharing: Mapping[str, Sharing], compared: Collection[str]
    ) -> None:
        self.layout = layout
        self._recipe = recipe
        self._sharing = sharing
        self.wanted: dict[int, list[Piece]] = defaultdict(list)  # by sender
        self.places: dict[int, list[Held]] = defaultdict(list)  # where each of those lands
        self.pooled: dict[str, Sharing] = {}  # as in `Planned`
        inexact = (move for move in plan.moves if move.way is not Way.EXACT)
        self.converted = summarize_ways((move.piece.spec.name, move.way.value) for move in inexact)
        # The pieces in scratch memory, by the index of the region that they fill and the way.
        self._pending: dict[tuple[int, Way], list[Held]] = defaultdict(list)
        self._arena = Arena(_SCRATCH)
        # A sender can start its digest early only on the pieces before the first that it makes.
        moves = sorted(plan.moves, key=lambda move: move.way is Way.CAST)
        for move in in_buckets(moves, [held.region for held in layout.held]):
            name = move.piece.spec.name
            place = self._place(move, self._arena)
            at_source = move.way in AT_SOURCE
            piece = Piece(
                name=name,
                box=move.piece.box,
                convert=at_source,
                transposed=place.transposed,
                finite=move.way in _ON_ARRIVAL,
                format=place.spec.format if at_source or move.way in _RESCALED else FP8,
                compared=name in compared,
                rescale=move.way in _RESCALED,
            )
            self.wanted[move.sender].append(piece)
            self.places[move.sender].append(place)
            if at_source and name in sharing:
                self.pooled[name] = sharing[name]
        self._scratch: torch.Tensor | None = None

    @property
    def converted_here(self) -> list[str]:
        """The tensors that are converted after they have been verified."""
        return list(dict.fromkeys(self.layout.held[target].spec.name for target, _ in self._pending))

    def _place(self, move: Move, arena: Arena) -> Held:
        """Where the piece of `move` lands. One that needs converting gets room in `arena`, and is noted for later."""
        live = self.layout.held[move.target].part(move.piece.box)
        if move.way not in _ON_ARRIVAL:
            return live
        place = arena.hold(move.piece, live.transposed)
        self._pending[move.target, move.way].append(place)
        return place

    def reserve(self) -> None:
        """Take the scratch memory for one update. An engine that lacks the room refuses here, while it still serves."""
        if self._scratch is None:
            self._scratch = self._arena.allocate(self.layout.device)

    def release(self) -> None:
        self._scratch = None

    def locate(self) -> Memory:
        """The layout's buffers as they are now, followed by the scratch buffer."""
        assert self._scratch is not None
        buffers, addresses = self.layout.locate()
        return Memory([*buffers, self._scratch], np.append(addresses, self._scratch.data_ptr()))

    def convert(self, memory: Memory, pulse: Pulse) -> dict[str, float]:
        """Fill the regions whose pieces are in scratch memory. Returns the largest change in each re-gridded tensor."""
        amaxes = self._find_amaxes(memory, pulse)
        errors: dict[str, float] = {}
        for (index, way), pieces in self._pending.items():
            target = self.layout.held[index]
            assembled = self._values(target, pieces, memory)
            for box in values.matrices(target):
                amax = None
                if shared := self._sharing.get(target.spec.name):
                    cells = cell_numbers(target.spec, box)
                    amax = amaxes[shared.leader][cells.start : cells.stop]
                part = assembled[box.within(target.box)]
                values.encode(part, target.part(box), memory.buffers, amax, self._recipe.power_of_two)
            if way is Way.REGRID:
                error = float((values.decode(target, memory.buffers) - assembled).abs().max())
                errors[target.spec.name] = max(error, errors.get(target.spec.name, 0.0))
            pulse()
        return errors

    def _find_amaxes(self, memory: Memory, pulse: Pulse) -> dict[str, torch.Tensor]:
        """By leader: this rank's largest magnitudes under the shared scales that it makes anew."""
        amaxes: dict[str, torch.Tensor] = {}
        for (index, way), pieces in self._pending.items():
            target = self.layout.held[index]
            spec = target.spec
            if way is not Way.REGRID or spec.name not in self._sharing:
                continue
            leader = self._sharing[spec.name].leader
            if leader not in amaxes:
                count = len(cell_numbers(spec, spec.box))
                amaxes[leader] = torch.zeros(count, dtype=torch.float32, device=self.layout.device)
            assembled = self._values(target, pieces, memory)
            for box in values.matrices(target):
                cells = cell_numbers(spec, box)
                found = values.largest_magnitudes(assembled[box.within(target.box)], spec.format)
                amaxes[leader][cells.start : cells.stop].clamp_(min=found)
            pulse()
        return amaxes

    def _values(self, target: Held, pieces: list[Held], memory: Memory) -> torch.Tensor:
        """What `target` is to hold. Floats that will be quantized are rounded as the forward pass sees them."""
        assembled = _assemble(target.region, pieces, memory)
        sent = pieces[0].spec.format
        if sent.block is None:
            return assembled.to(DTYPES[forward_dtype(sent.dtype, self._recipe.compute_dtype)])
        return assembled


def _assemble(region: Region, pieces: list[Held], memory: Memory) -> torch.Tensor:
    """The values of `region` as one matrix, from the pieces that tile it."""
    if len(pieces) == 1:
        return values.decode(pieces[0], memory.buffers)
    format = pieces[0].spec.format
    dtype = torch.float32 if format.block else DTYPES[format.dtype]
    whole = torch.empty(region.box.rows, region.box.cols, dtype=dtype, device=memory.buffers[_SCRATCH].device)
    for piece in pieces:
        whole[piece.box.within(region.box)] = values.decode(piece, memory.buffers)
    return whole
