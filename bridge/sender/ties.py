"""Checking that a tensor which an engine takes for a copy of another, such as a tied head, is one."""

from collections import defaultdict
from collections.abc import Mapping

import torch

from fp8sync.bridge.errors import RefusedError
from fp8sync.bridge.layout import Held, Layout, Memory


class Ties:
    """Compares each such tensor with its original, in this rank's memory."""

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
