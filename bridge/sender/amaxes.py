"""Agreeing on the largest magnitude under each scale that spans ranks or fused tensors, before any rank quantizes."""

from collections import defaultdict

import numpy as np
import torch

from fp8sync.bridge.errors import DivergedError, Failure, PeerError, some
from fp8sync.bridge.formats import Region, TensorSpec
from fp8sync.bridge.heartbeat import Pulse, patiently
from fp8sync.bridge.kernels.amax import AmaxFinder, AmaxJob
from fp8sync.bridge.layout import Layout, Memory
from fp8sync.bridge.plan.shared_scales import Pool, cell_numbers
from fp8sync.bridge.sender import fed
from fp8sync.bridge.sender.agreement import Team


class Amaxes:
    """One rank's `vector` of the magnitudes that `pool` lays out. In each sync, `measure` and then `agree`."""

    def __init__(self, pool: Pool, device: torch.device, compute_dtype: str | None) -> None:
        self.vector = torch.zeros(pool.size, dtype=torch.float32, device=device)
        self._pool = pool
        self._by_name = {tensor.name: tensor for tensor in pool.tensors}
        self._compute_dtype = compute_dtype
        self._layout: Layout | None = None

    def cells_of(self, region: Region) -> range:
        """Where the vector has the magnitudes for a quantized region within one matrix."""
        pooled = self._by_name.get(region.spec.name)
        if pooled is None or pooled.format != region.spec.format:
            raise PeerError(f"the receiver's plan names no shared scale for {region.spec.name}")
        cells = cell_numbers(region.spec, region.box)
        return range(pooled.start + cells.start, pooled.start + cells.stop)

    def _attach(self, layout: Layout) -> None:
        """A rank measures all that it holds of the tensors, also what it sends to nobody."""
        jobs: dict[int | None, list[AmaxJob]] = defaultdict(list)  # by fed buffer
        for held in layout.held:
            pooled = self._by_name.get(held.spec.name)
            if pooled is None or not (held.box.rows and held.box.cols):
                continue
            spec = TensorSpec(held.spec.name, held.spec.shape, pooled.format)
            buffer = held.data.buffer if layout.fed_buffers(held) else None
            for box in spec.by_matrix(held.box):
                part = held.part(box) if buffer is None else fed.alone(held.part(box))
                jobs[buffer].append(AmaxJob(part, pooled.format, self.cells_of(Region(spec, box))))
        self._finder = AmaxFinder(jobs.pop(None, []), layout.device, self._compute_dtype)
        self._fed = {index: AmaxFinder(each, layout.device, self._compute_dtype) for index, each in jobs.items()}
        self._layout = layout

    def measure(self, layout: Layout, memory: Memory, pulse: Pulse) -> None:
        """Find this rank's magnitudes. It takes a pass over the feed, so with a collective one all ranks call it."""
        if layout is not self._layout:
            patiently(lambda: self._attach(layout), pulse)
        self.vector.zero_()
        self._finder.run(memory, self.vector, pulse)
        if self._fed or layout.feed.is_collective:
            for index, tensor in layout.fed([index for index in self._fed if index is not None], memory):
                self._fed[index].run(fed.memory_of(tensor), self.vector, pulse)
                del tensor  # before the next is made
        if not self.vector.isfinite().all():
            raise DivergedError(f"NaN or infinite values, which cannot be quantized, in {some(self._diverged())}")

    def _diverged(self) -> list[str]:
        """The tensors under the scales whose magnitudes are not finite."""
        starts = np.unique([tensor.start for tensor in self._pool.tensors])
        cells = np.flatnonzero(~self.vector.isfinite().cpu().numpy())
        struck = set(starts[starts.searchsorted(cells, "right") - 1].tolist())
        return [tensor.name for tensor in self._pool.tensors if tensor.start in struck]

    async def agree(self, team: Team, label: str, failure: Failure | None = None) -> Failure | None:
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
