"""The decisions that the first trainer rank takes for all: one per step of a sync."""

from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import msgspec

from fp8sync.bridge.errors import Failure, InputError
from fp8sync.bridge.formats import Recipe, Region
from fp8sync.bridge.interfaces import Engine
from fp8sync.bridge.options import Options
from fp8sync.bridge.plan.catalog import build_catalog, without
from fp8sync.bridge.protocol.loop import Switchboard, Talk
from fp8sync.bridge.protocol.messages import FEATURES, TrainerInfo
from fp8sync.bridge.sender.connection import Wiring
from fp8sync.bridge.sender.session import Committed, Control, Trainer
from fp8sync.transport import nccl
from fp8sync.transport.site import Site

T = TypeVar("T")
Failures = dict[int, Failure]  # by the engine's key
_RETRY_SECONDS = 1.0  # the most that an engine known to be dead may hold up the others
_REGROUP_SECONDS = 5.0  # for the survivors of a NCCL exchange, which have their communicators to abort first


class Arrival(msgspec.Struct):
    """A rank's vote at the start. `manifest` is None if the last one holds."""

    manifest: tuple[list[Region], Site] | None
    sound: list[int]


class Roster(msgspec.Struct):
    """`wirings` are the new ones; connections to engines not in `kept` are closed."""

    names: dict[int, str]
    kept: list[int]
    wirings: dict[int, Wiring]
    failures: Failures


class Tally(msgspec.Struct):
    failures: Failures
    sent: dict[int, int] = {}  # payload by engine
    left: int = 0  # the bytes that left this rank


class Start(msgspec.Struct):
    failures: Failures
    nccl_id: bytes | None


class Outcome(msgspec.Struct):
    failures: Failures
    committed: dict[int, Committed]
    received: dict[int, int]
    bytes_by_rank: list[int]


class Leader:
    def __init__(self, options: Options, board: Switchboard, recipe: Recipe) -> None:
        self.controls: dict[int, Control] = {}
        self._options, self._board, self._recipe = options, board, recipe
        self._next_key = 0
        self._config: bytes | None = None
        self._manifests: dict[int, tuple[list[Region], Site]] = {}
        self._trainer: Trainer | None = None
        self._wirings: dict[int, Wiring] = {}
        self._nccl: tuple[list[str], bytes] | None = None

    def add(self, engine: Engine) -> None:
        if not isinstance(engine, Engine):
            raise InputError(f"{engine!r} is not an engine: pass VllmServer(url), Remote(address) or the like")
        if any(control.engine.name == engine.name for control in self.controls.values()):
            raise InputError(f"{engine.name} is given twice")
        self.controls[self._next_key] = Control(engine, self._options)
        self._next_key += 1

    def remove(self, name: str) -> None:
        keys = [key for key, control in self.controls.items() if control.engine.name == name]
        if not keys:
            raise InputError(f"{name} is not one of this bridge's engines")
        self.drop(keys)
        del self.controls[keys[0]]

    def describe_model(self, config: bytes | None) -> None:
        """Engines check the model's config when they plan, so they plan again if it has changed."""
        if config != self._config:
            self._config = config
            self._trainer = None

    def connect(self, arrivals: list[Arrival], only: Iterable[int] | None = None) -> Roster:
        """Keep the sessions that all ranks find sound, and start new ones with the other engines."""
        if not self.controls:
            raise InputError("the bridge has no engine to sync to")
        if fresh := {rank: arrival.manifest for rank, arrival in enumerate(arrivals) if arrival.manifest}:
            self._manifests, self._trainer = self._manifests | fresh, None
        kept = [key for key in self._wirings if self._trainer and all(key in arrival.sound for arrival in arrivals)]
        self.drop([key for key in self._wirings if key not in kept])
        trainer = self._trainer = self._trainer or self._describe_trainer()
        controls, timeout = list(self.controls.values()), self._options.timeout

        def connect(control: Control) -> Talk[Wiring]:
            patience = _REGROUP_SECONDS if only else _RETRY_SECONDS if control.has_failed and kept else timeout
            return control.connect(trainer, controls, min(timeout, patience))

        failures: Failures = {}
        wirings = self._each([key for key in only or self.controls if key not in kept], connect, failures)
        self._wirings |= wirings
        return Roster({key: control.engine.name for key, control in self.controls.items()}, kept, wirings, failures)

    def _describe_trainer(self) -> Trainer:
        manifests, sites = zip(*(self._manifests[rank] for rank in sorted(self._manifests)), strict=True)
        catalog, left_out = without(build_catalog(manifests), self._options.leave_out)
        if not catalog.entries:
            raise InputError("the source has no tensors")
        info = TrainerInfo(self._config, tuple(self._options.accept_config), FEATURES)
        return Trainer(catalog, msgspec.Raw(msgspec.msgpack.encode(catalog)), sites, self._recipe, info, left_out)

    def begin(self, keys: list[int], files: Mapping[str, bytes]) -> Start:
        failures: Failures = {}
        begun = self._each(keys, lambda control: control.begin(dict(files)), failures)
        sessions = [self._wirings[key].session for key in begun if _uses_nccl(self._wirings[key])]
        if sessions and (self._nccl is None or self._nccl[0] != sessions):
            self._nccl = sessions, nccl.new_id()
        return Start(failures, self._nccl[1] if sessions and self._nccl else None)

    def commit(self, tallies: list[Tally], keys: list[int]) -> Outcome:
        failures = self.settle(tallies)
        committed = self._each([key for key in keys if key not in failures], Control.commit, failures)
        received = {key: sum(tally.sent.get(key, 0) for tally in tallies) for key in committed}
        return Outcome(failures, committed, received, [tally.left for tally in tallies])

    def settle(self, tallies: list[Tally]) -> Failures:
        """One failure for each engine that any rank had trouble with. A cause is preferred to its echoes."""
        failures: Failures = {}
        for key, failure in (item for tally in tallies for item in tally.failures.items()):
            if key not in failures or "session is over" in failures[key].message:
                failures[key] = failure
        self._give_up(failures)
        return failures

    def _each(self, keys: list[int], step: Callable[[Control], Talk[T]], failures: Failures) -> dict[int, T]:
        results = dict(zip(keys, self._board.run([step(self.controls[key]) for key in keys]), strict=True))
        new = {key: Failure.of(result) for key, result in results.items() if isinstance(result, Exception)}
        failures |= new
        for key in keys:
            self.controls[key].has_failed = False
        self._give_up(new)
        return {key: result for key, result in results.items() if not isinstance(result, Exception)}

    def _give_up(self, failures: Failures) -> None:
        for key in failures:
            self.controls[key].has_failed = True
        self.drop(list(failures))

    def drop(self, keys: list[int]) -> None:
        self._board.run([self.controls[key].abort() for key in keys])
        for key in keys:
            self._wirings.pop(key, None)

    def abandon(self) -> None:
        """The sync as a whole has failed: end the updates that it began."""
        self.drop([key for key, control in self.controls.items() if control.updating or key not in self._wirings])


def _uses_nccl(wiring: Wiring) -> bool:
    return any("nccl" in endpoint.links.values() for endpoint in wiring.endpoints)
