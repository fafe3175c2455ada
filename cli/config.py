"""`fp8sync config`: which of a model's layers the engine should hold in which format."""

from fp8sync.cli import common


def config(
    model_dir: common.Model,
    format: common.FormatName = None,
    only: common.Only = None,
    ignore: common.Ignore = None,
    engine: common.EngineName = common.Engines.VLLM,
) -> None:
    """Print the quantization_config to start the engine with."""
    common.print_json(common.engine_config(model_dir, format, only, ignore, engine))
