"""The trainer's checks of what an engine's ranks take for granted: no rank can see these alone."""

import functools
from collections.abc import Sequence

from fp8sync.bridge.errors import PeerError, RefusedError, some
from fp8sync.bridge.formats import Box, TensorSpec, uncovered
from fp8sync.bridge.plan.catalog import Catalog
from fp8sync.bridge.protocol import messages as m


def require_whole_reads(catalog: Catalog, plans: Sequence[m.Planned]) -> None:
    """Each element of a tensor that the engine takes is read by one of its ranks. A loader crops in silence."""
    if not any(plan.claims.partial for plan in plans):
        return
    unclaimed = [set(plan.unclaimed) for plan in plans]
    gaps_in = functools.cache(uncovered)  # most layers are cut alike
    problems = []
    for index, entry in enumerate(catalog.entries):
        spec = entry.spec
        readers = [plan for plan, left in zip(plans, unclaimed, strict=True) if index not in left]
        if not readers or any(spec.name not in plan.claims.partial for plan in readers):
            continue
        boxes = frozenset(box for plan in readers for box in plan.claims.partial[spec.name])
        if any(box.overlap(spec.box) != box for box in boxes):
            raise PeerError(f"the receiver's plan reads beyond {spec.name}")
        if gaps := gaps_in(boxes, spec.box):
            problems.append(_describe_crop(spec, boxes, gaps[0]))
    if problems:
        raise RefusedError(
            "the engine would crop the trainer's tensors:\n  " + some(problems, separator="\n  ") + "\n"
            "Start the engine from the trainer's config.json"
        )


def _describe_crop(spec: TensorSpec, boxes: frozenset[Box], gap: Box) -> str:
    rows = max((box.bottom for box in boxes), default=0)
    cols = max((box.right for box in boxes), default=0)
    return f"{spec.name} is {list(spec.shape)} in the trainer; the engine takes {[rows, cols]} and never reads {gap}"
