"""The GPU kernels alone, each against a plain copy of the bytes that it must move.

python -m benchmarks.kernels --shape qwen3-8b
python -m benchmarks.kernels --shape qwen3-30b-a3b --format nvfp4 --only experts
"""

import argparse
import math
from pathlib import Path

import torch

from benchmarks.common import DEVICE, median_of, publish
from fp8sync.adapters.models.choice import Choice
from fp8sync.bridge import kernels
from fp8sync.bridge.formats import SCHEMES, Recipe
from fp8sync.bridge.kernels.quantizer import fused_variant
from fp8sync.bridge.kernels.tiles import Tiles
from fp8sync.cli.bench_model import BenchModel


def measure(shape: str, format: str | None, only: str | None, repeats: int) -> dict[str, object]:
    model = BenchModel(shape, torch.device(DEVICE), pow2=True, choice=Choice.of(format, only))
    model.randomize()
    fp8, bf16 = model.buffers
    tiles, addresses = Tiles(model.fp8.held, model.device), model.fp8.locate().addresses
    source, target = tiles.bind(addresses), tiles.packed_in(bf16)
    specs = [held.spec for held in model.fp8.held if held.scale]
    # A shared scale takes a pass of its own over the BF16 values.
    read = sum(2 * math.prod(spec.shape) * (1 if spec.format.shared_plane is None else 2) for spec in specs)
    written = sum(spec.nbytes for spec in specs)
    quantize = median_of(lambda: model.convert(reverse=False), repeats)
    floor = median_of(lambda: bf16[: len(fp8)].copy_(fp8), repeats)
    return {
        "shape": shape,
        "format": specs[0].format.scheme.name,
        "only": only,
        "gpu": torch.cuda.get_device_name() if DEVICE == "cuda" else None,
        "fused": all(fused_variant(job, model.device, Recipe()) for job in model.twins),
        "bytes": tiles.nbytes,
        "floor_seconds": floor,
        "copy_seconds": median_of(lambda: kernels.copy(source, target), repeats),
        "digest_seconds": median_of(lambda: kernels.digest(tiles, source), repeats),
        "digest_and_check_seconds": median_of(lambda: kernels.digest(tiles, source, check=True), repeats),
        "quantize_seconds": quantize,
        "quantize_floor_seconds": floor * (read + written) / (2 * len(fp8)),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="qwen3-8b")
    parser.add_argument("--format", choices=SCHEMES)
    parser.add_argument("--only", choices=["experts"])
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()
    publish(measure(arguments.shape, arguments.format, arguments.only, arguments.repeats), arguments.out)
