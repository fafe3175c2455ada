"""The engines that are still in an update, and the votes by which all trainer ranks agree on that."""

import functools
import logging
from collections.abc import Callable

import msgspec

from fp8sync.bridge.errors import Failure, some
from fp8sync.bridge.protocol.loop import Async, gather
from fp8sync.bridge.protocol.votes import Votes
from fp8sync.bridge.sender.call import Call
from fp8sync.bridge.sender.connection import Connection
from fp8sync.bridge.sender.connections import Connections
from fp8sync.bridge.sender.leader.coordinator import Coordinator
from fp8sync.bridge.sender.records import Outcome, Tally, Trouble, Wiring

log = logging.getLogger("fp8sync")

Decision = Callable[[list[Tally], list[str]], Async[Outcome]]
"""What the first rank makes of all ranks' tallies, for the engines that are left."""


class Participants:
    """Keeps `names` the same on all ranks. `troubles` are this rank's own, since its last vote."""

    def __init__(
        self, names: list[str], call: Call, votes: Votes, leader: Coordinator, connections: Connections
    ) -> None:
        self.names = names
        self.is_group = connections.in_group(names[0])
        self.troubles: dict[str, Trouble] = {}
        self.again: list[str] = []  # the engines that failed in a way that a new session may mend
        self.leader = leader
        self._call = call
        self._votes = votes
        self._connections = connections
        self._label = "group" if self.is_group else f"engine {names[0]}"

    @property
    def untroubled(self) -> list[str]:
        return [name for name in self.names if name not in self.troubles]

    def using(self, link: str) -> dict[str, Connection]:
        """Those to which any trainer rank sends over `link`."""
        return {name: self._connections[name] for name in self.names if link in self._connections[name].links}

    async def connect(self) -> None:
        """Have the first rank start a session with each engine that has none. One that it fails with leaves."""
        for name in [name for name in self.names if name not in self._connections.by_name]:
            result: Wiring | Failure = await self._votes.agree(
                f"connect {name}", None, None, functools.partial(self.leader.connect, name), Wiring | Failure
            )
            if isinstance(result, Failure):
                self._call.failures[name] = result
                self.names = [other for other in self.names if other != name]
                continue
            self._call.failures.pop(name, None)
            is_first = self._votes.rank == 0
            self._connections.add(name, result, self.leader.session_of(name).peers if is_first else [])
            if is_first:
                _log_notes(name, result)

    async def attempt(self, work: Callable[[str], Async[object]]) -> None:
        """Do `work` for each untroubled engine, side by side. An error becomes that engine's trouble."""
        names = self.untroubled
        failures: dict[int, Failure] = {}
        await gather(map(work, names), failures)
        self.troubles |= {names[index]: Trouble(failure) for index, failure in failures.items()}

    async def vote(self, decide: Decision, tally: Tally | None = None) -> Outcome:
        """Hand in this rank's troubles, and go on with the engines that no rank had any with."""
        vote = msgspec.structs.replace(tally or Tally({}), troubles=self.troubles)
        self.troubles = {}
        verdict: Outcome = await self._votes.agree(
            self._label, vote, Tally, lambda tallies: decide(tallies, self.names), Outcome
        )
        self._call.failures |= verdict.failures
        self._connections.drop(verdict.dropped)
        self.names = [name for name in self.names if name not in verdict.failures]
        self.again += verdict.again
        return verdict


def _log_notes(name: str, wiring: Wiring) -> None:
    for note in wiring.notes:
        log.warning("%s: %s", name, note)
    if wiring.left_out:
        log.warning("%s: it has no place for %s", name, some(list(wiring.left_out)))
