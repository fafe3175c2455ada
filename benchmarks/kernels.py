"""The GPU kernels alone, each against a plain copy of the bytes that it must move.

python -m benchmarks.kernels --shape qwen3-8b
"""

import argparse
from pathlib import Path

import torch

from benchmarks.common import median_of, publish
from fp8sync.bridge import kernels
from fp8sync.bridge.kernels.tiles import Tiles
from fp8sync.cli.bench_model import BenchModel


def measure(shape: str) -> dict[str, object]:
    model = BenchModel(shape, torch.device("cuda"), pow2=True)
    model.randomize()
    fp8, bf16 = model.buffers
    tiles, addresses = Tiles(model.fp8.held, model.device), model.fp8.locate().addresses
    source, target = tiles.bind(addresses), tiles.packed_in(bf16)
    quantized = 3 * sum(held.box.rows * held.box.cols for held in model.fp8.held if held.scale)  # read and written
    quantize = median_of(lambda: model.convert(reverse=False), 9)
    floor = median_of(lambda: bf16[: len(fp8)].copy_(fp8), 9)
    return {
        "shape": shape,
        "gpu": torch.cuda.get_device_name(),
        "bytes": tiles.nbytes,
        "floor_seconds": floor,
        "copy_seconds": median_of(lambda: kernels.copy(source, target), 9),
        "digest_seconds": median_of(lambda: kernels.digest(tiles, source), 9),
        "digest_and_check_seconds": median_of(lambda: kernels.digest(tiles, source, check=True), 9),
        "quantize_seconds": quantize,
        "quantize_floor_seconds": floor * quantized / (2 * len(fp8)),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="qwen3-8b")
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()
    publish(measure(arguments.shape), arguments.out)
