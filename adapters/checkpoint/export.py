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
from fp8sync.bridge import kernels
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import FP8, Recipe, Region, TensorSpec
from fp8sync.bridge.interfaces import Pulse, Source, recipe_of
from fp8sync.bridge.kernels.tiles import Tiles
from fp8sync.bridge.layout import Held, Layout
from fp8sync.bridge.options import Options
from fp8sync.bridge.plan.catalog import Catalog, build_catalog
from fp8sync.bridge.plan.planner import Problem, Way, plan
from fp8sync.bridge.protocol.messages import Piece
from fp8sync.bridge.sender.assembly import Assembly, assembled
from fp8sync.bridge.sender.route import Route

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
    """Call it on every rank. Each writes its own part through one 32 MiB buffer, so all must see `folder`.

    Tensors that the trainer lacks are copied from the checkpoint `base`. A model with no FP8 parameter is
    quantized, but for the modules in `ignore`. `folder` appears only once it is whole.
    """
    folder = Path(folder).absolute()
    partial = folder.with_name(f".{folder.name}.fp8sync-partial")

    async def export(assembly: Assembly) -> None:
        team, layout, catalog, pulse = assembly
        original = CheckpointSource(base) if base else None
        files = {**source.files(), **(original.files() if original else {})}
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
            paths = [partial / name for name in blueprint.names]
            _write(layout, catalog, team.rank, blueprint.held[: len(own)], paths, recipe_of(source), pulse)
            if original and extra and team.rank == 0:
                theirs = build_catalog([[Region(spec, spec.box) for spec in original.specs]])
                _write(original.layout(), theirs, 0, blueprint.held[len(own) :], paths, Recipe(), pulse)
            await assembly.on_first_rank(publish)
        except BaseException:
            if team.rank == 0:
                shutil.rmtree(partial, ignore_errors=True)
            raise

    assembled(source, Options(timeout=timeout), export)


def _as_exported(specs: list[TensorSpec], ignore: Iterable[str]) -> list[TensorSpec]:
    ignored = set(quantization_config(specs, ignore)["ignored_layers"])
    modules = {spec.name: module for group in fused_groups(specs) for module, spec in group.items()}
    return [
        TensorSpec(spec.name, spec.shape, FP8) if modules.get(spec.name, "lm_head") not in ignored else spec
        for spec in specs
    ]


def _lacking(theirs: Sequence[TensorSpec], own: Sequence[TensorSpec], config: dict[str, object]) -> list[TensorSpec]:
    """Not a tied head or stacked experts, which would be stale twins of tensors that the trainer has."""
    known = {spec.name for spec in own} | ({"lm_head.weight"} if config.get("tie_word_embeddings") else set())
    for parent in {spec.name.partition(".experts.")[0] for spec in own if ".experts." in spec.name}:
        known |= {f"{parent}.experts.{kind}_proj{end}" for kind in ("gate_up", "down") for end in ("", ".weight")}
    return [spec for spec in theirs if spec.name not in known]


def _write(
    layout: Layout, catalog: Catalog, rank: int, held: Sequence[Held], paths: list[Path], recipe: Recipe, pulse: Pulse
) -> None:
    moves = plan(catalog, [part.region for part in held])
    moves.problems += [
        Problem(move.piece.spec.name, f"no one rank can write it, as it must be {move.way.value}; send it instead")
        for move in moves.moves
        if move.way not in (Way.EXACT, Way.QUANTIZE_AT_SOURCE)
    ]
    moves.require_sound()
    own = [move for move in moves.moves if move.sender == rank]
    route = Route([Piece(m.piece.spec.name, m.piece.box, m.way is not Way.EXACT) for m in own], layout, *recipe)
    route.prepare(layout, layout.locate(), verify=True, snapshot=False, pulse=pulse)
    tiles = Tiles([held[move.target].part(move.piece.box) for move in own], torch.device("cpu"))
    places = tiles.bind(np.arange(len(paths)) << _FILE_BITS).array
    buffer = torch.empty(_BUFFER_BYTES, dtype=torch.uint8, device=layout.device)
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(path.open("r+b", buffering=0)).fileno() for path in paths]
        for span in tiles.frames(_BUFFER_BYTES):
            position, size = tiles.extent(span)
            kernels.copy(route.table, route.tiles.packed, span, target_base=buffer.data_ptr() - position)
            packed = buffer[:size].cpu().numpy()
            for tile in span:
                _write_tile(files, *places[tile].tolist(), packed=packed[tiles.positions[tile] - position :])
            pulse()
        flush(*paths, pulse=pulse)


def _write_tile(files: list[int], address: int, stride: int, rows: int, width: int, *, packed: np.ndarray) -> None:
    """With plain writes, not a map: ranks on other machines write the rest of the same pages."""
    file, offset = divmod(address, 1 << _FILE_BITS)
    rows, width = (1, rows * width) if stride == width else (rows, width)
    for row in range(rows):
        if os.pwrite(files[file], packed[row * width : (row + 1) * width].data, offset + row * stride) != width:
            raise OSError("a write was cut short: is the disk full?")
