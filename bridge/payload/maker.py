"""Making the pieces that cannot be sent as they lie: by quantizing, casting, transposing or copying."""

from collections.abc import Iterator, Sequence

import torch

from fp8sync.bridge.formats import Recipe
from fp8sync.bridge.heartbeat import Pulse
from fp8sync.bridge.kernels.quantizer import Job, Quantizer
from fp8sync.bridge.layout import Layout, Memory
from fp8sync.bridge.payload.feeding import Pass, in_passes


class Maker:
    """Does a list of jobs, each in the pass that has its source. `pool` has the amaxes of shared scales.

    Its kernels check themselves when it is made, since its first run may come while an engine is out of service.
    """

    def __init__(self, jobs: Sequence[Job], layout: Layout, recipe: Recipe, pool: torch.Tensor | None) -> None:
        passes = in_passes(layout, ((part.source, part) for job in jobs for part in _split(job)))
        self._quantizers = {
            which: Quantizer([job._replace(source=source) for source, job in work], layout.device, *recipe, pool)
            for which, work in passes.items()
        }
        self.fed_buffers = {which for which in passes if which is not None}

    def run(self, which: Pass, memory: Memory, pulse: Pulse) -> None:
        """`memory` ends with the buffers that are written."""
        if which in self._quantizers:
            self._quantizers[which].run(memory, pulse)

    def not_finite(self) -> list[str]:
        """The tensors in which quantizing met an infinity or a NaN."""
        return [name for quantizer in self._quantizers.values() for name in quantizer.infinite()]


def _split(job: Job) -> Iterator[Job]:
    """A copy goes plane by plane, because data and scales may be fed at different times."""
    if job.source.spec.format == job.target.spec.format and not (job.inverts or job.update):
        yield from map(Job, job.source.by_plane(), job.target.by_plane())
    else:
        yield job
