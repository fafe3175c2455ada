"""Calls that all trainer ranks make together, and that succeed or fail on all alike."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from fp8sync.bridge.errors import Failure, InputError, SyncError
from fp8sync.bridge.heartbeat import Heartbeat
from fp8sync.bridge.options import Options
from fp8sync.bridge.protocol.loop import Async, Loop
from fp8sync.bridge.sender.agreement import Halted, Serve, make_team

T = TypeVar("T")


async def nothing(*_: object) -> None:
    """A decision for an agreement that is only a barrier."""


class Collective:
    """The team, and the loop in which its calls run. Making it is a collective call on `group`.

    `beat` is called whenever this rank shows that it is at work.
    """

    def __init__(
        self, group: "dist.ProcessGroup | None", options: Options, serve: Serve, beat: Callable[[], None]
    ) -> None:
        self.team = make_team(group, options.network, options.timeout, serve)
        self._beat_to_others = beat
        self.pulse = Heartbeat(self._beat, options.timeout)
        self._loop = Loop(self.team.waits_for)
        try:
            self.call(lambda: self.team.arrive(None, None, nothing, None))
        except BaseException as error:
            self.close()
            if not isinstance(error, SyncError):
                raise
            hint = "On several machines, set FP8SYNC_HOST to an address of the first rank that the others can reach"
            raise InputError(f"the trainer's ranks could not meet: {error}. {hint}") from None

    def call(
        self,
        work: Callable[[], Async[T]],
        clean_up: Callable[[], Async[Any]] = nothing,
        check: Callable[[], None] = lambda: None,
    ) -> T:
        """Run `work`, which starts with an arrival. An error on any rank is raised as the same SyncError on all.

        `clean_up` runs after such an error. `check` is called in each turn, and may raise to end the call.
        """

        def each_turn() -> None:
            self._stay_in_touch()
            self.team.check()
            check()

        self.team.begin()
        try:
            result = self._loop.run(work(), each_turn)
        except BaseException as error:
            failure = self.describe(error)
            self.run(clean_up())
            agreed = self.run(self.team.end(failure)) or failure
            if isinstance(error, Halted | Exception):
                is_new = isinstance(error, Exception) and str(error) not in agreed.message
                raise agreed.error() from (error if is_new else None)
            raise
        self.run(self.team.end(None))
        return result

    def run(self, coroutine: Async[T]) -> T:
        """Run what concerns only this rank."""
        return self._loop.run(coroutine, self._stay_in_touch)

    def _beat(self) -> None:
        self.team.beat()
        self._beat_to_others()

    def _stay_in_touch(self) -> None:
        self.team.listen()
        self.pulse()  # each wait in the loop has a deadline of its own, so waiting counts as progress

    def describe(self, error: BaseException) -> Failure:
        """What the other ranks are told of an error on this one."""
        if isinstance(error, Halted):
            return error.failure
        if not isinstance(error, Exception):
            return Failure.of(SyncError(f"trainer rank {self.team.rank} was interrupted"))
        return self.here(Failure.of(error))

    def here(self, failure: Failure) -> Failure:
        """`failure`, with this rank's number if there are several."""
        return failure.at(f"trainer rank {self.team.rank}") if self.team.size > 1 else failure

    def close(self) -> None:
        self.team.close()
        self._loop.close()
