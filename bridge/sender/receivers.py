"""The first rank's channels to all ranks of one engine, and the messages that go to them all."""

import secrets
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future

from fp8sync.bridge.errors import PeerError
from fp8sync.bridge.protocol import messages as m
from fp8sync.bridge.protocol.loop import gather
from fp8sync.bridge.protocol.peer import Peer
from fp8sync.bridge.sender.handles import EngineCalls

_FILE_PART_BYTES = 1 << 18
_FILE_PARTS_IN_FLIGHT = 8


class Receivers:
    """Also lends them the engine's threads, since each such step is a message and a call on the handle."""

    def __init__(self, engine: EngineCalls) -> None:
        self.peers: list[Peer] = []
        self.welcomes: list[m.Welcome] = []
        self.marked = False  # a rank may have been taken out of service since the last `Begin`
        self._engine = engine
        self._loan = ""
        self._lent: Future | None = None
        self._early_loan: str | None = None  # lent, and not yet named by a `Begin`
        self.is_lent_early = False  # the loan of the last `Begin` was asked for before it
        self._opens_behind_begin = False
        self._opened: list[m.Opened] = []  # the answers to an `OpenIdle` that went right behind the last `Begin`
        self.files: Mapping[str, bytes] = {}  # of the update under way, or the last one

    async def greet(self, session: str, timeout: float) -> None:
        self._loan = secrets.token_hex(8)
        self.welcomes = await gather(peer.ask(m.Hello(session, self._loan, timeout), m.Welcome) for peer in self.peers)

    async def plan(self, offers: Sequence[m.Offer]) -> list[m.Planned]:
        self._lend()
        plans = await gather(peer.ask(offer, m.Planned) for peer, offer in zip(self.peers, offers, strict=True))
        await self.threads_returned()
        return plans

    async def send_files(self, files: Mapping[str, bytes]) -> None:
        """Those that changed go in parts, so that a large one shows progress."""
        changed = {name: content for name, content in files.items() if self.files.get(name) != content}
        self.files = dict(files)
        pairs = zip(self.peers, self.welcomes, strict=True)
        await gather(_send_files(peer, changed) for peer, welcome in pairs if welcome.keeps_files)

    def lend_early(self) -> None:
        """Ask for the engine's threads before the next `Begin`. If that does not follow soon, they go back."""
        self._early_loan = m.EARLY_LOAN + secrets.token_hex(8)
        self._lent = self._engine.start("lend", self._early_loan)

    def open_behind_begin(self) -> None:
        """Let the next `begin` also ask what `open_if_idle` would, if it has an early loan. That saves a round trip.

        Of several ranks, one might open and another not, so this is only for an engine of one.
        """
        has_one_rank = len(self.peers) == 1
        self._opens_behind_begin = has_one_rank and self._early_loan is not None

    async def begin(self) -> list[m.Ready]:
        """Also ends the loan of the `Begin` before."""
        self.is_lent_early = self._early_loan is not None
        self._loan = self._early_loan or secrets.token_hex(8)
        self._early_loan = None
        self.marked = False
        for peer in self.peers:
            peer.stop_hurrying()
        self._opened = []
        if self._opens_behind_begin:
            return [await self._begin_and_open()]
        pairs = zip(self.peers, self.welcomes, strict=True)
        return await gather(peer.ask(self._begin_for(welcome), m.Ready) for peer, welcome in pairs)

    async def _begin_and_open(self) -> m.Ready:
        self._opens_behind_begin = False
        self._lend()
        self.marked = True
        begin = self._begin_for(self.welcomes[0])
        ready, opened = await self.peers[0].ask_both(begin, m.Ready, m.OpenIdle(), m.Opened)
        self._opened = [opened]
        return ready

    def _begin_for(self, welcome: m.Welcome) -> m.Begin:
        return m.Begin(self._loan, list(self.files) if welcome.keeps_files else [])

    async def open(self) -> None:
        self._lend()
        self.marked = True
        await self.all_do(m.Open())

    async def open_if_idle(self) -> bool:
        """Returns False, with nothing changed, if the engine turns out to have work."""
        self._lend()
        self.marked = True
        answers = self._opened or await gather(peer.ask(m.OpenIdle(), m.Opened) for peer in self.peers)
        if all(answer.opened for answer in answers):
            return True
        if any(answer.opened for answer in answers):
            raise PeerError("the engine's ranks disagree on whether it is idle")
        await self.threads_returned()
        return False

    async def finish_and_commit(self, commit: m.Commit) -> list[m.Finished]:
        """No rank commits before all have finished. A single one has no other to wait for."""
        if len(self.peers) == 1:
            return [await self.peers[0].ask_then_do(m.Finish(), m.Finished, commit)]
        finished = await gather(peer.ask(m.Finish(), m.Finished) for peer in self.peers)
        await self.all_do(commit)
        return finished

    async def all_do(self, request: m.Message) -> None:
        await gather(peer.do(request) for peer in self.peers)

    def _lend(self) -> None:
        if not self.is_lent_early:
            self._lent = self._engine.start("lend", self._loan)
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
