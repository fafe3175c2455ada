"""Whether a checkpoint's weights have been through quantization, which decides the engine for a LoRA run."""

from pathlib import Path

from safetensors import safe_open

from fp8sync.adapters.lora import lies_on_grid
from fp8sync.adapters.models.config import read_json
from fp8sync.bridge.formats import FP8


def was_quantized(folder: Path) -> bool:
    """Whether it is quantized, or was dequantized and lies on the grid of the default format.

    Quantizing such a base after LoRA's merge would round most of the update away. One matrix of each kind is sampled.
    """
    if read_json(folder / "config.json").get("quantization_config"):
        return True
    verdicts: dict[str, bool] = {}  # by the last part of a module's name
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                kind = name.removesuffix(".weight").rpartition(".")[2]
                stored = file.get_slice(name)
                if kind not in verdicts and len(stored.get_shape()) == 2 and "embed" not in kind:
                    verdicts[kind] = lies_on_grid(stored[: FP8.unit[0]], FP8)
    return any(verdicts.values())
