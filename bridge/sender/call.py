"""One call of `connect`, `sync` or `start_sync` on one rank: what it was given, and what has come of it."""

import contextlib
import enum
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import torch

from fp8sync.bridge.errors import Failure, SyncError
from fp8sync.bridge.layout import Layout
from fp8sync.bridge.options import Options
from fp8sync.bridge.report import EngineReport, Stopwatch, SyncReport
from fp8sync.bridge.sender.records import Committed, Wiring

Progress = Callable[[int, int], None]


class Method(enum.Enum):
    LIST = "probe"  # only agree on the engines' names
    CONNECT = "connect"
    SYNC = "sync"
    START_SYNC = "start_sync"


@dataclass
class Call:
    method: Method
    options: Options
    step: int | None = None
    chosen: list[str] | None = None  # the engines that the caller has named, if any
    progress: Progress | None = None
    clock: Stopwatch = field(default_factory=Stopwatch)

    # Read on the caller's thread, since a source may run collectives there.
    layout: Layout | None = None
    files: Mapping[str, bytes] = field(default_factory=dict)
    stream: torch.cuda.Stream | None = None
    source_error: BaseException | None = None

    cancelled: bool = False
    is_snapshot_taken: bool = False  # from then on the trainer may change its weights
    writing: int = 0  # how many updates have an engine out of service
    has_in_process_engine: bool = False
    notes: list[str] = field(default_factory=list)
    release_trainer: Callable[[], None] = lambda: None  # lets `start_sync` return

    engines: list[str] = field(default_factory=list)  # those that it is for
    engine_count: int = 0  # of the whole bridge
    weight_version: int = 0
    failures: dict[str, Failure] = field(default_factory=dict)
    reports: dict[str, EngineReport] = field(default_factory=dict)
    bytes_by_rank: list[int] = field(default_factory=list)
    _bytes_due: int = 0
    _bytes_sent: int = 0

    @contextlib.contextmanager
    def taking_out_of_service(self) -> Iterator[None]:
        self.writing += 1
        try:
            yield
        finally:
            self.writing -= 1

    def require_not_cancelled(self) -> None:
        if self.cancelled:
            raise KeyboardInterrupt

    def expect_bytes(self, count: int) -> None:
        self._bytes_due += count

    def count_bytes(self, count: int) -> None:
        self._bytes_sent += count
        if self.progress:
            self.progress(self._bytes_sent, self._bytes_due)

    def record(self, name: str, wiring: Wiring, committed: Committed, sent: int, relayed: int) -> None:
        """Note that an engine was updated."""
        assert self.layout is not None
        notes = [*self.layout.notes, *wiring.notes, *self.notes]
        if committed.resume_failure:
            notes.append(f"it is updated, but still paused: {committed.resume_failure.message}")
        unverified = (*wiring.unverified, *committed.rewritten)
        self.reports[name] = EngineReport(
            name=name,
            version=committed.version,
            links=tuple(wiring.links),
            bytes_received=sent + relayed,
            bytes_relayed=relayed,
            paused_seconds=committed.paused_seconds,
            converted=wiring.converted | dict.fromkeys(committed.rewritten, "post-processed"),
            max_errors=committed.max_errors,
            quantization_error=committed.quantization_error,
            left_out=wiring.left_out,
            notes=tuple(notes),
            unverified=unverified,
            verified=self.options.verify and not unverified,
            still_paused=committed.resume_failure is not None,
        )

    @property
    def sound_engines(self) -> list[str]:
        return [name for name in self.engines if name not in self.failures]

    def error(self, names: Iterable[str]) -> SyncError:
        """One error for the failures of these engines. It has the kind of the first."""
        names = set(names)
        failures = [self.failures[name].at(name) for name in self.engines if name in names]
        return Failure(failures[0].kind, "\n".join(failure.message for failure in failures)).error()

    def report(self) -> SyncReport:
        failed = {name: EngineReport(name, error=failure.message) for name, failure in self.failures.items()}
        engines = tuple(self.reports.get(name) or failed[name] for name in self.engines)
        return SyncReport(
            engines, tuple(self.bytes_by_rank), self.clock.seconds, self.clock.phases, self.step, self.weight_version
        )
