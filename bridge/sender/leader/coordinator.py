"""The decisions that the first trainer rank takes for all: one for each step of each engine's update."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from fp8sync.bridge.errors import Failure, InputError, PeerError, some
from fp8sync.bridge.formats import Recipe
from fp8sync.bridge.heartbeat import Pulse, patiently
from fp8sync.bridge.options import Options
from fp8sync.bridge.protocol.loop import Async, each, gather
from fp8sync.bridge.sender.agreement import Halted
from fp8sync.bridge.sender.handles import EngineCalls, Located
from fp8sync.bridge.sender.leader.offer import Circumstances, Trainer
from fp8sync.bridge.sender.leader.pausing import Debt
from fp8sync.bridge.sender.leader.session import Phase, Session
from fp8sync.bridge.sender.records import Arrival, Listing, Manifest, Outcome, Roster, Tally, Trouble, Wiring
from fp8sync.transport import nccl

# How long a sync waits for a silent engine to show a sign of life, while others are there to be updated.
_GRACE_SECONDS = 0.1
_RESTART_SECONDS = 1.0  # for one whose connection was lost since the last sync
_REGROUP_SECONDS = 5.0  # for the survivors of a joint exchange, which have their communicators to abort first
Owners = dict[int, Listing]  # the ranks that call an engine's handles


@dataclass(eq=False)
class _Engine:
    """What the first rank knows of an engine, from one session to the next."""

    owners: Owners
    session: Session | None = None
    patience: float | None = None  # set while it is silent
    debt: Debt = Debt.NONE
    failed_links: dict[str, str] = field(default_factory=dict)


class Coordinator:
    """Keeps a session with each engine, and answers the ranks' votes. `request` has a rank call one of its handles."""

    def __init__(
        self, options: Options, recipe: Recipe, request: Callable[[int, Sequence[Any]], Future], pulse: Pulse
    ) -> None:
        self._options = options
        self._recipe = recipe
        self._request = request
        self._pulse = pulse
        self._engines: dict[str, _Engine] = {}
        self._first_ranks_names: set[str] = set()
        self._manifests: dict[int, Manifest] = {}
        self._trainer: Trainer | None = None
        self._files: Mapping[str, bytes] = {}
        self._connected_now: set[str] = set()  # in this call
        self._regrouped: set[str] = set()  # in this call
        self._has_committed = False  # in this call
        self._syncs = 0  # the earlier calls that have updated an engine
        self._step: int | None = None

    @property
    def _weight_version(self) -> int:
        return self._syncs + 1 if self._step is None else self._step

    @property
    def sessions(self) -> list[Session]:
        return [engine.session for engine in self._engines.values() if engine.session]

    def session_of(self, name: str) -> Session:
        session = self._engines[name].session
        assert session is not None
        return session

    def admit(self, arrivals: list[Arrival], files: Mapping[str, bytes]) -> Roster:
        """Start a call. A session goes on if all ranks find it sound, and nothing that it planned for has changed."""
        self._files = files
        self._connected_now.clear()
        self._regrouped.clear()
        self._syncs += self._has_committed
        self._has_committed = False
        self._step = arrivals[0].step
        _require_one_call(arrivals)
        for rank, arrival in enumerate(arrivals):
            if arrival.manifest and arrival.manifest != self._manifests.get(rank):
                self._manifests[rank] = arrival.manifest
                self._trainer = None
        self._list_engines(arrivals)
        if self._trainer is None:
            manifests = [self._manifests[rank] for rank in range(len(arrivals))]
            self._trainer = patiently(lambda: Trainer(manifests, self._recipe, self._options), self._pulse)
        connected = [name for name, engine in self._engines.items() if self._goes_on(engine.session, arrivals)]
        for name in connected:
            self.session_of(name).start_call(files)
        chosen = self._choose(arrivals)
        in_process = any(each.shares_process for name in chosen for each in self._engines[name].owners.values())
        return Roster(chosen, connected, len(self._engines), in_process, self._weight_version)

    def _choose(self, arrivals: list[Arrival]) -> list[str]:
        """The engines that this call is for: those that any rank has named, or all."""
        if all(arrival.chosen is None for arrival in arrivals):
            return list(self._engines)
        chosen: set[str] = set()
        for rank, arrival in enumerate(arrivals):
            if arrival.chosen is None:
                raise InputError(f"trainer rank {rank} syncs all engines, and another only some")
            own = {each.owners[rank].name: name for name, each in self._engines.items() if rank in each.owners}
            chosen.update(own.get(name, name) for name in arrival.chosen)
        if unknown := sorted(chosen - self._engines.keys()):
            raise InputError(f"{unknown[0]} is not one of this bridge's engines, which are {some(list(self._engines))}")
        if not chosen:
            raise InputError("engines= names no engine: leave it out to sync all")
        return [name for name in self._engines if name in chosen]

    def _goes_on(self, session: Session | None, arrivals: list[Arrival]) -> bool:
        if session is None or any(session.token not in arrival.sessions for arrival in arrivals):
            return False
        return not session.checks_config or session.config == self._files.get("config.json")

    def _list_engines(self, arrivals: list[Arrival]) -> None:
        # Ranks often all pass the same engines, and only the first then adds and removes them.
        self._first_ranks_names.update(listing.name for listing in arrivals[0].engines if not listing.in_process)
        removed = self._first_ranks_names - {listing.name for listing in arrivals[0].engines}
        listed: dict[str, Owners] = defaultdict(dict)
        names: dict[tuple[str, str], str] = {}  # a loopback address names another engine on each machine
        for rank, arrival in enumerate(arrivals):
            for listing in arrival.engines:
                if listing.in_process:
                    listed[listing.name][rank] = listing
                elif listing.name not in removed:
                    name = f"{listing.name} on rank {rank}'s machine" if listing.name in listed else listing.name
                    scope = self._manifests[rank].site.scope_of(listing.name)
                    if names.setdefault((listing.name, scope), name) == name:
                        listed[name][rank] = listing
        if not listed:
            raise InputError("the bridge has no engine to sync to")
        for name, owners in listed.items():
            if (parts := max(listing.parts for listing in owners.values())) != len(owners):
                raise InputError(f"{name} has {parts} ranks, but {len(owners)} were given: pass it on each of them")
        kept = {name: engine for name, engine in self._engines.items() if engine.owners == listed.get(name)}
        for name, engine in self._engines.items():
            if engine.session and name not in kept:
                engine.session.close()
        self._engines = {name: kept.get(name) or _Engine(owners) for name, owners in listed.items()}

    async def connect(self, name: str, _votes: object = None) -> Wiring | Failure:
        """Start a new session with an engine."""
        engine = self._engines[name]
        await self._drop(engine, _RESTART_SECONDS)
        if name not in self._connected_now:  # what failed in an earlier call may work by now
            engine.failed_links.clear()
        self._connected_now.add(name)
        listing = engine.owners[min(engine.owners)]
        calls = EngineCalls(listing.name, list(engine.owners), self._request, self._options.timeout)
        session = engine.session = Session(calls, self._options, engine.debt, self._files)

        def circumstances(located: Located) -> Circumstances:
            used_gpus = {gpu for other in self.sessions if other is not session for gpu in other.gpus}
            return Circumstances(located, self._files.get("config.json"), used_gpus, engine.failed_links)

        assert self._trainer is not None
        try:
            wiring = await session.connect(self._trainer, self._patience(engine), circumstances, self._pulse)
        except Exception as error:
            failure = Failure.of(error)
            await self._drop(engine)
            if not isinstance(failure.error(), PeerError):  # a refusal is an answer too
                engine.patience = None
            return failure
        engine.patience = None
        return wiring

    def _patience(self, engine: _Engine) -> float | None:
        """A silent engine gets the whole timeout only where the sync cannot succeed without it."""
        if engine.patience is None:
            return None
        others_answer = any(other.patience is None for other in self._engines.values())
        if self._options.require_all or not others_answer:
            return self._options.timeout
        return min(engine.patience, self._options.timeout)

    async def settle(self, tallies: list[Tally], _names: Collection[str] = ()) -> Outcome:
        """One failure for each engine that any rank had trouble with, and the end of its session."""
        troubles: dict[str, Trouble] = {}
        for tally in tallies:
            for name, trouble in tally.troubles.items():
                if name not in troubles or (troubles[name].failure.echo and not trouble.failure.echo):
                    troubles[name] = trouble
        verdict = Outcome({name: trouble.failure for name, trouble in troubles.items()}, [], [])
        # A session is spared only if no rank has found fault with the engine.
        faults = {name for tally in tallies for name, trouble in tally.troubles.items() if not trouble.in_trainer}
        verdict.dropped = [name for name in troubles if name in faults]
        verdict.again = [name for name in verdict.dropped if self._tries_again(name, troubles[name])]
        patience = {name: _REGROUP_SECONDS if troubles[name].in_exchange else _GRACE_SECONDS for name in troubles}
        await gather(self._drop(self._engines[name], patience[name]) for name in verdict.dropped)
        return verdict

    def _tries_again(self, name: str, trouble: Trouble) -> bool:
        if trouble.link is None:
            is_first_time = name not in self._regrouped
            self._regrouped.add(name)
            return trouble.in_exchange and is_first_time
        if name not in self._connected_now:  # the engine may have died or restarted, with no fault in the link
            return True
        engine = self._engines[name]
        if self.session_of(name).forces_link or trouble.link in engine.failed_links:
            return False
        engine.failed_links[trouble.link] = trouble.failure.message
        return True

    async def meet(self, link: str, members: Collection[str], tallies: list[Tally], _names: object) -> Outcome:
        """If any rank needs a new communicator for the `link` of these engines, make its rendezvous."""
        verdict = await self.settle(tallies)
        try:
            verdict.rendezvous = nccl.new_id() if any(tally.needs_rendezvous for tally in tallies) else None
        except Exception as error:
            trouble = Trouble(Failure.of(error), link=link)
            more = await self.settle([Tally(dict.fromkeys(set(members) - verdict.failures.keys(), trouble))])
            return Outcome(verdict.failures | more.failures, verdict.dropped + more.dropped, verdict.again + more.again)
        return verdict

    async def advance(
        self, step: Callable[[Session], Async[None]], tallies: list[Tally], names: Collection[str]
    ) -> Outcome:
        """Take `step` with those of `names` that no rank had trouble with."""
        verdict = await self.settle(tallies)
        sound = [name for name in names if name not in verdict.failures]
        _, failures = await each({name: step(self.session_of(name)) for name in sound})
        return await self._add_failures(verdict, failures)

    async def commit(self, tallies: list[Tally], names: Collection[str]) -> Outcome:
        """Commit those of `names` that have all ranks' data."""
        verdict = await self.settle(tallies)
        complete = [name for name in names if name not in verdict.failures]
        commits = {name: self.session_of(name).commit(self._weight_version, self._step) for name in complete}
        verdict.committed, failures = await each(commits)
        self._has_committed |= bool(verdict.committed)
        verdict.received = {name: sum(tally.sent.get(name, 0) for tally in tallies) for name in verdict.committed}
        verdict.relayed = {name: sum(tally.relayed.get(name, 0) for tally in tallies) for name in verdict.committed}
        verdict.bytes_by_rank = [tally.left for tally in tallies]
        for name, committed in verdict.committed.items():
            squares = [each for tally in tallies for each in tally.squares.get(name, ())]
            if size := sum(values for _, values in squares):
                error = math.sqrt(sum(errors for errors, _ in squares) / size)
                verdict.committed[name] = replace(committed, quantization_error=error)
        return await self._add_failures(verdict, failures)

    async def _add_failures(self, verdict: Outcome, failures: dict[str, Failure]) -> Outcome:
        verdict.failures |= failures
        verdict.dropped += failures
        await gather(self._drop(self._engines[name]) for name in failures)
        return verdict

    async def _drop(self, engine: _Engine, patience: float = _GRACE_SECONDS) -> None:
        """End the engine's session, if it has one. If it does not answer, the next waits only `patience` for it."""
        session = engine.session
        if session is None:
            return
        answered = await session.abort()
        engine.session = None
        engine.debt = session.debt
        engine.patience = None if answered else patience
        if not answered and engine in self._engines.values():
            session.watch_for_return()

    async def abandon(self) -> None:
        """The call as a whole has failed: end the sessions that it left in the middle of something."""
        busy = [
            engine for engine in self._engines.values() if engine.session and engine.session.phase is not Phase.IDLE
        ]
        await gather(self._drop(engine, self._options.timeout) for engine in busy)

    async def remove(self, names: Collection[str]) -> None:
        await gather(self._drop(self._engines.pop(name)) for name in names if name in self._engines)

    async def close(self) -> None:
        await self.remove(list(self._engines))


def _require_one_call(arrivals: list[Arrival]) -> None:
    """Ranks that are at different steps would give the engine a mixture."""
    for rank, arrival in enumerate(arrivals):
        if arrival.failure:
            raise Halted(arrival.failure)
        if (arrival.method, arrival.step) != (arrivals[0].method, arrivals[0].step):
            calls = [f"{each.method}({'' if each.step is None else f'step={each.step}'})" for each in arrivals]
            raise InputError(f"trainer rank 0 has called {calls[0]}, and trainer rank {rank} {calls[rank]}")
