"""One call on one rank: meet the other ranks, update each engine, and report."""

import logging

import torch
import torch.distributed as dist

from fp8sync.bridge import kernels
from fp8sync.bridge.errors import InputError, RefusedError
from fp8sync.bridge.layout import Layout
from fp8sync.bridge.payload.routes import Routes
from fp8sync.bridge.protocol.loop import gather
from fp8sync.bridge.report import SyncReport
from fp8sync.bridge.sender.call import Call, Method
from fp8sync.bridge.sender.chains import Chains
from fp8sync.bridge.sender.collective import Collective, nothing
from fp8sync.bridge.sender.connections import Connections
from fp8sync.bridge.sender.engine_update import EngineUpdate
from fp8sync.bridge.sender.handles import Handles
from fp8sync.bridge.sender.leader.coordinator import Coordinator
from fp8sync.bridge.sender.participants import Participants
from fp8sync.bridge.sender.preparation import Preparation
from fp8sync.bridge.sender.records import Arrival, Manifest, Roster
from fp8sync.transport import site

log = logging.getLogger("fp8sync")


class Sync:
    """Runs a bridge's calls, one at a time, on its worker thread. Only the first rank's `leader` has work."""

    def __init__(
        self, collective: Collective, leader: Coordinator, handles: Handles, routes: Routes, connections: Connections
    ) -> None:
        self._collective = collective
        self._team = collective.team
        self._leader = leader
        self._handles = handles
        self._routes = routes
        self._connections = connections
        self._manifest: Manifest | None = None  # the one that the first rank is known to have

    def run(self, call: Call) -> SyncReport | list[str] | None:
        """Returns the report of a sync, or the names that were to be listed."""
        device = call.layout.device if call.layout else torch.device("cpu")
        try:
            with torch.no_grad(), kernels.working_on(device, call.stream):
                self._collective.call(lambda: self._work(call), self._leader.abandon, call.require_not_cancelled)
        finally:
            self._routes.release()
        if call.method is Method.LIST:
            return call.engines
        if call.method is Method.CONNECT:
            _require_connected(call)
            return None
        if not call.reports or (call.failures and call.options.require_all):
            raise call.error(call.failures)
        report = call.report()
        if self._team.rank == 0:
            _log(report)
        return report

    async def _work(self, call: Call) -> None:
        with call.clock.phase("connect"):
            connected = await self._arrive(call)
        if call.method is Method.LIST:
            return
        preparation = Preparation(call, self._collective, self._routes, self._connections)
        reads_once = call.method is Method.START_SYNC or self._routes.layout.feed.is_collective
        if call.method is Method.SYNC and not reads_once:
            self._anticipate(connected, Chains(call.engines, self._connections, call.options))
        with call.clock.phase("prepare"):
            self._routes.exchange()
        if call.method is Method.CONNECT:
            return await self._update_all(call.engines, call, preparation, write=False)
        if reads_once:
            await self._read_once(call, preparation)
        else:
            await preparation.for_all(connected, snapshot=False)
        await self._update_all(call.sound_engines, call, preparation, write=True)

    async def _arrive(self, call: Call) -> list[str]:
        """Meet the other ranks. Returns those of the call's engines that are still connected."""
        connections = self._connections
        arrival = Arrival(self._handles.listings, [], call.step, call.method.value)
        arrival.chosen = None if call.chosen is None else list(map(self._handles.known_name, call.chosen))
        manifest = self._manifest
        if call.layout is None:
            assert call.source_error is not None
            arrival.failure = self._collective.describe(call.source_error)
        else:
            manifest = self._follow_source(call.layout)
            arrival.manifest = manifest if self._manifest is None else None
        arrival.sessions = [each.session for each in connections.by_name.values() if each.is_sound()]

        async def admit(arrivals: list[Arrival]) -> Roster:
            return self._leader.admit(arrivals, call.files)

        roster: Roster = await self._team.arrive(arrival, Arrival, admit, Roster)
        self._manifest = manifest
        connections.drop([name for name in connections.by_name if name not in roster.connected])
        call.engines, call.engine_count = roster.engines, roster.count
        call.weight_version = roster.weight_version
        call.has_in_process_engine = roster.has_in_process_engine
        call.bytes_by_rank = [0] * self._team.size
        return [name for name in roster.connected if name in roster.engines]

    def _follow_source(self, layout: Layout) -> Manifest:
        """What this rank holds. If that has changed, or its routes no longer fit, all its connections end."""
        if self._manifest is not None and layout is self._routes.layout:
            return self._manifest
        manifest = Manifest([held.region for held in layout.held], site.here(layout.device), layout.converted)
        if manifest != self._manifest or not self._routes.can_follow(layout):
            self._manifest = None
            self._connections.drop(self._connections.by_name)
            self._routes.forget()
        self._routes.layout = layout
        return manifest

    def _anticipate(self, names: list[str], chains: Chains) -> None:
        """Let these engines get ready meanwhile. One in a group or a chain must first wait for the others."""
        for name in names:
            if self._team.rank == 0 and not (self._connections.in_group(name) or chains.may_wait(name)):
                self._leader.session_of(name).anticipate()

    async def _read_once(self, call: Call, preparation: Preparation) -> None:
        """Connect all engines first, so that one pass over the weights serves them all."""
        await self._update_all(call.engines, call, preparation, write=False)
        await preparation.for_all(call.sound_engines, snapshot=call.method is Method.START_SYNC)
        self._routes.require_same_revision()
        await self._team.agree("snapshot", None, None, nothing, None)
        if call.method is Method.START_SYNC:
            self._let_training_go_on(call)

    def _let_training_go_on(self, call: Call) -> None:
        """Every rank has its snapshot."""
        call.is_snapshot_taken = True
        if call.has_in_process_engine:
            call.notes.append("start_sync waited for the whole sync, since an engine shares the trainer's process")
            return
        has_group = any(map(self._connections.in_group, call.sound_engines))
        if has_group and (self._team.size > 1 or (dist.is_initialized() and dist.get_world_size() > 1)):
            # Two communicators whose kernels start in different orders on different ranks can deadlock.
            call.notes.append("start_sync waited for the whole sync, since training has collectives of its own")
            return
        if call.stream is not None:
            torch.cuda.set_stream(torch.cuda.Stream())
        call.release_trainer()

    async def _update_all(self, names: list[str], call: Call, preparation: Preparation, *, write: bool) -> None:
        """Each engine on its own and side by side, but for the group. Those that turn out to need one come after."""

        chains = Chains(names, self._connections, call.options)

        async def update(together: list[str]) -> list[str]:
            while True:
                engines = Participants(together, call, self._team, self._leader, self._connections)
                update = EngineUpdate(engines, call, preparation, self._routes, self._connections, chains)
                await update.run(write=write)
                if engines.is_group:
                    await self._update_all(engines.again, call, preparation, write=write)
                if engines.is_group or not engines.again:
                    return together if update.waits_for_group else []

        while names:
            group = [name for name in names if self._connections.in_group(name)]
            alone = [name for name in names if name not in group]
            waiting = await gather(update(each) for each in [group, *([name] for name in alone)] if each)
            names = [name for name in call.engines if any(name in each for each in waiting)]
        chains.learn()


def _require_connected(call: Call) -> None:
    """An engine that does not fit is an error. One that does not answer is not, while another does."""
    misfits = [name for name, why in call.failures.items() if isinstance(why.error(), InputError | RefusedError)]
    if misfits or not call.sound_engines:
        raise call.error(misfits or call.failures)


def _log(report: SyncReport) -> None:
    log.info("%s", report)
    for engine in report.engines:
        if engine.error is not None:
            log.warning("%s was not updated: %s", engine.name, engine.error)
        elif engine.still_paused:
            log.warning("%s: %s", engine.name, engine.notes[-1])
