"""`fp8sync export`: writes a quantized copy of a checkpoint."""

import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from fp8sync.adapters.checkpoint import CheckpointSource, export_checkpoint
from fp8sync.adapters.models.choice import UNQUANTIZED
from fp8sync.adapters.models.config import ModelConfig
from fp8sync.adapters.models.coverage import NOTHING, coverage
from fp8sync.adapters.models.quantization import require_matches
from fp8sync.cli import common


def export(
    model_dir: Annotated[Path, typer.Argument(help="A folder of safetensors files.", metavar="MODEL_DIR")],
    out: Annotated[Path, typer.Option(help="A new or empty folder. It is filled only once the export is whole.")],
    format: common.FormatName = None,
    only: common.Only = None,
    ignore: common.Ignore = None,
    base: Annotated[Path | None, typer.Option(help="A checkpoint that has the tensors which MODEL_DIR lacks.")] = None,
    tokenizer: Annotated[Path | None, typer.Option(help="A folder with the tokenizer, if not MODEL_DIR.")] = None,
    regrid: Annotated[bool, typer.Option("--regrid", help="Requantize fused parts whose scales differ.")] = False,
) -> None:
    """Write a checkpoint that stock vLLM loads."""
    source = CheckpointSource(model_dir)
    own_list = ModelConfig.read(model_dir).ignored.entries if "config.json" in source.files() else []
    require_matches(ignore or [], source.specs)
    # As in `fp8sync config`, the list in the config counts where the weights are not quantized yet.
    is_quantized = any(spec.format.block for spec in source.specs)
    excluded = [*(ignore or []), *([] if is_quantized else own_list)]
    # Leave by an exception, so that a half-written checkpoint is removed.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    export_checkpoint(
        source, out, format=format, only=only, ignore=excluded, base=base, tokenizer=tokenizer, regrid=regrid
    )
    print(f"{out}: {common.size(sum(path.stat().st_size for path in out.glob('*.safetensors')))}")
    common.tell(NOTHING if format == UNQUANTIZED else coverage(CheckpointSource(out).specs))
