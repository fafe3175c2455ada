"""The projected copy time of colocated runs on several machines, from real plans. Needs no GPU, and measures nothing.

python -m benchmarks.forwarding
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import publish
from benchmarks.planning import LINK_BYTES_PER_SECOND, PROJECTED
from fp8sync.adapters.models import families, parallel
from fp8sync.adapters.models.shapes import named
from fp8sync.bridge.links.forward_rounds import Flow, deal
from fp8sync.bridge.plan.catalog import build_catalog
from fp8sync.bridge.plan.planner import plan

GPUS_PER_MACHINE = 8


def far_bytes(shape: str, trainer: str, rollout: str) -> np.ndarray:
    """The bytes that cross machines, by sender and forwarder, if replicas of the engine fill the trainer's GPUs."""
    model = families.describe(named(shape))
    manifests = list(parallel.layouts(model, parallel.TrainerSizes.parse(trainer)))
    engine = list(parallel.layouts(model, parallel.RolloutSizes.parse(rollout)))
    catalog = build_catalog(manifests)
    flows = np.zeros((len(manifests), len(manifests)), np.int64)
    for gpu in range(len(manifests)):
        for sender, piece, _, _ in plan(catalog, engine[gpu % len(engine)], near=[gpu], regrid=True).moves:
            if sender // GPUS_PER_MACHINE != gpu // GPUS_PER_MACHINE:
                flows[sender, gpu] += piece.box.nbytes(piece.spec.format, piece.grid)
    return flows


def project(shape: str, trainer: str, rollout: str) -> dict[str, Any]:
    """At best the busiest link sets the time. At worst all ranks wait, in each round, for its largest route."""
    sizes = far_bytes(shape, trainer, rollout)
    busiest = int(max(sizes.sum(0).max(), sizes.sum(1).max()))
    flows = [Flow("", gpu, sender, gpu, int(size)) for (sender, gpu), size in np.ndenumerate(sizes) if size]
    largest: dict[int, int] = {}  # by round
    for flow, number in deal(flows, len(sizes)).items():
        largest[number] = max(flow.nbytes, largest.get(number, 0))
    in_step = sum(largest.values())
    return {
        "shape": shape,
        "trainer": trainer,
        "rollout": rollout,
        "gpus": len(sizes),
        "busiest_link_bytes": busiest,
        "projected_seconds": [busiest / LINK_BYTES_PER_SECOND, in_step / LINK_BYTES_PER_SECOND],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path)
    publish({"projections": [project(*case) for case in PROJECTED]}, parser.parse_args().out)
