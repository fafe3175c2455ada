"""One engine's update, or one cohort's, as every trainer rank runs it. Updates go on side by side.

Each step is work on this rank, then a vote, on which the first rank acts. All ranks follow its verdicts, and
nothing else, so they take the same steps.
"""

import time
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING

import msgspec

from fp8sync.bridge.errors import Failure, RefusedError
from fp8sync.bridge.links.base import Cargo, Member
from fp8sync.bridge.links.forward import NcclForward
from fp8sync.bridge.protocol import messages as m
from fp8sync.bridge.protocol.loop import Async, Wait, each, gather, next_turn
from fp8sync.bridge.report import EngineReport, Stopwatch
from fp8sync.bridge.sender.call import Call, Method
from fp8sync.bridge.sender.connection import Connection, Outlet
from fp8sync.bridge.sender.records import Committed, Tally, Trouble, Verdict
from fp8sync.bridge.sender.session import Session
from fp8sync.transport import nccl

if TYPE_CHECKING:
    from fp8sync.bridge.sender.rank import Rank

_COURTESY_SECONDS = 1.0


class EngineUpdate:
    """`names` are connected engines: one, or all that share a cohort."""

    def __init__(self, rank: "Rank", call: Call, names: list[str]) -> None:
        self.again: list[str] = []  # the engines that failed in a way that a new session may mend
        self._rank = rank
        self._call = call
        self._names = names  # those that are left
        self._all_names = names
        self._is_cohort = rank.connections[names[0]].in_cohort
        self._link = next((link for name in names if (link := rank.connections[name].cohort_link)), None)
        self._label = "cohort" if self._is_cohort else f"engine {names[0]}"
        self._troubles: dict[str, Trouble] = {}  # this rank's, since its last vote
        self._clock = Stopwatch()

    async def run(self, *, write: bool) -> None:
        """Without `write`, only make sure that the engines could be written."""
        try:
            await self._get_ready(write)
            if write:
                await self._write()
            else:
                await self._vote(self._rank.coordinator.settle)
            await self._give_back()
        except BaseException:  # the call is halted, perhaps in the middle of a message
            self._rank.drop(self._names)
            raise
        self._call.clock.include(self._clock)

    async def _give_back(self) -> None:
        """Free the buffers that were taken for this call. The engine may need that memory as soon as it returns."""

        async def give_back(name: str) -> None:
            await gather(outlet.end.give_back() for outlet in self._outlets(name) if outlet.end)

        # The update stands whatever happens here. A connection that has failed is found at its next use.
        await each({name: give_back(name) for name in self._all_names if name in self._rank.connections})

    @property
    def _untroubled(self) -> list[str]:
        return [name for name in self._names if name not in self._troubles]

    @property
    def _seated(self) -> list[str]:
        """The engines with receivers that take part in an exchange themselves."""
        return [name for name in self._names if self._rank.connections[name].cohort_link]

    @property
    def _forwarded(self) -> dict[str, Connection]:
        """The engines with receivers that a trainer rank forwards to."""
        connections = self._rank.connections
        return {name: connections[name] for name in self._names if connections[name].is_forwarded}

    def _outlets(self, name: str) -> list[Outlet]:
        return list(self._rank.connections[name].outlets.values())

    async def _get_ready(self, write: bool) -> None:
        """All that can fail without the engine's being at fault comes here, while it still serves."""
        with self._clock.phase("connect"):
            if not all(self._rank.connections[name].is_joined for name in self._names):
                await self._let_others_finish()
            _, failures = await each({name: self._rank.join(name, self._call) for name in self._names})
            self._troubles |= {name: Trouble(failure) for name, failure in failures.items()}
        with self._clock.phase("prepare"):
            if write:
                failures = await self._rank.agree_on_amaxes(self._names, self._call)
                self._troubles = {
                    name: Trouble(why, in_trainer=True) for name, why in failures.items()
                } | self._troubles
            for name in self._untroubled:
                self._prepare(name, write)
            await gather(self._attach(name) for name in self._untroubled)
            if write:
                await self._send_scales()
        with self._clock.phase("connect"):
            if await self._renew_cohort():
                await self._attach_cohort()
            if self._forwarded:
                await self._connect_forwarding()

    async def _let_others_finish(self) -> None:
        """A new route takes long to make, and the loop would leave other engines out of service meanwhile."""
        deadline = time.monotonic() + _COURTESY_SECONDS
        while self._call.writing and time.monotonic() < deadline:
            await next_turn(Wait())

    def _prepare(self, name: str, write: bool) -> None:
        routes = self._rank.routes
        try:
            if write:
                routes.prepare(self._outlets(name))
            elif self._call.method is Method.CONNECT:
                routes.rehearse(self._outlets(name))
            if not self._call.is_snapshot_taken:
                self._rank.connections[name].check_ties(routes.layout, routes.locate)
        except Exception as error:
            failure = Failure.of(error)
            failure = failure if isinstance(error, RefusedError) else self._rank.collective.here(failure)
            self._troubles[name] = Trouble(failure, in_trainer=True)

    async def _attach(self, name: str) -> None:
        cargo_of = self._rank.routes.cargo_if_prepared
        outlets = {outlet: outlet.end for outlet in self._outlets(name) if outlet.end}
        _, failures = await each({outlet: end.attach(cargo_of(outlet.route)) for outlet, end in outlets.items()})
        for outlet, failure in failures.items():
            self._troubles.setdefault(name, Trouble(failure, link=outlet.link.name))
        try:
            await self._rank.forwarding.attach(self._rank.connections[name], self._rank.routes.layout.device)
        except Exception as error:
            self._troubles.setdefault(name, Trouble(Failure.of(error), link=NcclForward.name))

    async def _send_scales(self) -> None:
        async def send(name: str) -> None:
            await gather(outlet.send_scales() for outlet in self._outlets(name))

        _, failures = await each({name: send(name) for name in self._untroubled})
        self._troubles |= {name: Trouble(failure) for name, failure in failures.items()}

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

        return (await self._vote(decide, Tally({}, needs_rendezvous=is_needed))).rendezvous

    async def _attach_cohort(self) -> None:
        """Older receivers join only when the exchange starts, and then so do all."""
        endpoints = [end for name in self._seated for end in self._rank.connections[name].wiring.endpoints]
        if all(m.ATTACHES in endpoint.features for endpoint in endpoints):
            assert self._link is not None
            try:
                await self._rank.cohort.attach()
            except Exception as error:
                self._rank.close_cohort()  # at once, so that those who wait for this rank give up too
                self._fail_together(self._seated, error, link=self._link.name)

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

    def _fail_together(self, names: list[str], error: Exception, link: str | None = None) -> None:
        trouble = Trouble(Failure.of(error), link, in_exchange=len(names) > 1)
        self._troubles |= dict.fromkeys(names, trouble)

    async def _write(self) -> None:
        self._call.writing += 1
        try:
            with self._clock.phase("pause"):
                await self._open()
            if self._names:
                await self._send_and_commit()
        finally:
            self._call.writing -= 1

    async def _open(self) -> None:
        """Start the update, and take the engines out of service."""
        files = self._call.files

        async def begin_and_admit(session: Session) -> None:
            await session.begin(files)
            await session.admit_data()

        if not self._is_cohort:
            await self._advance(begin_and_admit)
            return
        # No member of a cohort is paused before all have answered, and those that did have their communicator.
        await self._advance(lambda session: session.begin(files))
        if await self._renew_cohort():
            await self._attach_cohort()
        await self._advance(Session.admit_data)

    async def _advance(self, step: Callable[[Session], Async[None]]) -> None:
        await self._vote(lambda tallies: self._rank.coordinator.advance(tallies, self._names, step))

    async def _send_and_commit(self) -> None:
        coordinator, call = self._rank.coordinator, self._call
        with self._clock.phase("copy"):
            tally = await self._copy()
        with self._clock.phase("verify"):
            await self._verify()
        with self._clock.phase("commit"):
            verdict = await self._vote(lambda tallies: coordinator.commit(tallies, self._names, call.step), tally)
        call.bytes_by_rank = [a + b for a, b in zip(call.bytes_by_rank, verdict.bytes_by_rank, strict=True)]
        for name, committed in verdict.committed.items():
            call.reports[name] = self._report(name, committed, verdict.received[name])

    async def _copy(self) -> Tally:
        tally = Tally({}, {})
        await self._renew_cohort()  # if a member has failed to pause
        if self._seated:
            try:
                tally.left += await self._rank.cohort.send(dict(self._cohort_cargo()))
            except Exception as error:
                self._rank.close_cohort()
                self._fail_together(self._seated, error)
            # NCCL may buffer a send, so a seal could otherwise reach a receiver before its part in the exchange.
            await self._vote(self._rank.coordinator.settle)
        if self._forwarded:
            await self._forward(tally)
        _, failures = await each({name: self._send(name, tally) for name in self._untroubled})
        self._troubles |= {name: Trouble(failure) for name, failure in failures.items()}
        return tally

    async def _forward(self, tally: Tally) -> None:
        """No rank seals a forwarded route before its forwarder has voted that all of it was read."""
        forwarded = self._forwarded
        try:
            tally.left += await self._rank.forwarding.send(list(forwarded.values()))
        except Exception as error:
            self._fail_together(list(forwarded), error)
        for name, connection in forwarded.items():
            for hand_over in connection.hand_overs:
                if hand_over.failure:
                    self._troubles[name] = Trouble(hand_over.failure)
        await self._vote(self._rank.coordinator.settle)

    def _cohort_cargo(self) -> Iterator[tuple[Hashable, Cargo]]:
        for name in self._names:
            for index, outlet in self._rank.connections[name].outlets.items():
                if outlet.link.cohort:
                    yield (name, index), outlet.route.cargo()

    async def _send(self, name: str, tally: Tally) -> None:
        call, outlets = self._call, self._outlets(name)
        call.expect_bytes(sum(outlet.route.tiles.stream_bytes for outlet in outlets if outlet.end))
        sizes = await gather(outlet.send(call.method is Method.SYNC, call.count_bytes) for outlet in outlets)
        tally.sent[name] = sum(sizes)
        tally.left += sum(size for outlet, size in zip(outlets, sizes, strict=True) if outlet.end)

    async def _verify(self) -> None:
        async def read_back(name: str) -> None:
            await gather(outlet.peer.confirm() for outlet in self._outlets(name))
            # Digests show a change only if they were all taken before it.
            is_digested_ahead = self._rank.options.verify and not any(o.route.is_banded for o in self._outlets(name))
            if not is_digested_ahead and not self._call.is_snapshot_taken:
                self._rank.routes.layout.require_unchanged()

        _, failures = await each({name: read_back(name) for name in self._untroubled})
        self._troubles |= {name: Trouble(failure) for name, failure in failures.items()}

    async def _vote(self, decide: Callable[[list[Tally]], Async[Verdict]], tally: Tally | None = None) -> Verdict:
        """Hand in this rank's troubles, and go on with the engines that no rank had any with."""
        vote = msgspec.structs.replace(tally or Tally({}), troubles=self._troubles)
        self._troubles = {}
        verdict: Verdict = await self._rank.collective.team.agree(self._label, vote, Tally, decide, Verdict)
        self._call.failures |= verdict.failures
        self._rank.drop(verdict.dropped)
        self._names = [name for name in self._names if name not in verdict.failures]
        self.again += verdict.again
        return verdict

    def _report(self, name: str, committed: Committed, received: int) -> EngineReport:
        wiring = self._rank.connections[name].wiring
        notes = [*self._rank.routes.layout.notes, *wiring.notes, *self._call.notes]
        if committed.resume_failure:
            notes.append(f"it is updated, but still paused: {committed.resume_failure.message}")
        unverified = (*wiring.unverified, *committed.rewritten)
        return EngineReport(
            name=name,
            version=committed.version,
            links=tuple(wiring.links),
            bytes_received=received,
            paused_seconds=committed.paused_seconds,
            converted=wiring.converted | dict.fromkeys(committed.rewritten, "post-processed"),
            max_errors=committed.max_errors,
            left_out=wiring.left_out,
            notes=tuple(notes),
            unverified=unverified,
            verified=self._rank.options.verify and not unverified,
            still_paused=committed.resume_failure is not None,
        )


def _joined(first: Verdict, second: Verdict) -> Verdict:
    return Verdict(first.failures | second.failures, first.dropped + second.dropped, first.again + second.again)
