"""`fp8sync config`: which of a model's layers the engine should hold in which format."""

from fp8sync.adapters.preview.engine_config import quantization_config_of
from fp8sync.adapters.versions import OLD_VLLM
from fp8sync.cli import common


def config(
    model_dir: common.Model, format: common.FormatName = None, only: common.Only = None, ignore: common.Ignore = None
) -> None:
    """Print the quantization_config to start vLLM with."""
    is_old = OLD_VLLM.is_installed()
    common.print_json(quantization_config_of(model_dir, ignore or [], format=format, only=only, for_old_vllm=is_old))
