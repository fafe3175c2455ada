"""The steps of an update that all trainer ranks take together over NCCL: the cohort's exchange, and forwarding."""

from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING

from fp8sync.bridge.errors import Failure
from fp8sync.bridge.links.base import Cargo, Member
from fp8sync.bridge.links.forward import NcclForward
from fp8sync.bridge.sender.connection import Connection
from fp8sync.bridge.sender.participants import Participants
from fp8sync.bridge.sender.records import Tally, Trouble, Verdict
from fp8sync.transport import nccl

if TYPE_CHECKING:
    from fp8sync.bridge.sender.rank import Rank


class Exchanges:
    """Each step does nothing for engines that need no NCCL."""

    def __init__(self, rank: "Rank", engines: Participants) -> None:
        self._rank = rank
        self._engines = engines
        links = [rank.connections[name].cohort_link for name in engines.names]
        self._link = next(filter(None, links), None)

    @property
    def _seated(self) -> list[str]:
        """The engines with receivers that take part in an exchange themselves."""
        return [name for name in self._engines.names if self._rank.connections[name].cohort_link]

    @property
    def _forwarded(self) -> dict[str, Connection]:
        """The engines with receivers that a trainer rank forwards to."""
        connections = self._rank.connections
        return {name: connections[name] for name in self._engines.names if connections[name].is_forwarded}

    async def connect(self) -> None:
        """Make the communicators that are missing, and try their connections."""
        await self.seat_cohort()
        if self._forwarded:
            await self._connect_forwarding()

    async def seat_cohort(self) -> None:
        """Give the engines that are left a communicator of their own, if they have none."""
        if not await self._renew_cohort():
            return
        assert self._link is not None
        try:
            await self._rank.cohort.attach()
        except Exception as error:
            self._rank.close_cohort()  # at once, so that those who wait for this rank give up too
            self._fail_together(self._seated, error, link=self._link.name)

    async def run(self) -> int:
        """Move the data. Returns the bytes that have left this rank."""
        await self._renew_cohort()  # if a member has failed to pause
        left = await self._run_cohort() if self._seated else 0
        if self._forwarded:
            left += await self._forward()
        return left

    async def _renew_cohort(self) -> bool:
        """Make a new cohort unless the last one had just these sessions. Returns whether it did."""
        rank, link = self._rank, self._link
        if link is None or link.cohort is None or not self._seated or rank.has_cohort(self._seated):
            return False
        kind = link.cohort[0]
        rendezvous = await self._meet(self._seated, link.name, kind.new_rendezvous, is_needed=True)
        names = self._seated
        if not names or rendezvous is None:
            return False
        members: dict[Hashable, Member] = {
            (name, index): member for name in names for index, member in rank.connections[name].members().items()
        }
        options = rank.options
        rank.set_cohort(names, kind(rendezvous, members, rank.number, options.kept_staging_bytes, options.timeout))
        return True

    async def _connect_forwarding(self) -> None:
        """Give the trainer's ranks a communicator for these engines, unless each rank still has one."""
        forwarding = self._rank.forwarding
        is_needed = not forwarding.serves(list(self._forwarded.values()))
        rendezvous = await self._meet(list(self._forwarded), NcclForward.name, nccl.new_id, is_needed)
        if rendezvous is None or not self._forwarded:
            return
        try:
            await forwarding.connect(rendezvous, list(self._forwarded.values()), self._rank.routes.layout.device)
        except Exception as error:
            self._fail_together(list(self._forwarded), error, link=NcclForward.name)

    async def _meet(self, names: list[str], link: str, make: Callable[[], bytes], is_needed: bool) -> bytes | None:
        """Vote. If any rank needs a rendezvous for the `link` of these engines, the first rank makes one for all."""
        settle = self._rank.coordinator.settle

        async def decide(tallies: list[Tally]) -> Verdict:
            verdict = await settle(tallies)
            try:
                verdict.rendezvous = make() if any(tally.needs_rendezvous for tally in tallies) else None
            except Exception as error:
                trouble = Trouble(Failure.of(error), link=link)
                tallies = [Tally(dict.fromkeys(set(names) - verdict.failures.keys(), trouble))]
                verdict = _joined(verdict, await settle(tallies))
            return verdict

        return (await self._engines.vote(decide, Tally({}, needs_rendezvous=is_needed))).rendezvous

    async def _run_cohort(self) -> int:
        left = 0
        try:
            left = await self._rank.cohort.send(dict(self._cohort_cargo()))
        except Exception as error:
            self._rank.close_cohort()
            self._fail_together(self._seated, error)
        # NCCL may buffer a send, so a seal could otherwise reach a receiver before its part in the exchange.
        await self._engines.settle()
        return left

    def _cohort_cargo(self) -> Iterator[tuple[Hashable, Cargo]]:
        for name in self._engines.names:
            for index, outlet in self._rank.connections[name].outlets.items():
                if outlet.link.cohort:
                    yield (name, index), outlet.route.cargo()

    async def _forward(self) -> int:
        """No rank seals a forwarded route before its forwarder has voted that all of it was read."""
        forwarded = self._forwarded
        left = 0
        try:
            left = await self._rank.forwarding.send(list(forwarded.values()))
        except Exception as error:
            self._fail_together(list(forwarded), error)
        for name, connection in forwarded.items():
            for hand_over in connection.hand_overs:
                if hand_over.failure:
                    self._engines.troubles[name] = Trouble(hand_over.failure)
        await self._engines.settle()
        return left

    def _fail_together(self, names: list[str], error: Exception, link: str | None = None) -> None:
        trouble = Trouble(Failure.of(error), link, in_exchange=len(names) > 1)
        self._engines.troubles |= dict.fromkeys(names, trouble)


def _joined(first: Verdict, second: Verdict) -> Verdict:
    return Verdict(first.failures | second.failures, first.dropped + second.dropped, first.again + second.again)
