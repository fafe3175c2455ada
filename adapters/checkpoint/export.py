"""Writing a quantized Hugging Face checkpoint straight from a sharded trainer."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fp8sync.adapters.checkpoint.contents import Contents, ExportedTensor, contents_of
from fp8sync.adapters.checkpoint.description import Settings, joined, set_dtype
from fp8sync.adapters.checkpoint.filling import FileFiller
from fp8sync.adapters.checkpoint.folder import CONFIG
from fp8sync.adapters.checkpoint.heads import settle_tie
from fp8sync.adapters.checkpoint.origin import Origin, checkpoint_at
from fp8sync.adapters.checkpoint.reader import CheckpointSource
from fp8sync.adapters.checkpoint.tokenizer import overlaid, with_tokenizer
from fp8sync.adapters.checkpoint.writer import SHARD_BYTES, Blueprint, flush
from fp8sync.adapters.models.choice import Choice
from fp8sync.adapters.models.config import MODELOPT_FILE, ModelConfig
from fp8sync.adapters.models.declared import Declared
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import Recipe, Region, dtype_name
from fp8sync.bridge.heartbeat import patiently
from fp8sync.bridge.interfaces import Source, recipe_of
from fp8sync.bridge.layout import Held
from fp8sync.bridge.options import Options
from fp8sync.bridge.payload.revision import Revision, write_counts
from fp8sync.bridge.plan.catalog import Catalog, Entry, build_catalog
from fp8sync.bridge.sender.assembly import Assembly, assembled
from fp8sync.transport.files import lock

_LOCK = ".fp8sync-lock"


def export_checkpoint(
    source: Source,
    folder: str | os.PathLike[str],
    *,
    format: str | None = None,
    only: str | None = None,
    base: str | os.PathLike[str] | None = None,
    tokenizer: Any = None,
    ignore: Iterable[str] = (),
    regrid: bool = False,
    shard_bytes: int = SHARD_BYTES,
    timeout: float = 600.0,
) -> None:
    """Write the source's weights into `folder`, as a quantized checkpoint. `folder` appears only once it is whole.

    Call it on every rank. Each writes its own part through one 32 MiB buffer, so all must see `folder`.

    `format`, `only` and `ignore` choose each layer's format, as in `quantization_config`. A tensor that is already in
    that format is written byte for byte; where shards or fused parts do not allow that, `regrid` requantizes it.
    Tensors that the trainer lacks are copied from the checkpoint `base`, a folder or hub id, and are not quantized.

    The config is the trainer's. The tokenizer is the one that the model was loaded beside, unless `tokenizer` gives
    another: a tokenizer or processor of transformers, or a folder.
    """
    choice = Choice.of(format, only)
    ignored = [ignore] if isinstance(ignore, str) else list(ignore)
    folder = Path(os.path.realpath(folder))
    partial = folder.parent / f".{folder.name}.fp8sync-partial"

    origin: Origin = getattr(source, "origin", None) or Origin(base)

    async def export(assembly: Assembly) -> None:
        team, layout, catalog, pulse = assembly
        original = patiently(lambda: checkpoint_at(base, origin), pulse) if base else None
        own_files = source.files()
        base_files = original.files() if original else {}
        config = joined(_settings(own_files), _settings(base_files))
        if source.compute_dtype:
            set_dtype(config, dtype_name(source.compute_dtype))
        specs = [entry.spec for entry in catalog.entries]
        contents = contents_of(specs, original.specs if original else [], config, ignored, choice, _declared(source))
        stored = [spec for each in (*contents.own, *contents.extra) for spec in each.stored]
        Catalog([Entry(spec, []) for spec in stored], []).validate(senders=0)  # so that the folder can be sent
        blueprint = Blueprint(stored, shard_bytes)

        def places(targets: list[ExportedTensor]) -> list[Held]:
            return [held for target in targets for held in target.places(blueprint)]

        fillers = [FileFiller(assembly, places(contents.own), recipe_of(source), regrid=regrid)]
        if original and contents.extra:
            theirs = build_catalog([[Region(spec, spec.box) for spec in original.specs]])  # all the first rank's
            of_base = Assembly(team, original.layout(), theirs, pulse)
            fillers.append(FileFiller(of_base, places(contents.extra), Recipe(), regrid=regrid))

        def create() -> None:
            _require_vacant(folder, [source, original])
            files = patiently(lambda: with_tokenizer(overlaid(base_files, own_files), tokenizer, origin), pulse)
            _claim(partial, cleanups)
            blueprint.require_room(partial)
            blueprint.create(partial, _with_config(files, contents), pulse)

        def publish() -> None:
            settle_tie(partial, blueprint, pulse)
            flush(*partial.rglob("*"), partial, pulse=pulse)
            partial.rename(folder)
            (folder / _LOCK).unlink()

        with contextlib.ExitStack() as cleanups:
            await assembly.on_first_rank(create)
            revision = Revision(layout.revision) if layout.revision else None
            layout.exchange()
            revision = revision or Revision(write_counts(layout.locate().buffers))
            for filler in fillers:
                await filler.run([partial / name for name in blueprint.names])
            revision.require_unchanged()
            await assembly.on_first_rank(publish)

    assembled(source, Options(timeout=timeout), export)


def _settings(files: Mapping[str, bytes]) -> Settings:
    try:
        settings = json.loads(files.get(CONFIG, b"{}"))
    except ValueError as error:
        raise InputError(f"the source's {CONFIG} is not valid JSON: {error}") from None
    if not isinstance(settings, dict):
        raise InputError(f"the source's {CONFIG} must hold a JSON object")
    return settings


def _with_config(files: Mapping[str, bytes], contents: Contents) -> dict[str, bytes]:
    kept = {name: each for name, each in files.items() if name != MODELOPT_FILE or contents.keeps_quantization_config}
    return kept | {CONFIG: json.dumps(contents.config, indent=2).encode()}


def _declared(source: Source) -> Declared | None:
    """Only a checkpoint's config is known to describe its tensors. A trainer's is that of the model it began with."""
    if isinstance(source, CheckpointSource) and (source.folder / CONFIG).is_file():
        return ModelConfig.read(source.folder).declared
    return None


def _require_vacant(folder: Path, inputs: Iterable[Source | None]) -> None:
    if any(isinstance(each, CheckpointSource) and each.folder == folder for each in inputs):
        raise InputError(f"{folder} is the checkpoint that is being read: export to a new folder")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder")
    if folder.is_mount():
        raise InputError(f"{folder} is a mount point, which cannot be replaced: export to a new folder inside it")


def _claim(partial: Path, cleanups: contextlib.ExitStack) -> None:
    """Make `partial` an empty folder that no other export uses. `cleanups` removes it, unless it has been renamed."""
    try:
        partial.mkdir(parents=True, exist_ok=True)
        cleanups.enter_context(lock(partial / _LOCK))
    except BlockingIOError:
        raise InputError(f"another export is writing {partial}") from None
    except OSError as error:
        raise InputError(f"cannot write in {partial.parent}: {error.strerror}") from None
    cleanups.callback(shutil.rmtree, partial, ignore_errors=True)
    for path in partial.iterdir():  # left by an export that was killed
        if path.is_dir():
            shutil.rmtree(path)
        elif path.name != _LOCK:
            path.unlink()
