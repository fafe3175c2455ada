"""`fp8sync config`: which of a model's layers the engine should hold in which format."""

import json

from fp8sync.adapters.serving.settings import KEY, overrides_with
from fp8sync.cli import common


def config(
    model_dir: common.Model,
    format: common.FormatName = None,
    only: common.Only = None,
    ignore: common.Ignore = None,
    engine: common.EngineName = common.Engines.VLLM,
) -> None:
    """Print the quantization_config to start the engine with."""
    quantization = common.engine_config(model_dir, format, only, ignore, engine)
    if others := {key: value for key, value in overrides_with(model_dir, quantization).items() if key != KEY}:
        common.tell(f"beside the {KEY}, the engine needs these overrides of the model's config: {json.dumps(others)}")
    common.print_json(quantization)
