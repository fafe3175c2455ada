"""The first trainer rank's side of an engine's life: connect, pause, commit on all its ranks, resume."""

import contextlib
import secrets
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, cast

import msgspec

from fp8sync.bridge import links
from fp8sync.bridge.errors import PeerError, RefusedError, some
from fp8sync.bridge.formats import Recipe, forward_dtype
from fp8sync.bridge.interfaces import Engine
from fp8sync.bridge.options import Options
from fp8sync.bridge.plan.catalog import Catalog
from fp8sync.bridge.plan.planner import Way
from fp8sync.bridge.protocol import messages as m
from fp8sync.bridge.protocol.loop import Peer, Talk, background
from fp8sync.bridge.sender import claims
from fp8sync.bridge.sender.connection import Endpoint, Wiring
from fp8sync.transport import nccl
from fp8sync.transport.site import Site

_PARTING_SECONDS = 1.0


class Trainer(NamedTuple):
    """All trainer ranks together."""

    catalog: Catalog
    encoded: msgspec.Raw  # the catalog, encoded once for all receivers
    sites: Sequence[Site]
    recipe: Recipe
    info: m.TrainerInfo
    left_out: Sequence[str]  # by the bridge's own option


class Committed(msgspec.Struct, frozen=True):
    version: int
    paused_seconds: float
    max_errors: dict[str, float]
    rewritten: list[str]


class Control:
    """After any error, `abort`. The next `connect` heals the engine, however it was left."""

    def __init__(self, engine: Engine, options: Options) -> None:
        self.engine, self._options = engine, options
        self.peers: list[Peer] = []
        self.gpus: set[str] = set()
        self.updating = False
        self.has_failed = False
        self._keeps_files: list[bool] = []
        self._loan, self._version, self._paused_at = "", 0, 0.0
        self._running = self._owes_resume = self._whole = False
        self._lent: Future | None = None

    def connect(self, trainer: Trainer, others: "Sequence[Control]", patience: float) -> Talk[Wiring]:
        """`patience` bounds the wait for a first sign of life."""
        options, session, loan = self._options, secrets.token_hex(16), secrets.token_hex(8)
        self.peers, self.gpus = [], set()
        for address in (yield background(self.engine.locate, options.network, patience)):
            self.peers.append(Peer(address, options.network, patience))
        welcomes = yield [peer.ask(m.Hello(session, loan, options.timeout), m.Welcome) for peer in self.peers]
        self._keeps_files = [welcome.keeps_files for welcome in welcomes]
        for peer in self.peers:
            peer.timeout = options.timeout
        # NCCL allows one rank per GPU.
        taken = {site.gpu for site in trainer.sites}.union(*(other.gpus for other in others))
        offers = [self._offer(trainer, welcome.site, welcome.site.gpu not in taken) for welcome in welcomes]
        self.gpus = {welcome.site.gpu for welcome in welcomes if welcome.site.gpu}
        self._lend(loan)
        plans = yield [peer.ask(offer, m.Planned) for peer, offer in zip(self.peers, offers, strict=True)]
        yield self._lent
        claims.require_whole_reads(trainer.catalog, plans)
        if any(m.ROUNDS_FIRST not in welcome.features for welcome in welcomes):
            _require_no_rounding_on_arrival(trainer, plans)
        return self._wiring(session, trainer, offers, plans)

    def _offer(self, trainer: Trainer, receiver: Site, own_gpu: bool) -> m.Offer:
        options, engine = self._options, self.engine
        use_nccl = own_gpu and receiver.gpu is not None and not options.delta and nccl.available()
        chosen = [
            links.choose(
                sender, receiver, forced=engine.link or options.link, networked=engine.networked, nccl=use_nccl
            )
            for sender in trainer.sites
        ]
        near = [
            rank
            for rank, sender in enumerate(trainer.sites)
            if chosen[rank] in ("local", "cuda_ipc") and sender.gpu == receiver.gpu
        ]
        terms = m.Terms(
            regrid=options.regrid,
            power_of_two=trainer.recipe.power_of_two,
            staged=options.staged,
            delta=options.delta,
            staging_bytes=options.staging_bytes,
            compute_dtype=trainer.recipe.compute_dtype,
        )
        return m.Offer(cast(Catalog, trainer.encoded), chosen, near, terms, trainer.info)

    def _wiring(self, session: str, trainer: Trainer, offers: list[m.Offer], plans: list[m.Planned]) -> Wiring:
        endpoints = []
        for peer, offer, planned in zip(self.peers, offers, plans, strict=True):
            if max(planned.inflows, default=0) >= len(offer.links):
                raise PeerError("the receiver's plan names a rank that does not exist")
            used = {rank: offer.links[rank] for rank in planned.inflows}
            endpoints.append(Endpoint(peer.channel.address, used, planned.inflows, planned.twins))
        unclaimed = set.intersection(*(set(planned.unclaimed) for planned in plans))
        left_out = [entry.spec.name for index, entry in enumerate(trainer.catalog.entries) if index in unclaimed]
        ties = {copy: original for planned in plans for copy, original in planned.claims.ties.items()}
        return Wiring(
            session,
            endpoints,
            {name: how for planned in plans for name, how in planned.converted.items()},
            (*left_out, *trainer.left_out),
            tuple(dict.fromkeys(note for planned in plans for note in planned.notes)),
            {name: ties[name] for name in left_out if name in ties},
            tuple(dict.fromkeys(name for planned in plans for name in planned.unverified)),
        )

    def begin(self, files: dict[str, bytes]) -> Talk[None]:
        """After this, the receivers take data."""
        self.updating, self._owes_resume, staged = True, False, self._options.staged
        if self.engine.skips_idle_pause and not staged and (yield from self._open_idle(files)):
            return
        self._running = yield background(self.engine.is_running, self._options.timeout)
        yield from self._announce(files, pausing=self._running)
        if not staged:
            yield from self._open()

    def _announce(self, files: dict[str, bytes], *, pausing: bool) -> Talk[bool]:
        """Returns whether the engine seems idle."""
        self._loan = secrets.token_hex(8)
        answers = yield [
            peer.ask(m.Begin(self._loan, pausing, files if keeps else {}), m.Ready)
            for peer, keeps in zip(self.peers, self._keeps_files, strict=True)
        ]
        self._version = max(ready.version for ready in answers) + 1
        self._whole = all(ready.whole for ready in answers)
        self._owes_resume = any(ready.owes_resume for ready in answers)
        return all(ready.idle for ready in answers)

    def _open_idle(self, files: dict[str, bytes]) -> Talk[bool]:
        """Open with no pause. Returns False, with nothing changed, if the engine turns out to have work."""
        if not (yield from self._announce(files, pausing=False)):
            return False
        self._paused_at = time.perf_counter()
        self._lend(self._loan)
        self._whole = False
        opened = {answer.opened for answer in (yield [peer.ask(m.OpenIdle(), m.Opened) for peer in self.peers])}
        if len(opened) > 1:
            raise PeerError("the engine's ranks disagree on whether it is idle")
        if opened == {False}:
            yield self._lent
        return opened.pop()

    def _open(self) -> Talk[None]:
        self._paused_at = time.perf_counter()
        yield background(self.engine.pause, self._running, self._options.in_flight, self._options.timeout)
        self._lend(self._loan)
        self._whole = False
        yield [peer.do(m.Open()) for peer in self.peers]

    def _lend(self, loan: str) -> None:
        self._lent = background(self.engine.lend, loan)
        for peer in self.peers:
            peer.guard = self._lent

    def commit(self) -> Talk[Committed]:
        """Every route is sealed. No rank commits before all have finished."""
        if self._options.staged:
            yield from self._open()
        finished = yield [peer.ask(m.Finish(), m.Finished) for peer in self.peers]
        yield [peer.do(m.Commit(self._version)) for peer in self.peers]
        yield self._lent
        yield from self._resume()
        self.updating = False
        errors: dict[str, float] = {}
        for name, error in (item for answer in finished for item in answer.errors.items()):
            errors[name] = max(error, errors.get(name, 0.0))
        rewritten = list(dict.fromkeys(name for answer in finished for name in answer.rewritten))
        return Committed(self._version, time.perf_counter() - self._paused_at, errors, rewritten)

    def _resume(self) -> Talk[None]:
        if self._owes_resume:
            yield background(self.engine.resume, self._options.timeout)
            self._owes_resume = False
            for peer in self.peers:
                peer.tell(m.Resumed())

    def abort(self) -> Talk[None]:
        """End the session. The engine is resumed only if all its ranks are known to be whole."""
        try:
            answers = yield [_goodbye(peer, min(_PARTING_SECONDS, self._options.timeout)) for peer in self.peers]
            if self.updating and (self._whole or all(answer and answer.whole for answer in answers)):
                yield from self._resume()
            if self._lent and all(answers):  # an in-process engine takes no other call before this one has returned
                yield self._lent
        finally:
            self.updating = False
            for peer in self.peers:
                peer.channel.close()
            self.peers, self.gpus = [], set()


def _require_no_rounding_on_arrival(trainer: Trainer, plans: list[m.Planned]) -> None:
    """An older receiver quantizes FP32 masters as they are, not as the forward pass sees them."""
    on_arrival = {
        name for plan in plans for name, way in plan.converted.items() if way == Way.QUANTIZE_ON_ARRIVAL.value
    }
    stored = {e.spec.name: e.spec.format.dtype for e in trainer.catalog.entries if e.spec.name in on_arrival}
    if names := [name for name, dtype in stored.items() if forward_dtype(dtype, trainer.recipe.compute_dtype) != dtype]:
        raise RefusedError(f"its fp8sync is too old to round {some(names, 3)} before it quantizes them: upgrade it")


def _goodbye(peer: Peer, patience: float) -> Talk[m.Status | None]:
    peer.timeout, peer.guard, deadline = patience, None, time.monotonic() + patience
    with contextlib.suppress(Exception):
        peer.channel.send(m.Goodbye())
        while time.monotonic() < deadline:
            reply: Any = yield peer
            if isinstance(reply, m.Status):
                return reply
    return None
