"""A route: the pieces that a receiver wants from this rank. In each sync it makes their payload."""

from collections.abc import Iterable, Sequence
from functools import cache, partial

import numpy as np

from fp8sync.bridge import kernels
from fp8sync.bridge.errors import PeerError
from fp8sync.bridge.formats import Recipe, Region
from fp8sync.bridge.heartbeat import Pulse
from fp8sync.bridge.kernels.delta import Base, Change
from fp8sync.bridge.kernels.tiles import Tiles
from fp8sync.bridge.layout import Layout, Memory
from fp8sync.bridge.payload.amaxes import Amaxes
from fp8sync.bridge.payload.base import Payload, Snapshot
from fp8sync.bridge.payload.buckets import Bucketed, BucketWork
from fp8sync.bridge.payload.feeding import Pass, joined, memory_of
from fp8sync.bridge.payload.in_slots import SlotFiller
from fp8sync.bridge.payload.infinities import FirstReads, Infinities
from fp8sync.bridge.payload.maker import Maker
from fp8sync.bridge.payload.placing import Placing
from fp8sync.bridge.payload.rounding import Rounding
from fp8sync.bridge.payload.scale_reader import ScaleReader
from fp8sync.bridge.payload.screen import Screen, require_none_diverged
from fp8sync.bridge.payload.steps import steps_for
from fp8sync.bridge.protocol.messages import Piece


class Twins:
    """Stands for the bytes of a route. Routes with equal pieces have the same one."""


class Route:
    """Makes a list of pieces ready to send. Receivers that want the same pieces can share one.

    In each sync it is a `Reader`. After that and `prepare`, its `payload` is valid until `release`.
    """

    def __init__(
        self,
        pieces: Sequence[Piece],
        layout: Layout,
        recipe: Recipe,
        bucket_bytes: int,
        amaxes: Amaxes | None = None,
        first_reads: FirstReads | None = None,
        *,
        verify: bool = True,
    ) -> None:
        layout.check_quantizing({each.name: each.format for each in pieces if each.quantize or each.finite}, recipe)
        self.pieces = pieces
        self.amaxes = amaxes
        self.twins = Twins()
        self._recipe = recipe
        self._verify = verify
        self._bucket_bytes = bucket_bytes
        self._first_reads = {} if first_reads is None else first_reads
        self._base: Base | None = None
        self._kept_snapshot: Snapshot | None = None
        self._attach(layout)

        # These serve one sync.
        self.compared_scales = b""  # as in `Scales`
        self.squares = 0.0, 0.0  # as `Rounding` sums them
        self.basis: bytes | None = None  # the digests of the version that `changes` start from
        self.changes: list[Change] = []
        self._snapshot: Snapshot | None = None
        self._payload: Payload | None = None
        self._early: kernels.Digester | None = None  # the digest that `digest_early` has begun
        self._excused: set[str] = set()  # the tensors whose infinities belong to the model

    def _attach(self, layout: Layout) -> None:
        """Plan the work of each sync on this layout."""
        steps = steps_for(self.pieces, layout, self._bucket_bytes)
        placing = Placing(steps, self._bucket_bytes, self._pooled_cells)
        self._arenas = placing.largest_bucket, placing.kept
        self._own_memory: Memory | None = None
        self.tiles = Tiles(placing.sent, layout.device)

        pool = self.amaxes.vector if self.amaxes else None
        self._kept = Maker(placing.kept_jobs, layout, self._recipe, pool)
        makers = [Maker(list(jobs.values()), layout, self._recipe, pool) for jobs in placing.bucket_jobs]
        jobs = [*placing.kept_jobs, *(job for jobs in placing.bucket_jobs for job in jobs.values())]
        self._rounding = Rounding(jobs, layout, self._recipe, pool)
        stops = self.tiles.first_of(np.array([*(min(jobs) for jobs in placing.bucket_jobs[1:]), len(steps)]))
        self._buckets = list(map(BucketWork, stops.tolist(), makers))
        is_fed_again = any(maker.fed_buffers for maker in makers)
        self.is_bucketed = len(makers) > 1 or is_fed_again  # it is made while it is sent
        by_piece = {number: job for jobs in placing.bucket_jobs for number, job in jobs.items()}
        self._in_slots = None if is_fed_again else SlotFiller(by_piece, self.tiles, self._recipe, pool)

        compared = [source for piece, source in zip(self.pieces, placing.sources, strict=True) if piece.compared]
        self._compared = ScaleReader(compared, layout.device)
        self._screen_that = cache(partial(Screen, self.pieces, placing.sources, layout, self._recipe))
        unquantized = {piece.name for piece in self.pieces if not (piece.quantize or piece.finite)}
        self._infinities = Infinities(unquantized, layout, self._first_reads)
        # A screen cannot tell whether an element overflows once it has its scales, or its update.
        self._outgrows_screen = any(
            step.update or (step.piece.convert and step.source.spec.format.block) for step in steps
        )
        self._layout = layout

    def _pooled_cells(self, region: Region) -> range | None:
        if region.spec.format.shared_plane is None:
            return None
        if self.amaxes is None:
            raise PeerError(f"the receiver's plan names no shared scale for {region.spec.name}")
        return self.amaxes.cells_of(region)

    @property
    def _own(self) -> Memory:
        """The route's own buffers. If they were freed, they are allocated again."""
        if self._own_memory is None:
            self._own_memory = memory_of(*(arena.allocate(self._layout.device) for arena in self._arenas))
        return self._own_memory

    def digest_early(self, layout: Layout, addresses: np.ndarray, count: int, pulse: Pulse) -> None:
        """Before all else: start the digest on the first `count` buffers, which are known to lie at `addresses`."""
        # The tiles of another layout are not cut yet, and those that are made do not exist yet.
        if not self._verify or layout is not self._layout or self.is_bucketed or self._arenas[-1].size:
            return
        if self._early is None:
            table = self.tiles.bind(np.append(addresses, self._own.addresses))
            self._early = kernels.Digester(self.tiles, table, check=True, pulse=pulse)
        self._early.advance(self.tiles.leading(count))

    def start(self, layout: Layout) -> Iterable[Pass]:
        if layout is not self._layout:
            self._attach(layout)
        self._is_made_ahead = self._snapshot is not None or self._outgrows_screen or not self.is_bucketed
        self._screen = self._screen_that(reads_all=not self._is_made_ahead)
        return {*self._kept.fed_buffers, *self._screen.passes, *self._rounding.passes}

    def read(self, which: Pass, memory: Memory, pulse: Pulse) -> None:
        memory = joined(memory, self._own)
        self._kept.run(which, memory, pulse)
        self._screen.read(which, memory, pulse)
        self._infinities.read(which, memory.buffers)
        self._rounding.read(which, memory)
        if which is None:
            self.compared_scales = self._compared.read(memory)
            self._payload = self._make_payload(memory, pulse)

    def _make_payload(self, memory: Memory, pulse: Pulse) -> Payload:
        """What fits one bucket is made and digested now, before any engine is touched."""
        if self.is_bucketed:
            return Bucketed(
                self.tiles, self._buckets, self._in_slots, self._layout, memory, self._own, verify=self._verify
            )
        self._buckets[0].maker.run(None, memory, pulse)
        table = self.tiles.bind(memory.addresses)
        digester, self._early = self._early, None
        # The early digest is of no use if a later buffer turned out to have moved.
        if self._verify and (digester is None or digester.table is not table):
            digester = kernels.Digester(self.tiles, table, check=True, pulse=pulse)
        return Payload(self.tiles, table, memory, digester.finish() if digester else None)

    def reserve_snapshot(self, *, for_one_call: bool) -> None:
        """Before `start`: have `prepare` make all of the payload, so that several receivers can read it at any time."""
        if self._kept_snapshot is None and for_one_call:
            self._snapshot = Snapshot(self.tiles, is_for_one_call=True)
        else:
            self._snapshot = self._kept_snapshot = self._kept_snapshot or Snapshot(self.tiles)

    def prepare(self, pulse: Pulse) -> None:
        """Refuse values that cannot be served."""
        self._excused = self._infinities.excused()
        made = self.payload
        if self._snapshot:
            self._payload = self._snapshot.take(made, pulse)
        elif self._is_made_ahead:
            for _ in made.parts(range(len(self.tiles))):
                pulse()

        invalid = [*self._kept.not_finite(), *self._screen.invalid()]
        if self._is_made_ahead:
            self.digests()
            invalid += made.not_finite() if isinstance(made, Bucketed) else self._buckets[0].maker.not_finite()
        require_none_diverged(name for name in invalid if name not in self._excused)
        self.squares = self._rounding.conclude()
        kernels.synchronize(self._layout.device)

    def follow(self, twin: "Route") -> None:
        """In place of reading the weights: send the snapshot that `twin` has taken in this sync."""
        self._payload, self._excused, self.compared_scales = twin.payload, twin._excused, twin.compared_scales
        self.squares = twin.squares

    def warm_up(self, layout: Layout, memory: Memory) -> None:
        """Run the kernels of a sync. That leaves a `payload` for links to look at, and not to send."""
        self.start(layout)
        memory = joined(memory, self._own)
        self._kept.run(None, memory, lambda: None)
        self._screen.read(None, memory, lambda: None)
        self._rounding.read(None, memory)
        self._payload = self._make_payload(memory, lambda: None)
        for _ in self._payload.parts(range(len(self.tiles))):
            pass
        kernels.warm_up(layout.device)

    @property
    def has_payload(self) -> bool:
        return self._payload is not None

    @property
    def payload(self) -> Payload:
        assert self._payload is not None
        return self._payload

    def digests(self) -> bytes | None:
        """The payload's digests for a `Seal`, unless verification is off. Raises if a piece holds an invalid value."""
        digest = self.payload.digest()
        if digest is None:
            return None
        names = (self.pieces[index].name for index in digest.invalid)
        require_none_diverged(name for name in names if name not in self._excused)
        return digest.sums.tobytes()

    def find_changes(self, on_host: bool, pulse: Pulse) -> None:
        """After `prepare`: sets `basis`, the digests of the version before, and the `changes` from it."""
        table = self.payload.table
        assert table is not None
        self._base = self._base or Base(self.tiles, on_host)
        self.basis, self.changes = self._base.advance(self.tiles, table, self.digests(), pulse)

    def release(self) -> None:
        """Let go of the trainer's memory, and of all else that served only this sync."""
        self.basis = self._snapshot = self._payload = self._early = None
        self.changes = []
        if self._arenas[-1].size > self._bucket_bytes:
            self.free()

    def free(self) -> None:
        """Between syncs: give back the buffers in which pieces are made."""
        self._own_memory = None
