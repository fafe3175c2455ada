"""Giving room in a route's own two buffers to the pieces that cannot be sent as they lie."""

from collections.abc import Callable, Sequence

from fp8sync.bridge.formats import Region
from fp8sync.bridge.kernels.quantizer import Job
from fp8sync.bridge.layout import Arena, Held
from fp8sync.bridge.payload.steps import PieceStep, Readable

# These follow the layout's buffers.
_BUCKET = -2  # the buckets take turns in it
_KEPT = -1  # for what is read once and kept for the sync


class Placing:
    """Decides where each piece lies when it is sent, and lists the jobs that put it there.

    A bucket takes at most `bucket_bytes`, unless one piece alone is larger.
    `cells_of` tells where a region's amaxes are, if its format shares a scale.
    """

    def __init__(
        self, steps: Sequence[PieceStep], bucket_bytes: int, cells_of: Callable[[Region], range | None]
    ) -> None:
        self.kept = Arena(_KEPT)
        self.kept_jobs: list[Job] = []
        self.bucket_jobs: list[dict[int, Job]] = [{}]  # by bucket, and then by piece
        self._arenas = [Arena(_BUCKET)]
        self._bucket_bytes = bucket_bytes
        self._cells_of = cells_of
        self.sources = [self._keep(step) for step in steps]  # by piece, once the kept jobs are done
        self.sent = [self._in_bucket(number, step, self.sources[number]) for number, step in enumerate(steps)]

    @property
    def largest_bucket(self) -> Arena:
        return max(self._arenas, key=lambda arena: arena.size)

    def _keep(self, step: PieceStep) -> Held:
        source = step.source
        if step.readable is Readable.ONCE or step.casts_indices:
            # Data and scales may come at different times, so they are converted only once both are kept.
            kept = self.kept.hold(source.region if source.spec.format.block else step.region, step.piece.transposed)
            self.kept_jobs.append(self._job(step, source, kept))
            source = kept
        return self._rescaled(source, step.region) if step.piece.rescale else source

    def _rescaled(self, source: Held, region: Region) -> Held:
        """Only the last plane is made anew. The others are sent from where they lie."""
        *shared, _ = source.places
        target = Held.at(region, [*shared, self.kept.plane(region, len(shared), source.transposed)], source.transposed)
        inverts = source.spec.format.tensor_scale != region.spec.format.tensor_scale
        self.kept_jobs.append(Job(source.by_plane()[-1], target.by_plane()[-1], inverts=inverts))
        return target

    def _in_bucket(self, number: int, step: PieceStep, source: Held) -> Held:
        is_as_sent = (source.spec.format, source.transposed) == (step.region.spec.format, step.piece.transposed)
        if is_as_sent and step.readable is not Readable.AGAIN and not step.update:
            return source
        used = self._arenas[-1].size
        if used and used + step.region.nbytes > self._bucket_bytes:
            self._arenas.append(Arena(_BUCKET))
            self.bucket_jobs.append({})
        target = self._arenas[-1].hold(step.region, step.piece.transposed)
        self.bucket_jobs[-1][number] = self._job(step, source, target)
        return target

    def _job(self, step: PieceStep, source: Held, target: Held) -> Job:
        cells = self._cells_of(step.region) if step.piece.quantize else None
        return Job(source, target, cells, update=step.update)
