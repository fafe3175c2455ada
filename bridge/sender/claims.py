"""The trainer's checks of what an engine's ranks take for granted: no rank can see these alone."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch

from fp8sync.bridge.errors import PeerError, RefusedError, some
from fp8sync.bridge.formats import Box, TensorSpec, uncovered
from fp8sync.bridge.layout import Held, Layout, Memory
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


class Ties:
    """One rank's check that tensors which an engine leaves out as copies of others, such as a tied head, are copies."""

    def __init__(self, ties: Mapping[str, str], layout: Layout) -> None:
        self.layout = layout
        by_name: dict[str, list[Held]] = defaultdict(list)
        for held in layout.held if ties else ():
            by_name[held.spec.name].append(held)
        self._pairs: list[tuple[Held, Held]] = []
        for copy, original in ties.items():
            for part in by_name[copy]:
                twin = next((held for held in by_name[original] if _holds_twin_of(held, part)), None)
                if twin is None:
                    raise _untied(copy, original, "they differ in shape or type, or lie on different ranks")
                if layout.fed_buffers(part) or layout.fed_buffers(twin):
                    raise RefusedError(
                        f"the engine ties {copy} to {original}, but the trainer merges or streams them apart, so they "
                        "cannot be shown equal: start the engine with tie_word_embeddings=false or, if they are "
                        f"equal, pass leave_out=[{copy!r}]"
                    )
                self._pairs.append((part, twin.part(part.box)))

    def check(self, memory: Memory) -> None:
        for copy, original in self._pairs:
            for one, other in zip(copy.views(memory.buffers), original.views(memory.buffers), strict=True):
                if not one.is_set_to(other) and not torch.equal(one, other):
                    raise _untied(copy.spec.name, original.spec.name, "they differ")


def _holds_twin_of(held: Held, part: Held) -> bool:
    alike = (held.spec.shape, held.spec.format) == (part.spec.shape, part.spec.format)
    return alike and held.box.overlap(part.box) == part.box


def _untied(copy: str, original: str, reason: str) -> RefusedError:
    return RefusedError(
        f"the engine ties {copy} to {original}, but in the trainer {reason}: "
        "tie them there too, or start the engine with tie_word_embeddings=false"
    )
