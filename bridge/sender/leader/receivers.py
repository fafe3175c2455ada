"""The first rank's channels to all ranks of one engine, and the messages that go to them all."""

import secrets
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from fp8sync.bridge.errors import PeerError
from fp8sync.bridge.protocol import messages as m
from fp8sync.bridge.protocol.loop import Async, gather
from fp8sync.bridge.protocol.peer import Peer
from fp8sync.bridge.sender.handles import EngineCalls

_FILE_PART_BYTES = 1 << 18
_FILE_PARTS_IN_FLIGHT = 8


class Receivers:
    """Speaks to all ranks of an engine, and has its handle lend them its threads where a message needs that."""

    def __init__(self, engine: EngineCalls) -> None:
        self.peers: list[Peer] = []
        self.welcomes: list[m.Welcome] = []
        self.ready: list[m.Ready] = []  # the answers to this update's last `Begin`
        self.staging: m.Staging = "no"  # for the next `Begin`
        self.lent_at = 0.0  # when the engine's threads were last asked for
        self._engine = engine
        self._files: Mapping[str, bytes] = {}  # of the update under way, or the last one
        self._is_marked = False  # a rank may have been taken out of service since the last `Begin`
        self._loan = ""
        self._lent: Future | None = None
        self._early_loan: str | None = None  # lent, and not yet named by a `Begin`
        self._is_lent_early = False  # the loan of the last `Begin` was asked for before it
        self._opened: list[m.Opened] = []  # the answers to an `Open` that went right behind the last `Begin`

    @property
    def are_staged(self) -> bool:
        return all(ready.staged for ready in self.ready)

    async def greet(self, session: str, timeout: float, *, probe: bool) -> None:
        self._loan = secrets.token_hex(8)
        self.welcomes = await self.ask_all(m.Hello(session, self._loan, timeout, probe))

    async def plan(self, offers: Sequence[m.Offer]) -> list[m.Planned]:
        self._lend()
        plans = await gather(peer.ask(offer) for peer, offer in zip(self.peers, offers, strict=True))
        await self.threads_returned()
        return plans

    async def send_files(self, files: Mapping[str, bytes]) -> None:
        """Those that changed go in parts, so that a large one shows progress."""
        changed = {name: content for name, content in files.items() if self._files.get(name) != content}
        self._files = dict(files)
        pairs = zip(self.peers, self.welcomes, strict=True)
        await gather(_send_files(peer, changed) for peer, welcome in pairs if welcome.keeps_files)

    def lend_early(self) -> None:
        """Ask for the engine's threads before the next `Begin`. If that does not follow soon, they go back."""
        self._early_loan = m.EARLY_LOAN + secrets.token_hex(8)
        self._lent = self._engine.start("lend", self._early_loan)
        self.lent_at = time.perf_counter()

    async def begin(self, *, and_open: bool = False) -> None:
        """Also ends the loan of the `Begin` before.

        With `and_open`, an engine whose threads were lent early is asked at once what `open_if_idle` would ask. Of
        several ranks, one might open and another not, so that is only for an engine of one.
        """
        self._is_lent_early = self._early_loan is not None
        self._loan = self._early_loan or secrets.token_hex(8)
        self._early_loan = None
        self._is_marked = False
        self._opened = []
        for peer in self.peers:
            peer.stop_hurrying()
        files = [list(self._files) if welcome.keeps_files else [] for welcome in self.welcomes]
        begins = [m.Begin(self._loan, names, self.staging) for names in files]
        if and_open and self._is_lent_early and len(self.peers) == 1:
            self._lend()
            self._is_marked = True
            ready, opened = await self.peers[0].pipeline(*begins, m.Open(if_idle=True))
            self.ready, self._opened = [ready], [opened]
        else:
            self.ready = await gather(map(Peer.ask, self.peers, begins))

    async def open(self, *, if_idle: bool = False) -> list[m.Opened]:
        self._lend()
        self._is_marked = True
        return self._opened or await self.ask_all(m.Open(if_idle))

    async def open_if_idle(self) -> bool:
        """Open the receivers with no pause. An engine with work declines, and is left as `begin` leaves it."""
        if self._is_lent_early and not all(answer.idle and not answer.loan_is_over for answer in self.ready):
            await self.begin()  # the early loan is of no use, and this ends it on all ranks
        if not all(answer.idle for answer in self.ready):
            return False
        opened = [answer.opened for answer in await self.open(if_idle=True)]
        if all(opened):
            return True
        if any(opened):
            raise PeerError("the engine's ranks disagree on whether it is idle")
        await self.threads_returned()
        await self.begin()  # the loan has ended
        return False

    async def finish_and_commit(self, commit: m.Commit) -> list[m.Finished]:
        """No rank commits before all have finished. A single one has no other to wait for."""
        if len(self.peers) == 1:
            finished, _ = await self.peers[0].pipeline(m.Finish(), commit)
            return [finished]
        all_finished = await self.ask_all(m.Finish())
        await self.ask_all(commit)
        return all_finished

    def ask_all(self, request: m.Message) -> Async[list[Any]]:
        return gather(peer.ask(request) for peer in self.peers)

    def are_whole(self, statuses: list[m.Status | None]) -> bool:
        """A rank that is silent counts only if it was whole, and this update has not asked it to open."""
        untouched = bool(self.ready) and all(ready.whole for ready in self.ready) and not self._is_marked
        return all(status.whole if status else untouched for status in statuses)

    def _lend(self) -> None:
        if not self._is_lent_early:
            self._lent = self._engine.start("lend", self._loan)
            self.lent_at = time.perf_counter()
        for peer in self.peers:
            peer.guard = self._lent

    def stop_watching_loan(self) -> None:
        for peer in self.peers:
            peer.guard = None

    async def threads_returned(self) -> None:
        self.stop_watching_loan()
        if self._lent:
            await self._engine.result(self._lent)

    async def say_goodbye(self, patience: float) -> list[m.Status | None]:
        """End the session. Returns each rank's status, or None for one that is silent."""
        return await gather(_say_goodbye(peer, patience) for peer in self.peers)

    def close(self) -> None:
        for peer in self.peers:
            peer.channel.close()


async def _send_files(peer: Peer, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        for offset in range(0, max(1, len(content)), _FILE_PART_BYTES):
            await peer.confirm(but_last=_FILE_PARTS_IN_FLIGHT - 1)
            peer.post(m.File(name, offset, content[offset : offset + _FILE_PART_BYTES]))
    await peer.confirm()


async def _say_goodbye(peer: Peer, patience: float) -> m.Status | None:
    peer.forget_requests()
    peer.timeout = patience
    deadline = time.monotonic() + patience
    try:
        peer.channel.send(m.Goodbye())
        while time.monotonic() < deadline:  # answers to earlier requests may come first
            if isinstance(reply := await peer.receive(), m.Status):
                return reply
    except Exception:
        return None
    return None
