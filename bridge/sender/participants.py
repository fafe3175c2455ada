"""The engines that are still in an update, and the votes by which all trainer ranks agree on that."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec

from fp8sync.bridge.protocol.loop import Async, each
from fp8sync.bridge.sender.call import Call
from fp8sync.bridge.sender.records import Tally, Trouble, Verdict

if TYPE_CHECKING:
    from fp8sync.bridge.sender.rank import Rank


class Participants:
    """`names` are the same on all ranks. `troubles` are this rank's own, since its last vote."""

    def __init__(self, rank: "Rank", call: Call, names: list[str], label: str) -> None:
        self.names = names
        self.troubles: dict[str, Trouble] = {}
        self.again: list[str] = []  # the engines that failed in a way that a new session may mend
        self._rank = rank
        self._call = call
        self._label = label

    @property
    def untroubled(self) -> list[str]:
        return [name for name in self.names if name not in self.troubles]

    async def attempt(self, work: Callable[[str], Async[object]]) -> None:
        """Do `work` for each untroubled engine, side by side. An error becomes that engine's trouble."""
        _, failures = await each({name: work(name) for name in self.untroubled})
        self.troubles |= {name: Trouble(failure) for name, failure in failures.items()}

    async def vote(self, decide: Callable[[list[Tally]], Async[Verdict]], tally: Tally | None = None) -> Verdict:
        """Hand in this rank's troubles, and go on with the engines that no rank had any with."""
        vote = msgspec.structs.replace(tally or Tally({}), troubles=self.troubles)
        self.troubles = {}
        verdict: Verdict = await self._rank.collective.team.agree(self._label, vote, Tally, decide, Verdict)
        self._call.failures |= verdict.failures
        self._rank.drop(verdict.dropped)
        self.names = [name for name in self.names if name not in verdict.failures]
        self.again += verdict.again
        return verdict

    async def settle(self) -> None:
        """A vote that only drops the engines in trouble."""
        await self.vote(self._rank.coordinator.settle)
