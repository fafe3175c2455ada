"""Where a receiver's pieces land, and the conversions that follow for those that cannot land in place."""

from collections import defaultdict

import numpy as np
import torch

from fp8sync.bridge.formats import BLOCK, DTYPES, Grid, Recipe, Region, forward_dtype, fp8_block
from fp8sync.bridge.heartbeat import Pulse
from fp8sync.bridge.layout import Arena, Held, Layout, Memory
from fp8sync.bridge.plan.planner import Move, Plan, Way, in_bands, summarize_ways
from fp8sync.bridge.protocol.messages import Piece

_SCRATCH = -1  # the index of the scratch buffer, which is appended to the layout's


class Conversions:
    """Says where each piece of a plan lands, and converts those that do not arrive in their final form.

    Exact pieces land in live memory. The rest land in scratch memory as they were sent, until `convert`.
    """

    def __init__(self, layout: Layout, plan: Plan, recipe: Recipe) -> None:
        self.layout = layout
        self._recipe = recipe
        self.wanted: dict[int, list[Piece]] = defaultdict(list)  # by sender
        self.places: dict[int, list[Held]] = defaultdict(list)  # where each of those lands
        inexact = (move for move in plan.moves if move.way is not Way.EXACT)
        self.converted = summarize_ways((move.piece.spec.name, move.way.value) for move in inexact)
        # The pieces in scratch memory, by the index of the region that they fill and the way.
        self._pending: dict[tuple[int, Way], list[Held]] = defaultdict(list)
        arena = Arena(_SCRATCH)
        for move in in_bands(plan.moves):
            name = move.piece.spec.name
            place = self._place(move, arena)
            at_source = move.way is Way.QUANTIZE_AT_SOURCE
            on_arrival = move.way is Way.QUANTIZE_ON_ARRIVAL
            self.wanted[move.sender].append(Piece(name, move.piece.box, at_source, place.transposed, on_arrival))
            self.places[move.sender].append(place)
        self._scratch = arena.allocate(layout.device)

    @property
    def converted_here(self) -> list[str]:
        """The tensors that are converted after they have been verified."""
        return list(dict.fromkeys(self.layout.held[target].spec.name for target, _ in self._pending))

    @property
    def requantized(self) -> list[str]:
        """Those of them that go into FP8 or come out of it."""
        targets = [target for target, way in self._pending if way not in (Way.CAST, Way.WIDEN_SCALES)]
        return list(dict.fromkeys(self.layout.held[target].spec.name for target in targets))

    def _place(self, move: Move, arena: Arena) -> Held:
        """Where the piece of `move` lands. One that needs converting gets room in `arena`, and is noted for later."""
        live = self.layout.held[move.target].part(move.piece.box)
        if move.way in (Way.EXACT, Way.QUANTIZE_AT_SOURCE):
            return live
        if move.way is Way.WIDEN_SCALES:
            # The data goes straight to its place, and only the scales wait.
            place = live._replace(spec=move.piece.spec, scale=arena.scales(move.piece, live.transposed))
        else:
            place = arena.hold(move.piece, live.transposed)
        self._pending[move.target, move.way].append(place)
        return place

    def locate(self) -> Memory:
        """The layout's buffers as they are now, followed by the scratch buffer."""
        buffers, addresses = self.layout.locate()
        return Memory([*buffers, self._scratch], np.append(addresses, self._scratch.data_ptr()))

    def convert(self, memory: Memory, pulse: Pulse) -> dict[str, float]:
        """Fill the regions whose pieces are in scratch memory. Returns the largest change in each re-gridded tensor."""
        errors: dict[str, float] = {}
        for (index, way), pieces in self._pending.items():
            target = self.layout.held[index]
            if way is Way.WIDEN_SCALES:
                _widen_scales(target, pieces, memory)
                continue
            values = _assemble(target.region, pieces, memory)
            if way is Way.QUANTIZE_ON_ARRIVAL:
                stored = pieces[0].spec.format.dtype
                values = values.to(DTYPES[forward_dtype(stored, self._recipe.compute_dtype)])
            self._store(values, target, memory)
            if way is Way.REGRID:
                error = float((_decode(target, memory) - values).abs().max())
                errors[target.spec.name] = max(error, errors.get(target.spec.name, 0.0))
            pulse()
        return errors

    def _store(self, values: torch.Tensor, target: Held, memory: Memory) -> None:
        """Write `values` in the target's format."""
        if target.scale is None:
            (data,) = target.views(memory.buffers)
            data.copy_(values)
        else:
            data, scales = target.views(memory.buffers)
            data[:], scales[:] = fp8_block.quantize(values, self._recipe.power_of_two, _inset(target))


def _widen_scales(target: Held, pieces: list[Held], memory: Memory) -> None:
    for piece in pieces:
        _, narrow = piece.views(memory.buffers)
        _, wide = target.part(piece.box).views(memory.buffers)
        wide.copy_(narrow)


def _inset(held: Held) -> Grid:
    """How far into its first block a region starts."""
    grid_row, grid_col = held.grid
    return (held.box.top - grid_row) % BLOCK, (held.box.left - grid_col) % BLOCK


def _decode(held: Held, memory: Memory) -> torch.Tensor:
    """A region's values: dequantized if it has scales, else a view."""
    if held.scale is None:
        (data,) = held.views(memory.buffers)
        return data
    data, scales = held.views(memory.buffers)
    return fp8_block.dequantize(data, scales, _inset(held))


def _assemble(region: Region, pieces: list[Held], memory: Memory) -> torch.Tensor:
    """The values of `region` as one matrix, from the pieces that tile it."""
    if len(pieces) == 1:
        return _decode(pieces[0], memory)
    format = pieces[0].spec.format
    dtype = torch.float32 if format.block else DTYPES[format.dtype]
    values = torch.empty(region.box.rows, region.box.cols, dtype=dtype, device=memory.buffers[_SCRATCH].device)
    for piece in pieces:
        values[piece.box.within(region.box)] = _decode(piece, memory)
    return values
