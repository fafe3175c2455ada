"""`fp8sync export`: writes a quantized copy of a checkpoint."""

import signal
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer

from fp8sync.adapters.checkpoint import CheckpointSource, export_checkpoint
from fp8sync.adapters.models.choice import UNQUANTIZED
from fp8sync.adapters.models.config import ModelConfig, read_json
from fp8sync.adapters.models.coverage import NOTHING, coverage
from fp8sync.adapters.models.quantization import require_matches
from fp8sync.adapters.torch import ModuleSource
from fp8sync.adapters.versions import PEFT
from fp8sync.bridge import InputError, Source
from fp8sync.bridge.errors import some
from fp8sync.cli import common


def export(
    model_dir: Annotated[Path, typer.Argument(help="A checkpoint's folder, or a PEFT adapter's.", metavar="MODEL_DIR")],
    out: Annotated[Path, typer.Option(help="A new or empty folder. It is filled only once the export is whole.")],
    format: common.FormatName = None,
    only: common.Only = None,
    ignore: common.Ignore = None,
    base: Annotated[
        str | None, typer.Option(help="The adapter's base, or a checkpoint with what MODEL_DIR lacks.")
    ] = None,
    tokenizer: Annotated[Path | None, typer.Option(help="A folder with the tokenizer, if not MODEL_DIR.")] = None,
    regrid: Annotated[bool, typer.Option("--regrid", help="Requantize fused parts whose scales differ.")] = False,
) -> None:
    """Write a checkpoint that stock vLLM loads. An adapter is merged into its base."""
    source: Source
    if (model_dir / "adapter_config.json").is_file():
        source, base = _merged(model_dir, base)
        tokenizer = tokenizer or (model_dir if (model_dir / "tokenizer_config.json").is_file() else None)
        own_list = []
    else:
        source = CheckpointSource(model_dir)
        own_list = [*ModelConfig.read(model_dir).ignored.entries] if "config.json" in source.files() else []
    specs = list({held.spec: None for held in source.layout().held})
    require_matches(ignore or [], specs)
    # As in `fp8sync config`, the list in the config counts where the weights are not quantized yet.
    is_quantized = any(spec.format.block for spec in specs)
    excluded = [*(ignore or []), *([] if is_quantized else own_list)]
    # Leave by an exception, so that a half-written checkpoint is removed.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    export_checkpoint(
        source, out, format=format, only=only, ignore=excluded, base=base, tokenizer=tokenizer, regrid=regrid
    )
    print(f"{out}: {common.size(sum(path.stat().st_size for path in out.glob('*.safetensors')))}")
    common.tell(NOTHING if format == UNQUANTIZED else coverage(CheckpointSource(out).specs))


def _merged(adapter: Path, base: str | None) -> tuple[ModuleSource, str]:
    """The adapter on its base, which is by default the one that it names, and that base."""
    base = base or read_json(adapter / "adapter_config.json").get("base_model_name_or_path")
    if not base:
        raise InputError(f"the adapter in {adapter} names no base model: give --base")
    with PEFT.blamed():
        import transformers
        from peft import PeftModel, get_peft_model_state_dict, load_peft_weights
    try:
        (kind,) = transformers.AutoConfig.from_pretrained(base).architectures
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*missing adapter keys")  # PEFT would leave those untrained
            model = PeftModel.from_pretrained(getattr(transformers, kind).from_pretrained(base, dtype="auto"), adapter)
    except Exception as error:  # each library raises its own
        raise InputError(f"cannot load the adapter in {adapter} onto {base}: {str(error)[:500]}") from None
    if unused := sorted(
        load_peft_weights(str(adapter), "cpu").keys()
        - get_peft_model_state_dict(model, save_embedding_layers=True).keys()
    ):
        raise InputError(f"{base} has no place for {some(unused, 3)} of the adapter: is it the right base?")
    return ModuleSource(model), base
