"""Writing a Hugging Face FP8 checkpoint straight from a sharded trainer."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch

from fp8sync.adapters.checkpoint.reader import CheckpointSource
from fp8sync.adapters.checkpoint.writer import SHARD_BYTES, Blueprint, flush
from fp8sync.adapters.models.quantization import fused_groups, quantization_config
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import FP8, Recipe, Region, TensorSpec
from fp8sync.bridge.heartbeat import Pulse
from fp8sync.bridge.interfaces import Source, recipe_of
from fp8sync.bridge.kernels.tiles import Tiles
from fp8sync.bridge.layout import Held, Layout
from fp8sync.bridge.options import Options
from fp8sync.bridge.plan.catalog import Catalog, build_catalog
from fp8sync.bridge.plan.planner import Move, Problem, Way, in_bands, plan
from fp8sync.bridge.protocol.messages import Piece
from fp8sync.bridge.sender import bands
from fp8sync.bridge.sender.assembly import Assembly, assembled
from fp8sync.bridge.sender.route import Route, feed

_BUFFER_BYTES = 32 << 20
_FILE_BITS = 48  # a tile's "address" is its file's number and its offset there


def export_checkpoint(
    source: Source,
    folder: str | os.PathLike[str],
    *,
    base: str | os.PathLike[str] | None = None,
    ignore: Iterable[str] = (),
    shard_bytes: int = SHARD_BYTES,
    timeout: float = 600.0,
) -> None:
    """Write the source's weights into `folder`, as an FP8 checkpoint. `folder` appears only once it is whole.

    Call it on every rank. Each writes its own part through one 32 MiB buffer, so all must see `folder`.

    Tensors that the trainer lacks are copied from the checkpoint `base`. A model with no FP8 parameter is
    quantized, but for the modules in `ignore`.
    """
    folder = Path(folder).absolute()
    partial = folder.with_name(f".{folder.name}.fp8sync-partial")

    async def export(assembly: Assembly) -> None:
        team, layout, catalog, pulse = assembly
        original = CheckpointSource(base) if base else None
        files = dict(source.files())
        if original:
            files.update(original.files())
        config = json.loads(files.get("config.json", b"{}"))
        own = _as_exported([entry.spec for entry in catalog.entries], ignore)
        extra = _lacking(original.specs if original else [], own, config)
        blueprint = Blueprint([*own, *extra], shard_bytes)
        config["quantization_config"] = quantization_config([*own, *extra], as_stored=True)
        files["config.json"] = json.dumps(config, indent=2).encode()

        def create() -> None:
            if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
                raise InputError(f"{folder} exists and is not an empty folder")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            blueprint.require_room(partial)
            blueprint.create(partial, files, pulse)

        def publish() -> None:
            flush(*partial.iterdir(), partial, pulse=pulse)
            partial.rename(folder)

        try:
            await assembly.on_first_rank(create)
            layout.exchange()
            paths = [partial / name for name in blueprint.names]
            own_places = blueprint.hold(own)
            extra_places = blueprint.hold(extra)
            _write(layout, catalog, team.rank, own_places, paths, recipe_of(source), pulse)
            if original and extra and team.rank == 0:
                theirs = build_catalog([[Region(spec, spec.box) for spec in original.specs]])
                _write(original.layout(), theirs, 0, extra_places, paths, Recipe(), pulse)
            await assembly.on_first_rank(publish)
        except BaseException:
            if team.rank == 0:
                shutil.rmtree(partial, ignore_errors=True)
            raise

    assembled(source, Options(timeout=timeout), export)


def _as_exported(specs: list[TensorSpec], ignore: Iterable[str]) -> list[TensorSpec]:
    """`specs`, with FP8 as the format of each linear layer that the checkpoint's config does not ignore."""
    ignored = set(quantization_config(specs, ignore)["ignored_layers"])
    quantized = {spec.name for group in fused_groups(specs) for module, spec in group.items() if module not in ignored}
    return [TensorSpec(spec.name, spec.shape, FP8) if spec.name in quantized else spec for spec in specs]


def _lacking(theirs: Sequence[TensorSpec], own: Sequence[TensorSpec], config: dict[str, object]) -> list[TensorSpec]:
    """The tensors of the base checkpoint that the trainer lacks.

    A tied head and stacked experts do not count: they would be stale twins of tensors that the trainer has.
    """
    known = {spec.name for spec in own}
    if config.get("tie_word_embeddings"):
        known.add("lm_head.weight")
    layers_with_experts = {spec.name.partition(".experts.")[0] for spec in own if ".experts." in spec.name}
    for layer in layers_with_experts:
        for stack in (f"{layer}.experts.gate_up_proj", f"{layer}.experts.down_proj"):
            known |= {stack, f"{stack}.weight"}
    return [spec for spec in theirs if spec.name not in known]


def _moves_of(rank: int, catalog: Catalog, held: Sequence[Held]) -> list[Move]:
    """This rank's part in filling `held`. Files cannot convert what arrives, so each piece must leave finished."""
    whole_plan = plan(catalog, [part.region for part in held])
    for move in whole_plan.moves:
        if move.way not in (Way.EXACT, Way.QUANTIZE_AT_SOURCE):
            reason = f"no one rank can write it, as it must be {move.way.value}; send it instead"
            whole_plan.problems.append(Problem(move.piece.spec.name, reason))
    whole_plan.require_sound()
    return [move for move in in_bands(whole_plan.moves, [part.region for part in held]) if move.sender == rank]


def _write(
    layout: Layout, catalog: Catalog, rank: int, held: Sequence[Held], paths: list[Path], recipe: Recipe, pulse: Pulse
) -> None:
    """Write this rank's pieces to their places in the files, as if those were a receiver's memory."""
    moves = _moves_of(rank, catalog, held)
    pieces = [Piece(move.piece.spec.name, move.piece.box, quantize=move.way is not Way.EXACT) for move in moves]
    route = Route(pieces, layout, *recipe, window_bytes=bands.WINDOW_BYTES)
    feed([route], layout, pulse)
    route.prepare(layout, layout.locate(), verify=True, snapshot=False, pulse=pulse)
    tiles = Tiles([held[move.target].part(move.piece.box) for move in moves], torch.device("cpu"))
    places = tiles.bind(np.arange(len(paths)) << _FILE_BITS).array
    buffer = torch.empty(_BUFFER_BYTES, dtype=torch.uint8, device=layout.device)
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(path.open("r+b", buffering=0)).fileno() for path in paths]
        for span in tiles.frames(_BUFFER_BYTES):
            position, size = tiles.extent(span)
            route.cargo().pack_at(span, buffer.data_ptr())
            packed = buffer[:size].cpu().numpy()
            for tile in span:
                _write_tile(files, *places[tile].tolist(), packed=packed[tiles.positions[tile] - position :])
            pulse()
        layout.require_unchanged()
        flush(*paths, pulse=pulse)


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
