"""Writing each rank's pieces to their places in a checkpoint's files, as if those were a receiver's memory."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from fp8sync.adapters.checkpoint.decoding import decoded_catalog, decoded_layout
from fp8sync.adapters.checkpoint.writer import flush
from fp8sync.adapters.models.fusion import sharing_a_scale
from fp8sync.bridge.formats import Format, Recipe, Region, TensorSpec
from fp8sync.bridge.kernels.tiles import Tiles
from fp8sync.bridge.layout import Held, Layout
from fp8sync.bridge.payload import buckets
from fp8sync.bridge.payload.amaxes import Amaxes
from fp8sync.bridge.payload.feeding import Reader, read_weights
from fp8sync.bridge.payload.replicas import Replicas
from fp8sync.bridge.payload.route import Route
from fp8sync.bridge.plan.comparison import Comparison
from fp8sync.bridge.plan.planner import Move, Problem, Way, in_buckets, plan
from fp8sync.bridge.plan.replicas import replica_groups
from fp8sync.bridge.plan.shared_scales import Sharing, pool_for, settle, sharing_of
from fp8sync.bridge.protocol.messages import Piece
from fp8sync.bridge.sender.agreement import Halted
from fp8sync.bridge.sender.assembly import Assembly

_BUFFER_BYTES = 32 << 20
_DECODED_BYTES = 64 << 20  # of BF16 that is converted before any of it is written
_FILE_BITS = 48  # a tile's "address" is its file's number and its offset there


class _Work(NamedTuple):
    """All ranks' moves into some of the places."""

    places: Sequence[Held]
    moves: list[Move]
    sharing: Mapping[str, Sharing]
    compared: set[str]  # the tensors that go as they are, in several pieces under one scale


class FileFiller:
    """Fills `places` from a source. Making it refuses what cannot be written. All ranks make it and run it alike."""

    def __init__(self, assembly: Assembly, places: Sequence[Held], recipe: Recipe, *, regrid: bool) -> None:
        self._assembly = assembly
        self._recipe = recipe
        stored = {entry.spec.name: entry.spec.format for entry in assembly.catalog.entries}
        converted = {held.spec.name for held in places if _differ(stored[held.spec.name], held.spec.format)}
        if regrid:
            trial = self._plan(assembly, [held for held in places if held.spec.name not in converted], regrid=True)
            converted |= {move.piece.spec.name for move in trial.moves if move.way in (Way.REGRID, Way.INVERT_SCALE)}
        self._decoding = assembly._replace(catalog=decoded_catalog(assembly.catalog))
        self._direct = self._plan(assembly, [held for held in places if held.spec.name not in converted])
        self._decoded = self._plan(self._decoding, [held for held in places if held.spec.name in converted])

    def _plan(self, assembly: Assembly, places: Sequence[Held], *, regrid: bool = False) -> _Work:
        regions = [held.region for held in places]
        specs = list({held.spec.name: held.spec for held in places}.values())
        offered = {entry.spec.name: entry.spec.format for entry in assembly.catalog.entries}
        # vLLM brings fused parts in per-tensor FP8 to one scale as it loads them, but not those in NVFP4.
        agreeing = [spec for spec in specs if spec.format.tensor_scale or not offered[spec.name].block]
        sharing = sharing_of(specs, sharing_a_scale(agreeing))
        whole = plan(assembly.catalog, regions, regrid=regrid)
        compared = settle(whole, regions, sharing, regrid=regrid)
        # Files cannot convert what arrives, so each piece must leave finished.
        for move in whole.moves if not regrid else ():
            if move.way not in (Way.EXACT, Way.QUANTIZE_AT_SOURCE, Way.CAST):
                way_out = "regrid=True requantizes it" if move.piece.spec.format.block else "send it instead"
                reason = f"no one rank can write it, as it must be {move.way.value}; {way_out}"
                whole.problems.append(Problem(move.piece.spec.name, reason))
        whole.require_sound()
        return _Work(places, list(in_buckets(whole.moves, regions)), sharing, compared)

    async def run(self, paths: Sequence[Path]) -> None:
        team, layout, catalog, pulse = self._assembly
        work = self._direct
        amaxes = await self._agree_on_amaxes(self._assembly, work)
        written = {held.spec.name for held in (*work.places, *self._decoded.places)}
        left_out = {entry.spec.name for entry in catalog.entries} - written
        replicas = Replicas(replica_groups(catalog, left_out), team.rank, pulse)
        own_moves = [move for move in work.moves if move.sender == team.rank]
        route = self._write(work, own_moves, layout, amaxes, paths, replicas)
        if failure := await replicas.compare(team, "export"):
            raise Halted(failure)
        if work.compared:
            await team.agree("scales", route.compared_scales, bytes, self._require_equal_scales, None)
        del route
        if self._decoded.moves:
            await self._write_decoded(paths)
        layout.require_unchanged()
        flush(*paths, pulse=pulse)

    async def _write_decoded(self, paths: Sequence[Path]) -> None:
        work = self._decoded
        regions = [held.region for held in work.places]
        moves = [
            band._replace(way=move.way)
            for move in work.moves
            if move.sender == self._assembly.team.rank
            for band in in_buckets([move._replace(way=Way.QUANTIZE_AT_SOURCE)], regions)  # even if it stays BF16
        ]
        layout = decoded_layout(self._assembly.layout, [move.piece for move in moves])
        amaxes = await self._agree_on_amaxes(self._decoding._replace(layout=layout), work)
        for batch in _batches(moves):
            self._write(work, batch, layout, amaxes, paths)

    async def _agree_on_amaxes(self, assembly: Assembly, work: _Work) -> Amaxes | None:
        team, layout, catalog, pulse = assembly
        quantized = {move.piece.spec.name for move in work.moves if move.way is Way.QUANTIZE_AT_SOURCE}
        pool = pool_for(catalog, {name: shared for name, shared in work.sharing.items() if name in quantized})
        if not pool.size:
            return None
        amaxes = Amaxes(pool, layout.device, self._recipe.compute_dtype)
        amaxes.measure(layout, layout.locate(), pulse)
        await amaxes.agree(team, "export")
        return amaxes

    async def _require_equal_scales(self, by_rank: list[bytes]) -> None:
        """Each rank has sent the shared scales of its compared pieces, in the order of its moves."""
        work = self._direct
        compared = defaultdict(list)
        for sender, piece, target, _ in work.moves:
            if piece.spec.name in work.compared:
                compared[sender].append(Region(work.places[target].spec, piece.box))
        comparison = Comparison(compared, work.sharing)
        for sender, scales in enumerate(by_rank):
            comparison.take(sender, scales)
        comparison.require_equal()

    def _write(
        self,
        work: _Work,
        moves: Sequence[Move],
        layout: Layout,
        amaxes: Amaxes | None,
        paths: Sequence[Path],
        *others: Reader,
    ) -> Route:
        pulse = self._assembly.pulse
        places = [work.places[move.target].part(move.piece.box) for move in moves]
        pieces = [_piece(place.spec, move, place.transposed, work) for move, place in zip(moves, places, strict=True)]
        route = Route(pieces, layout, self._recipe, buckets.BUCKET_BYTES, amaxes)
        read_weights([route, *others], layout, layout.locate(), pulse)
        route.prepare(pulse)
        tiles = Tiles(places, torch.device("cpu"))
        addresses = tiles.bind(np.arange(len(paths)) << _FILE_BITS).array
        buffer = torch.empty(_BUFFER_BYTES, dtype=torch.uint8, device=layout.device)
        with contextlib.ExitStack() as stack:
            files = [stack.enter_context(path.open("r+b", buffering=0)).fileno() for path in paths]
            for span in tiles.buckets(_BUFFER_BYTES):
                position, size = tiles.extent(span)
                route.payload.write(span, buffer.data_ptr())
                packed = buffer[:size].cpu().numpy()
                for tile in span:
                    _write_tile(files, *addresses[tile].tolist(), packed=packed[tiles.positions[tile] - position :])
                pulse()
        return route


def _differ(stored: Format, wanted: Format) -> bool:
    """Whether a quantized tensor must be decoded."""
    return stored.block is not None and (wanted.block is None or wanted.scheme is not stored.scheme)


def _piece(spec: TensorSpec, move: Move, transposed: bool, work: _Work) -> Piece:
    if move.way is Way.EXACT:
        return Piece(spec.name, move.piece.box, False, transposed, compared=spec.name in work.compared)
    return Piece(spec.name, move.piece.box, True, transposed, format=spec.format)


def _batches(moves: Sequence[Move]) -> Iterator[list[Move]]:
    batch: list[Move] = []
    size = 0
    for move in moves:
        batch.append(move)
        size += move.piece.nbytes
        if size >= _DECODED_BYTES or move is moves[-1]:
            yield batch
            batch = []
            size = 0


def _write_tile(files: list[int], address: int, stride: int, rows: int, width: int, *, packed: np.ndarray) -> None:
    """Write the tile that `packed` starts with.

    It takes plain writes, not a map: ranks on other machines write the rest of the same pages.
    """
    file, offset = divmod(address, 1 << _FILE_BITS)
    if stride == width:
        # With no gaps between the rows, one write does for all.
        width *= rows
        rows = 1
    for row in range(rows):
        data = packed[row * width : (row + 1) * width].data
        if os.pwrite(files[file], data, offset + row * stride) != width:
            raise OSError("a write was cut short: is the disk full?")
