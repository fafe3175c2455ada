"""The errors that users see, and how they cross from one process to another."""

import logging

import msgspec

from fp8sync.transport.errors import AddressError, PeerTimeout, TransportError, VersionError

log = logging.getLogger("fp8sync")


class SyncError(Exception):
    """A sync failed. Every trainer rank raises the same error, with the remote cause in its message."""


class InputError(SyncError, ValueError):
    """A model, checkpoint, address or option that fp8sync cannot use."""


class RefusedError(SyncError):
    """The two sides do not fit together. No weight was changed."""


class DivergedError(SyncError):
    """The trainer holds a NaN, an invalid scale, or an infinity that would be quantized. No weight was changed."""


class VerificationError(SyncError):
    """What a receiver read back is not what the trainer holds."""


class PeerError(SyncError):
    """A peer is unreachable, gone, or broke the protocol."""


class SyncTimeout(PeerError, TimeoutError):
    """A wait ran out with no sign of progress."""


class SessionOver(PeerError):
    """A message came after its session had ended. It echoes another failure, which tells the cause."""


# These names are on the wire. Each comes before its base class.
_KINDS: dict[str, type[SyncError]] = {
    kind.__name__: kind
    for kind in (InputError, RefusedError, DivergedError, VerificationError, SyncTimeout, PeerError, SyncError)
}
_FROM_TRANSPORT = (
    (AddressError, InputError),
    (VersionError, RefusedError),
    (PeerTimeout, SyncTimeout),
    (TransportError, PeerError),
)


class Failure(msgspec.Struct, frozen=True, tag=True):
    """An error as a message."""

    kind: str
    message: str
    echo: bool = False  # it is a SessionOver

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        for name, kind in _KINDS.items():
            if isinstance(error, kind):
                return cls(name, str(error), isinstance(error, SessionOver))
        for theirs, ours in _FROM_TRANSPORT:
            if isinstance(error, theirs):
                return cls(ours.__name__, str(error))
        level = logging.DEBUG if isinstance(error, OSError) else logging.ERROR
        log.log(level, "unexpected error", exc_info=error)
        return cls(SyncError.__name__, f"{type(error).__name__}: {error}")

    def at(self, where: str) -> "Failure":
        """The same failure, with its place named once in its message."""
        return self if where in self.message else Failure(self.kind, f"{where}: {self.message}", self.echo)

    def error(self) -> SyncError:
        kind = SessionOver if self.echo else _KINDS.get(self.kind, SyncError)
        return kind(self.message)


def some(items: list[str], most: int = 6, separator: str = ", ") -> str:
    """The first few of `items`, for a message."""
    rest = f"{separator}and {len(items) - most:,} more" if len(items) > most else ""
    return separator.join(items[:most]) + rest
