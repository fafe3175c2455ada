"""A receiver's plan at work: taking in each sender's tiles, and checking them."""

import functools
import hashlib
from collections.abc import Callable

import msgspec
import numpy as np
import torch

from fp8sync.bridge import kernels
from fp8sync.bridge.errors import PeerError, VerificationError, some
from fp8sync.bridge.formats import Recipe
from fp8sync.bridge.interfaces import Pulse, Sink
from fp8sync.bridge.kernels import delta
from fp8sync.bridge.kernels.tiles import Table, Tiles
from fp8sync.bridge.layout import Layout, Memory
from fp8sync.bridge.links.cuda_ipc import Puller
from fp8sync.bridge.links.nccl import Rounds
from fp8sync.bridge.links.slots import Unpacker, Uploader
from fp8sync.bridge.plan.planner import plan
from fp8sync.bridge.protocol import messages as m
from fp8sync.bridge.receiver.conversion import Landing
from fp8sync.transport import nccl


class Inflow:
    """The route from one sender, and how far the current update has come along it."""

    def __init__(self, pieces: list[m.Piece], tiles: Tiles, link: m.Link, uploader: Callable[[], Uploader]) -> None:
        self.pieces, self.tiles, self.link = pieces, tiles, link
        self.puller, self.unpacker = Puller(tiles), Unpacker(link, tiles, uploader)
        self.target: Table | None = None
        self.arrived = 0
        self.seal: m.Seal | None = None

    @functools.cached_property
    def stage(self) -> tuple[torch.Tensor, Table]:
        buffer = torch.empty(self.tiles.stream_bytes, dtype=torch.uint8, device=self.tiles.device)
        return buffer, self.tiles.packed_in(buffer)

    def accept(self, start: int, stop: int, *links: m.Link) -> Table:
        """The table to write the next tiles to. They come once, in order, and over the link agreed."""
        if self.target is None or self.link not in links:
            raise PeerError("data came out of turn")
        if not start == self.arrived < stop <= len(self.tiles):
            raise PeerError(f"a frame was lost or repeated: tiles {start} to {stop} came after tile {self.arrived}")
        self.arrived = stop
        return self.target

    def verify(self, table: Table, pulse: Pulse) -> None:
        if names := self.mismatches(table, pulse):
            raise VerificationError(f"what was read back differs from the trainer's {some(names)}")

    def mismatches(self, table: Table, pulse: Pulse) -> list[str]:
        """The tensors in `table` whose digests are not the sealed ones."""
        assert self.seal is not None
        if self.seal.digests is None:
            kernels.synchronize(table.device)
            return []
        if len(self.seal.digests) != 8 * len(self.pieces):
            raise PeerError("the digests do not match the plan")
        differ = kernels.digest(self.tiles, table, pulse=pulse).sums != np.frombuffer(self.seal.digests, np.uint64)
        return list(dict.fromkeys(self.pieces[index].name for index in np.flatnonzero(differ)))


class Intake:
    """Made once per session. An update is `reset`, then `open` and each sender's data and `seal`, then `finish`."""

    def __init__(self, offer: m.Offer, layout: Layout, sink: Sink, notes: list[str], pulse: Pulse) -> None:
        moves = plan(offer.catalog, [held.region for held in layout.held], near=offer.near, regrid=offer.terms.regrid)
        moves.require_sound()
        pulse()
        self.staged, self._pulse = offer.terms.staged, pulse
        self.builds_on_last = offer.terms.delta and not self.staged  # a stage keeps the last version by itself
        recipe = Recipe(offer.terms.power_of_two, offer.terms.compute_dtype)
        self._landing = landing = Landing(layout, moves, recipe)
        uploader = functools.cache(lambda: Uploader(layout.device))
        self.inflows = {
            sender: Inflow(landing.wanted[sender], Tiles(places, layout.device), offer.links[sender], uploader)
            for sender, places in sorted(landing.places.items())
        }
        self.window = offer.terms.staging_bytes // max(1, len(self.inflows))
        self._over_nccl = {sender: inflow for sender, inflow in self.inflows.items() if inflow.link == "nccl"}
        self._rounds: tuple[m.Seat, Rounds] | None = None
        self._memory: Memory | None = None
        claimed = {held.spec.name for held in layout.held}
        wants = msgspec.msgpack.encode({sender: inflow.pieces for sender, inflow in self._over_nccl.items()})
        self._checks_again = sink.in_place  # until one update has shown that the sink leaves verified bytes alone
        self._may_rewrite = sink.may_rewrite
        if landing.requantized:
            notes = [*notes, f"verification stops before the conversion on arrival of {some(landing.requantized, 3)}"]
        self.summary = m.Planned(
            {sender: inflow.tiles.stream_bytes for sender, inflow in self.inflows.items()},
            hashlib.sha256(wants).hexdigest(),
            landing.converted,
            [index for index, entry in enumerate(offer.catalog.entries) if entry.spec.name not in claimed],
            [*layout.notes, *notes],
            sink.claims(),
            list(dict.fromkeys([*landing.converted_here, *sink.unverified])),
        )

    @property
    def progress(self) -> tuple[int, int]:
        """The packed bytes that have arrived, and that are to."""
        arrived = sum(int(inflow.tiles.positions[inflow.arrived]) for inflow in self.inflows.values())
        return arrived, sum(self.summary.inflows.values())

    def reset(self) -> None:
        for inflow in self.inflows.values():
            inflow.arrived, inflow.seal, inflow.target = 0, None, inflow.stage[1] if self.staged else None

    def locate(self) -> None:
        """Find the live memory, and write nothing yet."""
        if self.staged:
            self._require_sealed()
        self._memory = self._landing.locate()

    def open(self) -> None:
        """Aim the routes at live memory or, if they were staged, copy them in."""
        assert self._memory is not None
        for inflow in self.inflows.values():
            live = inflow.tiles.bind(self._memory.addresses)
            if self.staged:
                kernels.copy(inflow.stage[1], live)
                inflow.verify(live, self._pulse)
            else:
                inflow.target = live

    def take_frame(self, inflow: Inflow, frame: m.Frame, payload: memoryview | None) -> None:
        inflow.unpacker.unpack(frame, payload, inflow.accept(frame.start, frame.stop, "tcp", "shm", "cuda_ipc"))

    def holds(self, inflow: Inflow, basis: m.Basis) -> bool:
        if inflow.target is None or inflow.arrived:
            raise PeerError("data came out of turn")
        return kernels.digest(inflow.tiles, inflow.target, pulse=self._pulse).sums.tobytes() == basis.digests

    def take_patch(self, inflow: Inflow, patch: m.Patch, payload: memoryview | None) -> None:
        target = inflow.accept(patch.start, patch.stop, "tcp", "shm")
        delta.apply(payload or memoryview(b""), range(patch.start, patch.stop), inflow.tiles, target)

    def take_grant(self, inflow: Inflow, grant: m.Grant) -> None:
        inflow.puller.pull(grant, inflow.link, inflow.accept(0, len(inflow.tiles), "local", "cuda_ipc"))

    def take_exchange(self, seat: m.Seat, timeout: float, watch: Pulse) -> None:
        if not seat.senders or seat.senders.keys() != self._over_nccl.keys():
            raise PeerError("the NCCL exchange does not match the plan")
        tables = [inflow.accept(0, len(inflow.tiles), "nccl") for inflow in self._over_nccl.values()]
        if self._rounds is None or self._rounds[0] != seat:
            self._close_rounds()
            legs = [(seat.senders[sender], inflow.tiles) for sender, inflow in self._over_nccl.items()]
            communicator = nccl.Communicator(seat.unique, seat.rank, seat.size, timeout, watch)
            self._rounds = seat, Rounds(communicator, legs, seat.rounds)
        self._rounds[1].receive(tables, seat, self._pulse)

    def take_seal(self, inflow: Inflow, seal: m.Seal) -> None:
        if inflow.target is None or inflow.seal is not None or inflow.arrived != len(inflow.tiles):
            raise PeerError(f"a frame was lost or repeated: sealed after {inflow.arrived} of {len(inflow.tiles)} tiles")
        inflow.seal = seal
        inflow.verify(inflow.target, self._pulse)

    def finish(self) -> dict[str, float]:
        self._require_sealed()
        assert self._memory is not None
        return self._landing.convert(self._memory, self._pulse)

    def find_rewritten(self) -> list[str]:
        """After the sink's `finish`: the tensors that no longer hold the bytes that were verified."""
        if not (self._checks_again or self._may_rewrite):
            return []
        assert self._memory is not None
        names = []
        for inflow in self.inflows.values():
            names += inflow.mismatches(inflow.tiles.bind(self._memory.addresses), self._pulse)
        self._checks_again = bool(names)
        return list(dict.fromkeys(names))

    def _require_sealed(self) -> None:
        if missing := [str(sender) for sender, inflow in self.inflows.items() if inflow.seal is None]:
            raise PeerError(f"the data of trainer rank {some(missing)} is incomplete")

    def let_go(self) -> None:
        """No write can follow this."""
        self._memory = None
        for inflow in self.inflows.values():
            inflow.target = None

    def _close_rounds(self) -> None:
        if self._rounds:
            self._rounds[1].close()
        self._rounds = None

    def close(self) -> None:
        self._close_rounds()
        kernels.synchronize(self._landing.layout.device)
        self.let_go()
        for inflow in self.inflows.values():
            inflow.puller.close()
            inflow.unpacker.close()
