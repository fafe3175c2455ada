"""Holds what `verl_run` saved of its engines against cold loads of the trainer's weights, quantized by the oracle.

python -m tests.support.stack.verl_cold_loads FOLDER PATTERN SPELLING
"""

import json
import sys
from pathlib import Path

import torch

from tests.support.stack import quantized
from tests.support.stack.engines import assert_same_ranks, cold_loads


def _by_expert(weights):
    """transformers stacks the experts, and a checkpoint does not."""
    for name, tensor in weights.items():
        experts, _, kind = name.rpartition(".")
        parts = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}.get(kind)
        if parts is None:
            yield name, tensor
            continue
        for number, matrix in enumerate(tensor):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                yield f"{experts}.{number}.{part}.weight", rows


def main(folder, choice):
    saved = sorted(folder.glob("weights-*.pt"))
    assert saved
    for path in saved:
        weights = {name: tensor.detach().bfloat16() for name, tensor in _by_expert(torch.load(path))}
        checkpoint = quantized.save(path.with_suffix(""), folder, *quantized.quantize(weights, choice))
        ((cold, _),) = cold_loads([checkpoint], generate=False, all_formats=True)
        served = json.loads(path.with_name(f"{path.stem.replace('weights', 'bits')}.json").read_text())
        assert_same_ranks([served], cold)


if __name__ == "__main__":
    main(Path(sys.argv[1]), {sys.argv[2]: sys.argv[3]})
