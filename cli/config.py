"""fp8sync config"""

import logging
from pathlib import Path
from typing import Annotated

import typer

from fp8sync.adapters.checkpoint import CheckpointSource
from fp8sync.adapters.models.config import ModelConfig
from fp8sync.adapters.models.families import describe
from fp8sync.adapters.models.quantization import quantization_config
from fp8sync.cli import common


def config(
    model_dir: Annotated[Path, typer.Argument(help="A folder with a config.json, and perhaps the weights.")],
    ignore: Annotated[
        list[str] | None, typer.Option(help="A module, parent or glob to keep in BF16. Repeatable.")
    ] = None,
) -> None:
    """Print the quantization_config to start vLLM with."""
    model = ModelConfig.read(model_dir)
    if any(model_dir.glob("*.safetensors")):  # their headers know every family, and each tensor's real storage
        result = quantization_config(CheckpointSource(model_dir).specs, [*(ignore or ()), *model.ignored.entries])
    else:
        specs = describe(model).specs
        result = quantization_config(specs, ignore or (), as_stored=not any(spec.format.block for spec in specs))
        _add_undescribed(result["ignored_layers"], model)
    common.print_json(result | ({"scale_fmt": model.scale_fmt} if model.scale_fmt else {}))


def _add_undescribed(ignored: list[str], model: ModelConfig) -> None:
    """The table of families knows the language model only."""
    known = set(ignored)
    ignored += [name for name in model.ignored.entries if name not in known and not {"*", ":"} & set(name)]
    vision = model.raw.get("vision_config")
    if not isinstance(vision, dict):
        return
    if "qwen3_vl" not in model.model_type:
        logging.warning("the vision tower is not on the ignore list: run this on a folder that has the weights")
        return
    extra = range(len(vision.get("deepstack_visual_indexes", (8, 16, 24))))
    blocks = [f"blocks.{block}" for block in range(ModelConfig(vision).count("depth", default=27))]
    names = [f"{block}.{part}" for block in blocks for part in ("attn.qkv", "attn.proj")]
    for parent in (*(f"{block}.mlp" for block in blocks), "merger", *(f"deepstack_merger_list.{i}" for i in extra)):
        names += [f"{parent}.linear_fc1", f"{parent}.linear_fc2"]
    ignored += [name for name in (f"model.visual.{name}" for name in names) if name not in ignored]
