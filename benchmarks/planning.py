"""The cost of planning, and the busiest links of real plans. Needs no GPU.

python -m benchmarks.planning
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.common import median_of, publish
from fp8sync.adapters.models import families, parallel
from fp8sync.adapters.models.config import ModelConfig
from fp8sync.adapters.models.shapes import SHAPES, named
from fp8sync.adapters.preview.check import check
from fp8sync.bridge.plan.catalog import build_catalog
from fp8sync.bridge.plan.planner import plan

LINK_BYTES_PER_SECOND = 400e9 / 8
PROJECTED = [
    ("qwen3-235b-a22b", "tp=4,pp=4,ep=16,etp=1", "tp=8,ep=8"),
    ("qwen3-235b-a22b", "tp=4,pp=4,ep=16,etp=1", "tp=4,dp=4,ep=16"),
    ("deepseek-v3", "pp=16,ep=16", "tp=16,ep=16"),
    ("deepseek-v3", "pp=16,ep=16", "tp=8,dp=4,ep=32"),
]


def time_the_command() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(SHAPES["deepseek-v3"]))
        began = time.perf_counter()
        command = ["check", folder, "--trainer=pp=16,ep=16", "--rollout=tp=16,ep=16"]
        subprocess.run([sys.executable, "-m", "fp8sync.cli.main", *command], check=True, stdout=subprocess.DEVNULL)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    return {"seconds": time.perf_counter() - began, "peak_bytes": peak}


def time_one_rank(layers: int) -> dict[str, float]:
    model = families.describe(ModelConfig(SHAPES["qwen3-30b-a3b"] | {"num_hidden_layers": layers}))
    manifests = list(parallel.layouts(model, parallel.TrainerSizes(tp=2, pp=4, ep=8, etp=1)))
    catalog, regions = build_catalog(manifests), next(parallel.layouts(model, parallel.RolloutSizes(tp=8, ep=8)))
    return {
        "tensors": len(model.specs),
        "own_regions": len(regions),
        "plan_seconds": median_of(lambda: plan(catalog, regions), 5),
        "catalog_seconds": median_of(lambda: build_catalog(manifests), 3),
    }


def project(shape: str, trainer: str, rollout: str) -> dict[str, Any]:
    verdict = check(named(shape), parallel.TrainerSizes.parse(trainer), parallel.RolloutSizes.parse(rollout))
    sent, received = max(verdict.bytes_sent), max(verdict.bytes_received)
    result = {"shape": shape, "trainer": trainer, "rollout": rollout, "exact": verdict.exact}
    seconds = max(sent, received) / LINK_BYTES_PER_SECOND
    return result | {"busiest_sender_bytes": sent, "busiest_receiver_bytes": received, "projected_seconds": seconds}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path)
    out = parser.parse_args().out
    result = {"hardware": f"{os.cpu_count()} CPU cores", "check_deepseek_v3": time_the_command()}
    result |= {"one_rank": [time_one_rank(layers) for layers in (48, 480)]}
    publish(result | {"projections": [project(*case) for case in PROJECTED]}, out)
