"""The bridge: what users call on every trainer rank."""

import contextlib
import logging
import threading
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any, Self

import torch

from fp8sync.bridge.errors import Failure, InputError, RefusedError, SyncError, some
from fp8sync.bridge.formats import Region
from fp8sync.bridge.interfaces import Engine, Source, recipe_of
from fp8sync.bridge.layout import Layout
from fp8sync.bridge.options import Options
from fp8sync.bridge.protocol.loop import Heartbeat, Switchboard, background
from fp8sync.bridge.report import EngineReport, Stopwatch, SyncReport
from fp8sync.bridge.sender.agreement import Team
from fp8sync.bridge.sender.coordinator import Arrival, Failures, Leader, Outcome, Roster, Start, Tally
from fp8sync.bridge.sender.rank import Dispatch, Progress
from fp8sync.transport import site

log = logging.getLogger("fp8sync")
_WATCH_SECONDS = 0.1


@dataclass
class _Sync:
    """One call's progress. Engines go by key; one with a failure takes no further part."""

    clock: Stopwatch = field(default_factory=Stopwatch)
    names: dict[int, str] = field(default_factory=dict)
    files: Mapping[str, bytes] = field(default_factory=dict)
    failures: Failures = field(default_factory=dict)
    reports: dict[int, EngineReport] = field(default_factory=dict)
    bytes_by_rank: list[int] = field(default_factory=list)

    @property
    def live(self) -> list[int]:
        return [key for key in self.names if key not in self.failures and key not in self.reports]

    def error(self, keys: Iterable[int]) -> SyncError:
        failures = [self.failures[key].at(self.names[key]) for key in keys]
        return Failure(failures[0].kind, "\n".join(failure.message for failure in failures)).error()


class Bridge:
    """Keeps `engines` in step with `source`. Make it, and call it, on every trainer rank.

    Only the first rank's `engines` count. `options` are the fields of `Options`. `progress` is called with the
    bytes that this rank has sent and will send.
    """

    def __init__(
        self, source: Source, engines: Iterable[Engine], *, progress: Progress | None = None, **options: Any
    ) -> None:
        if not isinstance(source, Source):
            raise InputError(f"{type(source).__name__} is not a source: wrap it in MegatronSource or TensorSource")
        self.source, self.options, self._progress = source, Options(**options), progress
        recipe = recipe_of(source)
        self._pulse = Heartbeat(self._beat, self.options.timeout)
        self._board = Switchboard(self.options.timeout, self._pulse)
        self._leader = Leader(self.options, self._board, recipe)
        try:
            for engine in [engines] if isinstance(engines, Engine | str) else engines:
                self._leader.add(engine)  # type: ignore[arg-type]
            self._team = Team(source.group, self.options.network, self.options.timeout)
        except BaseException:
            self._board.close()
            raise
        self._dispatch = Dispatch(self._team.rank, self.options, self._board, self._pulse, recipe)
        self._layout: Layout | None = None
        self._manifest: tuple[list[Region], site.Site] | None = None
        self._busy, self._closed = threading.Lock(), threading.Event()
        self._pending: Future[SyncReport] | None = None
        self._watcher: threading.Thread | None = None

    def connect(self) -> None:
        """Plan now, not in the first sync. Changes no weight. Raises if an engine does not fit, or none answers."""
        sync = _Sync()
        with self._turn(collective=True), self._step():
            unjoined = self._connect(sync)
            assert self._layout is not None
            joined = [key for key in sync.live if key not in unjoined]
            self._settle(sync, unjoined | self._dispatch.check_ties(joined, self._layout))
        misfits = [key for key, why in sync.failures.items() if isinstance(why.error(), InputError | RefusedError)]
        if misfits or not sync.live:
            raise sync.error(misfits or sync.failures)

    def sync(self) -> SyncReport:
        """Bring every engine to the trainer's weights, which must not change meanwhile.

        Raises a SyncError on every rank if no engine was updated. If only some failed, `report.failed` names them,
        and the next sync tries them again.
        """
        sync = _Sync()
        with self._turn(collective=True):
            self._prepare(sync, snapshot=False)
            return self._deliver(sync)

    def start_sync(self) -> Future[SyncReport]:
        """Take a snapshot and return while it travels, so that training can go on. The next call waits for it."""
        sync = _Sync()
        with self._turn(collective=True):
            self._prepare(sync, snapshot=True)

            def deliver() -> SyncReport:
                with self._busy:
                    if self._layout and self._layout.device.type == "cuda":
                        torch.cuda.set_device(self._layout.device)
                        torch.cuda.set_stream(torch.cuda.Stream())
                    return self._deliver(sync)

            self._pending = background(deliver)
            self._pending.add_done_callback(_log_failure)
        return self._pending

    def add(self, engine: Engine) -> None:
        """The next sync connects to `engine` and sends it everything."""
        with self._turn():
            self._leader.add(engine)

    def remove(self, engine: Engine | str) -> None:
        """Stop syncing `engine`, which keeps the version that it has."""
        with self._turn():
            if self._team.rank == 0:
                self._leader.remove(engine if isinstance(engine, str) else engine.name)

    def release(self) -> None:
        """Have colocated engines let go of this rank's memory, so that it can be freed at once. Not collective."""
        with self._turn():
            self._dispatch.unmap()

    def close(self) -> None:
        if self._closed.is_set():
            return
        with self._turn():
            self._closed.set()
            self._leader.drop(list(self._leader.controls))
            self._dispatch.drop(list(self._dispatch.connections))
            self._team.close()
            self._board.close()
            self._layout = None

    def __enter__(self) -> Self:
        try:
            self.connect()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.close()

    @contextlib.contextmanager
    def _turn(self, *, collective: bool = False) -> Iterator[None]:
        """Rounds count calls, not steps, so ranks stay in step however far each got in a call that failed."""
        if self._pending:
            wait([self._pending])
        with self._busy:
            if self._closed.is_set():
                raise InputError("the bridge is closed")
            if collective:
                self._team.next_round()
            yield

    @contextlib.contextmanager
    def _step(self) -> Iterator[None]:
        """A part of a call that succeeds or fails on all ranks alike."""
        try:
            with self._team.together(), torch.no_grad():
                yield
        except BaseException:
            self._leader.abandon()
            self._dispatch.release()
            raise

    def _connect(self, sync: _Sync, only: list[int] | None = None) -> Failures:
        """Bring the connections up to date. Returns the failures that only this rank knows of."""
        with sync.clock.phase("connect"):
            manifest = None if only else self._read_source()
            if self._team.rank == 0 and not only:
                sync.files = self.source.files()
                self._leader.describe_model(sync.files.get("config.json"))
            assert self._layout is not None
            sound = [key for key, connection in self._dispatch.connections.items() if connection.is_sound()]
            roster = self._team.agree(
                Arrival(manifest, sound), Arrival, lambda votes: self._leader.connect(votes, only), Roster, self._pulse
            )
            self._manifest, sync.names = manifest or self._manifest, roster.names
            sync.failures |= roster.failures
            self._announce(roster)
            controls = self._leader.controls if self._team.rank == 0 else {}
            with _on(self._layout.device):
                return self._dispatch.follow(roster, self._layout, lambda key: controls[key].peers if controls else ())

    def _read_source(self) -> tuple[list[Region], site.Site] | None:
        """This rank's manifest, if the first rank does not have it yet."""
        layout, known = self.source.layout(), self._layout
        self._layout = layout
        if layout is known and self._manifest:
            return None
        if layout.device.type == "cuda" and self._watcher is None:
            self._watcher = threading.Thread(target=self._watch_memory, daemon=True, name="fp8sync-memory")
            self._watcher.start()
        manifest = [held.region for held in layout.held], site.here(layout.device)
        if manifest == self._manifest:
            return None
        self._manifest = None
        return manifest

    def _announce(self, roster: Roster) -> None:
        for key, wiring in roster.wirings.items() if self._team.rank == 0 else ():
            left_out = [f"it has no place for {some(list(wiring.left_out))}"] * bool(wiring.left_out)
            for note in (*wiring.notes, *left_out):
                log.warning("%s: %s", roster.names[key], note)

    def _prepare(self, sync: _Sync, snapshot: bool) -> None:
        with self._step():
            unjoined = self._connect(sync)
            assert self._layout is not None
            with sync.clock.phase("prepare"), _on(self._layout.device):
                joined = [key for key in sync.live if key not in unjoined]
                unjoined |= self._dispatch.prepare(joined, self._layout, snapshot)
                self._layout.require_unchanged()  # from here on, the digests show any change
            self._settle(sync, unjoined)

    def _settle(self, sync: _Sync, failures: Failures) -> None:
        sync.failures |= self._team.agree(Tally(failures), Tally, self._leader.settle, Failures, self._pulse)

    def _deliver(self, sync: _Sync) -> SyncReport:
        together = self._dispatch.shares_nccl(sync.live)
        self._attempt(sync)
        again = [key for key in together if key in sync.failures]
        if len(again) > 1:  # one engine's death ends the exchange for all: go on without it, on the same routes
            sync.failures = {key: failure for key, failure in sync.failures.items() if key not in again}
            with self._step():
                self._settle(sync, self._connect(sync, again) | self._dispatch.rejoin(sync.live))
            self._attempt(sync)
        self._dispatch.release()
        if not sync.reports:
            raise sync.error(sync.failures)
        reports = sync.reports | {k: EngineReport(sync.names[k], error=why.message) for k, why in sync.failures.items()}
        engines = tuple(reports[key] for key in sync.names)
        report = SyncReport(engines, tuple(sync.bytes_by_rank), sync.clock.seconds, sync.clock.phases)
        if self._team.rank == 0:
            log.info("%s", report)
            for name, error in report.failed.items():
                log.warning("%s was not updated: %s", name, error)
        return report

    def _attempt(self, sync: _Sync) -> None:
        team, leader, dispatch, clock = self._team, self._leader, self._dispatch, sync.clock
        assert self._layout is not None
        with self._step(), _on(self._layout.device):
            with clock.phase("pause"):
                start = team.agree(0, int, lambda _: leader.begin(sync.live, sync.files), Start, self._pulse)
                sync.failures |= start.failures
            with clock.phase("copy"):
                tally = dispatch.copy(sync.live, start.nccl_id, self._progress)
                if not self.options.verify:
                    self._layout.require_unchanged()
            with clock.phase("verify"):
                tally.failures |= dispatch.seal([key for key in sync.live if key not in tally.failures])
            with clock.phase("commit"):
                outcome = team.agree(tally, Tally, lambda votes: leader.commit(votes, sync.live), Outcome, self._pulse)
            sync.failures |= outcome.failures
            dispatch.drop(list(sync.failures))
        self._record(sync, outcome)

    def _record(self, sync: _Sync, outcome: Outcome) -> None:
        before = sync.bytes_by_rank or [0] * self._team.size
        sync.bytes_by_rank = [a + b for a, b in zip(before, outcome.bytes_by_rank, strict=True)]
        assert self._layout is not None
        for key, committed in outcome.committed.items():
            wiring = self._dispatch.connections[key].wiring
            sync.reports[key] = EngineReport(
                name=sync.names[key],
                version=committed.version,
                links=tuple(sorted({link for endpoint in wiring.endpoints for link in endpoint.links.values()})),
                bytes_received=outcome.received[key],
                paused_seconds=committed.paused_seconds,
                converted=wiring.converted | dict.fromkeys(committed.rewritten, "post-processed"),
                max_errors=committed.max_errors,
                left_out=wiring.left_out,
                notes=(*self._layout.notes, *wiring.notes),
                unverified=(*wiring.unverified, *committed.rewritten),
                verified=self.options.verify and not (wiring.unverified or committed.rewritten),
            )

    def _beat(self) -> None:
        self._team.beat()
        self._dispatch.beat()

    def _watch_memory(self) -> None:
        """An engine's mapping pins memory that the trainer has freed. Between syncs, have such mappings dropped."""
        while not self._closed.wait(_WATCH_SECONDS):
            if self._busy.acquire(blocking=False):
                try:
                    if self._layout and self._layout.device.type == "cuda":
                        torch.cuda.set_device(self._layout.device)
                        self._dispatch.unmap(self._layout.device)
                finally:
                    self._busy.release()


def _on(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def _log_failure(future: Future[SyncReport]) -> None:
    if error := future.exception():
        log.error("a sync in the background failed: %s", error)
