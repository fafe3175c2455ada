"""`fp8sync config`: which of a model's layers the engine should hold in which format."""

from fp8sync.cli import common


def config(
    model_dir: common.Model, format: common.FormatName = None, only: common.Only = None, ignore: common.Ignore = None
) -> None:
    """Print the quantization_config to start vLLM with."""
    common.print_json(common.engine_config(model_dir, format, only, ignore))
