"""Agreeing on the largest magnitude under each scale that spans ranks or fused tensors, before any rank quantizes."""

from collections.abc import Iterable

import numpy as np
import torch

from fp8sync.bridge.errors import DivergedError, Failure, PeerError, some
from fp8sync.bridge.formats import Region, TensorSpec
from fp8sync.bridge.heartbeat import Pulse, patiently
from fp8sync.bridge.kernels.amax import AmaxFinder, AmaxJob
from fp8sync.bridge.layout import Layout, Memory
from fp8sync.bridge.payload.feeding import Pass, in_passes, read_weights
from fp8sync.bridge.plan.shared_scales import Pool, cell_numbers
from fp8sync.bridge.protocol.votes import Votes


class Amaxes:
    """One rank's `vector` of the magnitudes that `pool` lays out. In each sync, `measure` and then `agree`."""

    def __init__(self, pool: Pool, device: torch.device, compute_dtype: str | None) -> None:
        self.vector = torch.zeros(pool.size, dtype=torch.float32, device=device)
        self._pool = pool
        self._by_name = {tensor.name: tensor for tensor in pool.tensors}
        self._compute_dtype = compute_dtype
        self._layout: Layout | None = None
        self._finders: dict[Pass, AmaxFinder] = {}

    def cells_of(self, region: Region) -> range:
        """Where the vector has the magnitudes for a quantized region within one matrix."""
        pooled = self._by_name.get(region.spec.name)
        if pooled is None or pooled.format != region.spec.format:
            raise PeerError(f"the receiver's plan names no shared scale for {region.spec.name}")
        cells = cell_numbers(region.spec, region.box)
        return range(pooled.start + cells.start, pooled.start + cells.stop)

    def _attach(self, layout: Layout) -> None:
        """A rank measures all that it holds of the tensors, also what it sends to nobody."""
        work = []
        for held in layout.held:
            pooled = self._by_name.get(held.spec.name)
            if pooled is None or not (held.box.rows and held.box.cols):
                continue
            spec = TensorSpec(held.spec.name, held.spec.shape, pooled.format)
            for box in spec.by_matrix(held.box):
                source, update = layout.unmerged(held.part(box))
                work.append((source, AmaxJob(source, pooled.format, self.cells_of(Region(spec, box)), update)))
        self._finders = {}
        for which, parts in in_passes(layout, work).items():
            jobs = [job._replace(source=source) for source, job in parts]
            self._finders[which] = AmaxFinder(jobs, layout.device, self._compute_dtype)
        self._layout = layout

    def start(self, layout: Layout) -> Iterable[Pass]:
        self.vector.zero_()
        return self._finders

    def read(self, which: Pass, memory: Memory, pulse: Pulse) -> None:
        if which in self._finders:
            self._finders[which].run(memory, self.vector, pulse)

    def measure(self, layout: Layout, memory: Memory, pulse: Pulse) -> None:
        """Find this rank's magnitudes. It takes a run of the feed, so with a collective one all ranks call it."""
        if layout is not self._layout:
            patiently(lambda: self._attach(layout), pulse)
        read_weights([self], layout, memory, pulse)
        if not self.vector.isfinite().all():
            raise DivergedError(f"NaN or infinite values, which cannot be quantized, in {some(self._diverged())}")

    def _diverged(self) -> list[str]:
        """The tensors under the scales whose magnitudes are not finite."""
        starts = np.unique([tensor.start for tensor in self._pool.tensors])
        cells = np.flatnonzero(~self.vector.isfinite().cpu().numpy())
        struck = set(starts[starts.searchsorted(cells, "right") - 1].tolist())
        return [tensor.name for tensor in self._pool.tensors if tensor.start in struck]

    async def agree(self, team: Votes, label: str, failure: Failure | None = None) -> Failure | None:
        """Take the largest of all ranks' magnitudes. Returns the `failure` of any rank that could not measure."""
        if team.size == 1:
            return failure
        exchanged = self.vector[: self._pool.exchanged]

        async def largest(votes: list[bytes | Failure]) -> bytes | Failure:
            vectors = []
            for vote in votes:
                if isinstance(vote, Failure):
                    return vote
                vectors.append(np.frombuffer(vote, np.float32))
            return np.max(vectors, axis=0).tobytes()

        vote = failure or exchanged.cpu().numpy().tobytes()
        agreed: bytes | Failure = await team.agree(f"amax {label}", vote, bytes | Failure, largest, bytes | Failure)
        if isinstance(agreed, Failure):
            return agreed
        exchanged.copy_(torch.from_numpy(np.frombuffer(agreed, np.float32).copy()))
        return None
