"""The bridge: what users call on every trainer rank."""

import contextlib
import functools
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from types import TracebackType
from typing import Any, Self

import torch

from fp8sync.bridge import kernels, threads
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.interfaces import Engine, Source, recipe_of
from fp8sync.bridge.options import Options, whole_number
from fp8sync.bridge.report import SyncReport
from fp8sync.bridge.sender.call import Call, Method, Progress
from fp8sync.bridge.sender.handles import require_engine
from fp8sync.bridge.sender.probing import EngineProbe, Probed, ProbeSource, measure, options_for_probe
from fp8sync.bridge.sender.rank import Rank
from fp8sync.bridge.sender.worker import Task, Worker

log = logging.getLogger("fp8sync")
_THREADS_PER_ENGINE = 3  # for a loan, another call on its handle, and a probe
Chosen = Iterable[Engine | str] | Engine | str | None


class Bridge:
    """Keeps `engines` in step with `source`. Make it, and call it, on every trainer rank.

    An engine that any rank passes is synced; an in-process one belongs to the rank that passed it. `options` are the
    fields of `Options`. `progress` is called, on another thread, with the bytes that this rank has sent and will send.
    """

    def __init__(
        self, source: Source, engines: Iterable[Engine], *, progress: Progress | None = None, **options: Any
    ) -> None:
        if not isinstance(source, Source):
            raise InputError(
                f"{type(source).__name__} is not a source: wrap it in ModuleSource, MegatronSource or TensorSource"
            )
        self.source = source
        self.options = Options.of(options)
        given: list[Any] = [engines] if isinstance(engines, Engine | str) else list(engines)
        for engine in given:
            require_engine(engine)
        self._progress = progress
        self._pid = os.getpid()
        self._closed = False
        self._may_be_syncing = False  # an earlier call has left work with the worker
        self._rank = Rank(source.group, self.options, recipe_of(source))
        self._worker = Worker(functools.partial(_between_calls, self._rank))
        self._closing = Task(self._rank.close)
        self._shut_down = weakref.finalize(self, _shut_down, self._worker, self._closing)  # also if it is dropped
        self._shut_down.atexit = False
        try:
            for engine in given:
                self.add(engine)
        except BaseException:
            self.close()
            raise

    def connect(self) -> None:
        """Plan now, not in the first sync. Changes no weight. Raises if an engine does not fit, or none answers."""
        self._start(Method.CONNECT).result()

    def sync(self, *, step: int | None = None, engines: Chosen = None) -> SyncReport:
        """Bring `engines`, by default all, to the trainer's weights, which must not change meanwhile.

        Raises a SyncError on every rank if no engine was updated or, with `require_all`, if any was not. Otherwise
        `report.failed` names those, and the next sync tries them again. `step` is the trainer's own label.
        """
        report: SyncReport = self._start(Method.SYNC, step, engines).result()
        return report

    def start_sync(self, *, step: int | None = None, engines: Chosen = None) -> Future[SyncReport]:
        """Take a snapshot and return while it travels, so that training can go on.

        The next call waits for it, and so does the end of the process.
        """
        threads.keep_ready(_THREADS_PER_ENGINE * (len(self._rank.handles.listings) + 1))
        task = self._start(Method.START_SYNC, step, engines)
        task.future.add_done_callback(_log_failure)
        threading.Thread(target=wait, args=([task.future],), daemon=False, name="fp8sync-exit").start()
        return task.future

    def probe(self) -> list[EngineProbe]:
        """Find each engine's build, formats and kernels, and its links with their measured rate. Changes no weight.

        Call it on every rank. The engines serve on meanwhile, and their sessions are not disturbed.
        """
        engines = self._run(lambda: self._rank.handles.engines)
        team = self._rank.team
        source = ProbeSource(self.source.group, team.rank, team.size, self.source.layout().device)
        probed = [Probed(engine, self.options) for engine in engines]
        with contextlib.closing(Bridge(source, probed, **options_for_probe(self.options))) as bridge:
            names = bridge._start(Method.LIST).result()
            return [measure(name, source, bridge.sync, bridge._rank.connections) for name in names]

    def disconnected(self) -> list[str]:
        """The engines that the next sync would connect anew, such as those that have restarted. Not collective."""
        names: list[str] = self._run(self._rank.disconnected)
        return names

    def add(self, engine: Engine) -> None:
        """The next sync connects to `engine` and sends it everything."""
        self._run(lambda: self._rank.handles.add(engine))

    def remove(self, engine: Engine | str) -> None:
        """Stop syncing `engine`, which keeps the version that it has."""
        name = engine if isinstance(engine, str) else engine.name
        was_here = self._run(lambda: self._rank.remove(name))
        if not was_here and self._rank.team.size == 1:  # else it may be another rank's
            raise InputError(f"{name} is not one of this bridge's engines")

    def release(self) -> None:
        """Have colocated engines let go of this rank's memory, so that it can be freed at once. Not collective."""
        self._run(self._rank.release)

    def close(self) -> None:
        """End the sessions, after a sync that is under way. A signal handler may call it."""
        if os.getpid() != self._pid:
            return
        self._closed = True
        self._shut_down.detach()
        _shut_down(self._worker, self._closing)
        if not self._worker.is_this_thread:
            with contextlib.suppress(InputError):  # the process is ending, and has stopped the worker
                self._worker.wait(self._closing)

    def __enter__(self) -> Self:
        try:
            self.connect()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.close()

    def _run(self, work: Callable[[], Any]) -> Any:
        """Have the worker do `work`, after all that it was given before."""
        self._require_usable()
        task = Task(work)
        self._worker.submit(task)
        self._worker.wait(task)
        return task.result()

    def _require_usable(self) -> None:
        if os.getpid() != self._pid:
            raise InputError("the bridge belongs to the process that made it: make another in a forked child")
        if self._closed:
            raise InputError("the bridge is closed")
        if self._worker.is_this_thread:
            raise InputError("a bridge cannot be called from one of its own callbacks")

    def _start(self, method: Method, step: int | None = None, engines: Chosen = None) -> Task:
        """Run a collective call until the trainer may go on. After Ctrl-C, it is over before that is raised."""
        step = None if step is None else whole_number("step", step)
        self._require_usable()
        if self._may_be_syncing:
            self._run(lambda: None)
        self._may_be_syncing = True
        call = Call(method, self.options, step, _names_of(engines), self._progress)
        task = Task(functools.partial(self._rank.sync.run, call))
        call.release_trainer = task.release
        records_gradients = torch.is_grad_enabled()
        try:
            self._read_source(call)
            self._worker.submit(task)
            self._worker.wait(task, until_released=True)
        except BaseException as interrupt:
            call.cancelled = True
            torch.set_grad_enabled(records_gradients)  # an interrupt can skip the end of a `no_grad` block
            if call.layout is None:  # the other ranks are told, and need not wait for this one
                call.source_error = interrupt
                self._worker.submit(task)
            with contextlib.suppress(InputError):
                self._run(lambda: None)
            raise
        self._may_be_syncing = not task.is_done
        if task.is_done and not call.is_snapshot_taken:
            task.result()
        return task

    def _read_source(self, call: Call) -> None:
        """An error is raised later, on all ranks."""
        try:
            with call.clock.phase("connect"), torch.no_grad():
                layout = self.source.layout()
                call.files = dict(self.source.files()) if self._rank.team.rank == 0 else {}
            call.stream = kernels.current_stream(layout.device)
            call.layout = layout
        except Exception as error:
            call.source_error = error


def _names_of(engines: Chosen) -> list[str] | None:
    if engines is None:
        return None
    listed = engines if isinstance(engines, Iterable) and not isinstance(engines, str) else [engines]
    return [engine.name if isinstance(engine, Engine) else str(engine) for engine in listed]


def _shut_down(worker: Worker, closing: Task) -> None:
    """Does not wait. A second call does nothing, since the worker has stopped by then."""
    worker.submit(closing)
    worker.stop()


def _between_calls(rank: Rank) -> None:
    try:
        rank.stand_by()
    except Exception:
        log.exception("could not look after the connections")


def _log_failure(future: Future[SyncReport]) -> None:
    if error := future.exception():
        log.error("a sync in the background failed: %s", error)
