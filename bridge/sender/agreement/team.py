"""What every rank can do in an agreement, and the team of one rank."""

import abc
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from fp8sync.bridge.errors import Failure, SyncTimeout
from fp8sync.bridge.protocol.loop import Async, Wait
from fp8sync.bridge.sender.agreement import messages

V = TypeVar("V")
T = TypeVar("T")
Serve = Callable[[Any], Future]
"""Starts the work that the first rank has asked of this one."""


class Halted(BaseException):
    """Another rank's failure ends this call. It is no Exception, so that no engine's error handling takes it."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Patience(NamedTuple):
    """How many seconds a rank is waited for."""

    silent: float  # since it was last heard
    busy: float  # to come to a call, while it shows that it is alive, as when it saves a checkpoint


def absence(ranks: str, patience: Patience) -> SyncTimeout:
    """The error for ranks that stayed busy."""
    return SyncTimeout(
        f"trainer rank {ranks} timed out: it has not made this call in {patience.busy:g} s, "
        "which is as long as the trainer's process group waits"
    )


class Team(abc.ABC):
    """One rank's view of the trainer. The loop calls `listen` and `check` in each turn of a call."""

    rank = 0
    size = 1
    host: str | None = None  # this rank's address as the first rank sees it, if it is another

    def __init__(self, patience: Patience) -> None:
        self._patience = patience
        self._agreements: Counter[str] = Counter()
        self._sent: set[str] = set()
        self._halt: Failure | None = None

    def begin(self) -> None:
        """Start a call. Its first agreement is `arrive`."""
        self._agreements.clear()
        self._sent = set()
        self._halt = None

    def arrive(self, vote: V, kind: Any, decide: Callable[[list[V]], Async[T]], result: Any) -> Async[T]:
        return self._agree(messages.ARRIVAL, vote, kind, decide, result)

    def agree(self, label: str, vote: V, kind: Any, decide: Callable[[list[V]], Async[T]], result: Any) -> Async[T]:
        """`decide` runs on the first rank, with the votes in rank order. `kind` and `result` are their types."""
        self._agreements[label] += 1
        return self._agree(f"{label} #{self._agreements[label]}", vote, kind, decide, result)

    @abc.abstractmethod
    async def _agree(self, topic: str, vote: V, kind: Any, decide: Callable[[list[V]], Async[T]], result: Any) -> T: ...

    def check(self) -> None:
        if self._halt:
            raise Halted(self._halt)

    async def end(self, failure: Failure | None) -> Failure | None:
        """Leave the call, perhaps with a failure. Returns the one that all ranks raise."""
        return failure

    def waits_for(self) -> Wait:
        return Wait()

    def listen(self) -> None:  # noqa: B027
        """Take the messages that have come."""

    def stand_by(self) -> None:  # noqa: B027
        """Between calls: `listen`, and tell those who already wait for this rank that it is alive."""

    def beat(self) -> None:  # noqa: B027
        """Tell the other side that this rank is at work."""

    def request(self, rank: int, body: object) -> Future:
        """On the first rank: have `rank` serve `body`."""
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027
        pass


class Alone(Team):
    async def _agree(self, topic: str, vote: V, kind: Any, decide: Callable[[list[V]], Async[T]], result: Any) -> T:
        return await decide([vote])
