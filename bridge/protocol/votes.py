"""How code below the sender has the trainer's ranks agree on something."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from fp8sync.bridge.protocol.loop import Async

V = TypeVar("V")
T = TypeVar("T")


class Votes(Protocol):
    """One trainer rank's way to vote. All `size` ranks make the same calls under each label."""

    rank: int
    size: int

    def agree(self, label: str, vote: V, kind: Any, decide: Callable[[list[V]], Async[T]], result: Any) -> Async[T]:
        """`decide` runs on the first rank, with the votes in rank order. `kind` and `result` are their types."""
