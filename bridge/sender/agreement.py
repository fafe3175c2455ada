"""The trainer's ranks agreeing over ZeroMQ: each votes, the first decides, all hear the same verdict or error."""

import contextlib
import secrets
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import msgspec
import torch
import torch.distributed as dist

from fp8sync.bridge.errors import Failure, InputError, PeerError, SyncTimeout, some
from fp8sync.bridge.interfaces import Pulse
from fp8sync.bridge.protocol.messages import Alive, Message
from fp8sync.transport.address import Network, any_port
from fp8sync.transport.channel import Dialer, Listener
from fp8sync.transport.errors import TransportError

V = TypeVar("V")
T = TypeVar("T")
_INVITATION_BYTES = 1024


class _Vote(Message):
    token: str
    rank: int
    round: int
    step: int
    body: msgspec.Raw


class _Verdict(Message):
    round: int
    step: int
    body: msgspec.Raw


class _Halt(Message):
    round: int
    failure: Failure


class _Invitation(msgspec.Struct):
    address: str = ""
    token: str = ""
    failure: Failure | None = None


class Team:
    """One process, unless `group` has several ranks; then making it is a collective call on `group`."""

    def __init__(self, group: "dist.ProcessGroup | None", network: Network, timeout: float) -> None:
        self.rank, self.size = (group.rank(), group.size()) if group is not None else (0, 1)
        self._timeout, self._round, self._step = timeout, 0, 0
        self._listener: Listener | None = None
        self._dialer: Dialer | None = None
        self._ranks: dict[bytes, int] = {}
        self._halted: Failure | None = None
        self._missing: Failure | None = None
        if self.size > 1:
            assert group is not None
            self._meet(group, network)

    def _meet(self, group: "dist.ProcessGroup", network: Network) -> None:
        invitation = _Invitation(token=secrets.token_hex(16))
        if self.rank == 0:
            try:
                self._listener = Listener(any_port(network.host), _Vote | _Halt | Alive, network)
                invitation.address = self._listener.address
            except TransportError as error:
                invitation.failure = Failure.of(error)
        text = bytearray(msgspec.json.encode(invitation).ljust(_INVITATION_BYTES))
        on_gpu = "gloo" not in group.name() and torch.cuda.is_available()
        buffer = torch.frombuffer(text, dtype=torch.uint8).to("cuda" if on_gpu else "cpu")
        group.broadcast(buffer, 0).wait()
        invitation = msgspec.json.decode(buffer.cpu().numpy().tobytes(), type=_Invitation)
        if invitation.failure:
            raise invitation.failure.error()
        self._token = invitation.token
        try:
            if self.rank:
                self._dialer = Dialer(invitation.address, _Verdict | _Halt | Alive, network)
            with self.together():
                self.agree(0, int, sum, int, lambda: None)
        except Exception as error:
            self.close()
            hint = "On several machines, set FP8SYNC_HOST to an address of the first rank that the others can reach"
            raise InputError(f"the trainer's ranks could not meet: {error}. {hint}") from None

    def next_round(self) -> None:
        """Start a call that all ranks make. What is left in the channels from earlier ones is ignored."""
        self._round, self._step, self._halted = self._round + 1, 0, None

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """An error in this block, on any rank, is raised as the same SyncError on all."""
        try:
            yield
        except Exception as error:
            failure = self._halted or self._halt(Failure.of(error))
            raise failure.error() from (None if str(error) in failure.message else error)
        except BaseException:
            self._tell(_Halt(self._round, Failure("SyncError", f"trainer rank {self.rank} was interrupted")))
            raise

    def _halt(self, failure: Failure) -> Failure:
        failure = failure.at(f"trainer rank {self.rank}") if self.size > 1 else failure
        self._tell(_Halt(self._round, failure))
        if self._dialer and failure.kind != SyncTimeout.__name__:
            with contextlib.suppress(Exception):  # the first rank may have heard of another error first
                self._hear(self._dialer)
        self._halted = self._halted or failure
        return self._halted

    def agree(self, vote: V, kind: type[V], decide: Callable[[list[V]], T], result: type[T], pulse: Pulse) -> T:
        """`decide` runs on the first rank, with the votes in rank order."""
        self._step += 1
        if self._dialer:
            self._dialer.send(_Vote(self._token, self.rank, self._round, self._step, _raw(vote)))
            return msgspec.msgpack.decode(self._hear(self._dialer), type=result)
        if self._listener is None:
            return decide([vote])
        votes = self._collect(self._listener, pulse)
        verdict = decide([vote, *(msgspec.msgpack.decode(votes[rank], type=kind) for rank in sorted(votes))])
        self._tell(_Verdict(self._round, self._step, _raw(verdict)))
        return verdict

    def _hear(self, dialer: Dialer) -> msgspec.Raw:
        while True:
            try:
                message = dialer.receive(self._timeout * 1.25)  # the first rank's timeout names the culprit
            except TransportError as error:
                self._halted = Failure.of(error).at("trainer rank 0")
                self._tell(_Halt(self._round, self._halted))
                raise
            if isinstance(message, _Verdict) and (message.round, message.step) == (self._round, self._step):
                return message.body
            if isinstance(message, _Halt) and message.round == self._round:
                self._halted = message.failure
                raise message.failure.error()

    def _collect(self, listener: Listener, pulse: Pulse) -> dict[int, msgspec.Raw]:
        votes: dict[int, msgspec.Raw] = {}
        heard = dict.fromkeys(range(1, self.size), time.monotonic())
        while len(votes) < self.size - 1:
            envelope, now = listener.receive(0.05), time.monotonic()
            peer, message = envelope[:2] if envelope else (b"", None)
            if isinstance(message, _Vote) and message.token == self._token and 0 < message.rank < self.size:
                self._ranks[peer] = message.rank
            if peer in self._ranks:
                heard[self._ranks[peer]] = now
                if isinstance(message, _Vote) and (message.round, message.step) == (self._round, self._step):
                    votes[message.rank] = message.body
                elif isinstance(message, _Halt) and message.round == self._round:
                    self._fail(message.failure)
            if envelope is None:
                self._check_on(listener, [r for r in heard if r not in votes and now - heard[r] > self._timeout])
            pulse()
        return votes

    def _check_on(self, listener: Listener, late: list[int]) -> None:
        if gone := [str(self._ranks[peer]) for peer in listener.gone(self._ranks)]:
            self._missing = Failure.of(PeerError(f"trainer rank {some(gone)} is gone"))
        if self._missing:
            self._fail(self._missing)
        if late:
            ranks = some([str(rank) for rank in late])
            self._fail(Failure.of(SyncTimeout(f"trainer rank {ranks} timed out: silent for {self._timeout:g} s")))

    def _fail(self, failure: Failure) -> None:
        self._halted = failure
        self._tell(_Halt(self._round, failure))
        raise failure.error()

    def beat(self) -> None:
        self._tell(Alive())

    def _tell(self, message: object) -> None:
        if self._dialer:
            with contextlib.suppress(TransportError):
                self._dialer.send(message)
        if self._listener:
            for peer in self._ranks:
                self._listener.send(peer, message)

    def close(self) -> None:
        for end in (self._dialer, self._listener):
            if end:
                end.close()


def _raw(value: Any) -> msgspec.Raw:
    return msgspec.Raw(msgspec.msgpack.encode(value))
