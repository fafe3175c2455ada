"""A receiver's plan at work: taking in each sender's tiles, and checking them."""

import hashlib

import msgspec
import numpy as np

from fp8sync.bridge import kernels, links
from fp8sync.bridge.errors import PeerError, VerificationError, some
from fp8sync.bridge.formats import Recipe
from fp8sync.bridge.heartbeat import Pulse
from fp8sync.bridge.interfaces import Sink
from fp8sync.bridge.kernels.tiles import Table, Tiles
from fp8sync.bridge.layout import Layout, Memory
from fp8sync.bridge.links.base import LinkKind
from fp8sync.bridge.links.group import GroupEnd
from fp8sync.bridge.plan import shared_scales
from fp8sync.bridge.plan.comparison import Comparison
from fp8sync.bridge.plan.planner import plan
from fp8sync.bridge.protocol import messages as m
from fp8sync.bridge.receiver.conversion import Conversions
from fp8sync.bridge.receiver.out_of_memory import refused_without_memory
from fp8sync.bridge.receiver.stage import Stage

_DIGEST_BYTES = 8


class Inflow:
    """The route from one sender, and how far the current update has come along it."""

    def __init__(self, pieces: list[m.Piece], tiles: Tiles, link: LinkKind, pulse: Pulse) -> None:
        self.pieces = pieces
        self.tiles = tiles
        self.link = link
        self.target: Table | None = None  # where tiles are written; None while none may come
        self.arrived = 0  # tiles
        self.sealed: m.Seal | None = None
        self.is_from_a_peer = False  # in part, at least
        self.is_repeated = False  # a peer's data was wrong
        self._pulse = pulse
        self._end = link.ends[1](tiles) if link.ends else None

    def attach(self, message: m.Attach) -> None:
        if self._end:
            self._end.attach(message)

    def unmap(self, message: m.Unmap) -> None:
        if self._end:
            self._end.unmap(message)

    def take(self, message: m.Message, attachment: memoryview | None) -> None:
        if self._end is None or not isinstance(message, self.link.messages):
            raise PeerError(f"the {self.link.name} link has no {type(message).__name__}")
        self._end.take(message, attachment, self.accept)

    def accept(self, span: range) -> Table:
        """The table to write the next tiles to. They come once, and in order."""
        if self.target is None:
            raise PeerError("data came out of turn")
        if not span.start == self.arrived < span.stop <= len(self.tiles):
            raise PeerError(
                f"a bucket was lost or repeated: tiles {span.start} to {span.stop} came after tile {self.arrived}"
            )
        self.arrived = span.stop
        return self.target

    def holds(self, digests: bytes) -> bool:
        """Whether the target still has the version with these digests, on which a delta can build."""
        if self.target is None or self.arrived:
            raise PeerError("data came out of turn")
        return kernels.digest(self.tiles, self.target, pulse=self._pulse).sums.tobytes() == digests

    def seal(self, seal: m.Seal) -> bool:
        """Returns False if a peer has brought wrong data. All must then come again, from the trainer."""
        if self.target is None or self.sealed is not None or self.arrived != len(self.tiles):
            raise PeerError(f"a bucket was lost or repeated: sealed after {self.arrived} of {len(self.tiles)} tiles")
        self.sealed = seal
        if not self.is_from_a_peer:
            self.verify(self.target)
        elif self.mismatches(self.target):
            self.restart()
            self.is_repeated = True
        return self.sealed is not None

    def restart(self) -> None:
        self.arrived = 0
        self.sealed = None
        self.is_from_a_peer = self.is_repeated = False

    def verify(self, table: Table) -> None:
        if names := self.mismatches(table):
            raise VerificationError(f"what was read back differs from the trainer's {some(names)}")

    def mismatches(self, table: Table) -> list[str]:
        """The tensors in `table` whose digests are not the sealed ones."""
        assert self.sealed is not None
        if self.sealed.digests is None:
            kernels.synchronize(table.device)
            return []
        if len(self.sealed.digests) != _DIGEST_BYTES * len(self.pieces):
            raise PeerError("the digests do not match the plan")
        found = kernels.digest(self.tiles, table, pulse=self._pulse).sums
        differ = np.flatnonzero(found != np.frombuffer(self.sealed.digests, np.uint64))
        return list(dict.fromkeys(self.pieces[index].name for index in differ))

    def close(self) -> None:
        if self._end:
            self._end.close()


class Update:
    """Made once per session. Each update is `reset`, `open`, each sender's data and seal, `convert` and `let_go`.

    In a staged update, the data and seals come before `open`, and live memory is first written in `convert`.
    """

    @refused_without_memory("the buffers of a sync")
    def __init__(self, offer: m.Offer, layout: Layout, sink: Sink, pulse: Pulse) -> None:
        terms = offer.terms
        regions = [held.region for held in layout.held]
        moves = plan(offer.catalog, regions, near=offer.near, regrid=terms.regrid)
        sharing = shared_scales.sharing_of((region.spec for region in regions), layout.fused)
        compared = shared_scales.settle(moves, regions, sharing, regrid=terms.regrid)
        moves.require_sound()
        self._layout = layout
        self._sink = sink
        self._pulse = pulse
        self._conversions = Conversions(
            layout, moves, Recipe(terms.power_of_two, terms.compute_dtype), sharing, compared
        )
        by_sender = self._conversions.places.items()
        self.comparison = Comparison(
            {sender: [held.region for held in places if held.spec.name in compared] for sender, places in by_sender},
            sharing,
        )
        self.inflows = {
            sender: Inflow(
                self._conversions.wanted[sender], Tiles(places, layout.device), links.named(offer.links[sender]), pulse
            )
            for sender, places in sorted(self._conversions.places.items())
        }
        takes_patches = any(inflow.link.takes_patches for inflow in self.inflows.values())
        self._is_patched = terms.delta and takes_patches
        routes = {sender: inflow.tiles for sender, inflow in self.inflows.items()}
        self._stage = Stage(routes, layout.device, keeps_last=self._is_patched)
        self.is_staged = False  # the update that is under way
        self.window = terms.staging_bytes // max(1, len(self.inflows))  # each sender's part of the staging memory
        claimed = {held.spec.name for held in layout.held}
        self._unclaimed = [index for index, entry in enumerate(offer.catalog.entries) if entry.spec.name not in claimed]
        self._in_group = {sender: inflow for sender, inflow in self.inflows.items() if inflow.link.group_end}
        self._group_end: GroupEnd | None = None
        self._memory: Memory | None = None
        self._digests_again = sink.in_place  # until one update has shown that the sink leaves verified bytes alone

    def add_group_end(self, timeout: float, watch: Pulse) -> None:
        """Make the one end that serves all senders whose link is a joint exchange."""
        legs = {sender: inflow.tiles for sender, inflow in self._in_group.items()}
        for inflow in self._in_group.values():
            assert inflow.link.group_end is not None
            self._group_end = self._group_end or inflow.link.group_end(legs, timeout, watch)

    def summary(self, notes: list[str]) -> m.Planned:
        """What the trainer needs to know of the plan."""
        conversions = self._conversions
        wants = msgspec.msgpack.encode({sender: inflow.pieces for sender, inflow in self._in_group.items()})
        notes = [*self._layout.notes, *notes]
        if conversions.converted_here:
            notes.append(
                f"verification stops before the conversion on arrival of {some(conversions.converted_here, 3)}"
            )
        return m.Planned(
            inflows={sender: inflow.tiles.stream_bytes for sender, inflow in self.inflows.items()},
            twins=hashlib.sha256(wants).hexdigest(),
            converted=conversions.converted,
            unclaimed=self._unclaimed,
            notes=notes,
            claims=self._sink.claims(),
            unverified=list(dict.fromkeys([*conversions.converted_here, *self._sink.unverified])),
            pooled=conversions.pooled,
        )

    @property
    def progress(self) -> tuple[int, int]:
        """The packed bytes that have arrived, and that are to."""
        arrived = sum(int(inflow.tiles.positions[inflow.arrived]) for inflow in self.inflows.values())
        return arrived, sum(inflow.tiles.stream_bytes for inflow in self.inflows.values())

    @property
    def builds_on_last(self) -> bool:
        """Whether patches may come for live memory. A stage keeps the last version itself."""
        return self._is_patched and not self.is_staged

    def reset(self, staging: m.Staging) -> None:
        self._conversions.reserve()
        if staging == "no":
            self._stage.close()
        elif staging == "yes":
            self._stage.take(self._pulse)
        else:
            self._stage.take_if_spare(self._pulse)
        self.is_staged = staging == "yes" or bool(self._stage.tables)
        for sender, inflow in self.inflows.items():
            inflow.restart()
            inflow.target = self._stage.tables[sender] if self.is_staged else None

    def require_stage_complete(self) -> None:
        if self.is_staged:
            self._require_sealed()

    def open(self) -> None:
        """Aim the routes at live memory, unless they were staged. Writes nothing: other ranks may yet refuse."""
        self._memory = self._conversions.locate()
        if not self.is_staged:
            for inflow in self.inflows.values():
                inflow.target = inflow.tiles.bind(self._memory.addresses)

    @refused_without_memory("NCCL's buffers")
    def take_seat(self, seat: m.Seat) -> None:
        self._require_group_end().attach(seat)

    def exchange(self) -> None:
        targets = [inflow.accept(range(len(inflow.tiles))) for inflow in self._in_group.values()]
        self._require_group_end().take(targets)

    def _require_group_end(self) -> GroupEnd:
        if self._group_end is None:
            raise PeerError("the plan has no joint exchange")
        return self._group_end

    def convert(self) -> dict[str, float]:
        """All has arrived: copy a stage in, and fill what could not land in place.

        Returns the largest change in each re-gridded tensor.
        """
        self._require_sealed()
        assert self._memory is not None
        if self.is_staged:
            for sender, inflow in self.inflows.items():
                live = inflow.tiles.bind(self._memory.addresses)
                kernels.copy(self._stage.tables[sender], live)
                inflow.verify(live)
        return self._conversions.convert(self._memory, self._pulse)

    def find_rewritten(self) -> list[str]:
        """After the sink's `finish`: the tensors that no longer hold the bytes that were verified."""
        if not (self._digests_again or self._sink.may_rewrite):
            return []
        assert self._memory is not None
        names = []
        for inflow in self.inflows.values():
            names += inflow.mismatches(inflow.tiles.bind(self._memory.addresses))
        names = [name for name in names if name not in self._sink.rearranged]
        self._digests_again = bool(names)
        return list(dict.fromkeys(names))

    def _require_sealed(self) -> None:
        if missing := [str(sender) for sender, inflow in self.inflows.items() if inflow.sealed is None]:
            raise PeerError(f"the data of trainer rank {some(missing)} is incomplete")

    def let_go(self) -> None:
        """No write can follow this."""
        self._conversions.release()
        self._memory = None
        for inflow in self.inflows.values():
            inflow.target = None
        self._stage.give_back()

    def close(self) -> None:
        if self._group_end:
            self._group_end.close()
        kernels.synchronize(self._layout.device)
        self.let_go()
        self._stage.close()
        for inflow in self.inflows.values():
            inflow.close()
