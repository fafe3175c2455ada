"""The errors that users see, and how they cross from one process to another."""

import logging

import msgspec

from fp8sync.transport.errors import AddressError, PeerTimeout, TransportError

log = logging.getLogger("fp8sync")


class SyncError(Exception):
    """A sync failed. Every trainer rank raises the same error, with the remote cause in its message."""


class InputError(SyncError, ValueError):
    """A model, checkpoint, address or option that fp8sync cannot use."""


class RefusedError(SyncError):
    """The two sides do not fit together. No weight was changed."""


class DivergedError(SyncError):
    """The trainer holds a NaN or an invalid scale. No weight was changed."""


class VerificationError(SyncError):
    """What a receiver read back is not what the trainer holds."""


class PeerError(SyncError):
    """A peer is unreachable, gone, or broke the protocol."""


class SyncTimeout(PeerError, TimeoutError):
    """A wait ran out with no sign of progress."""


_KINDS: dict[str, type[SyncError]] = {kind.__name__: kind for kind in SyncError.__subclasses__()}
_KINDS[SyncTimeout.__name__] = SyncTimeout
_TRANSPORT = ((AddressError, InputError), (PeerTimeout, SyncTimeout), (TransportError, PeerError))


class Failure(msgspec.Struct, frozen=True, tag=True):
    kind: str
    message: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(error, SyncError):
            return cls(type(error).__name__, str(error))
        for theirs, ours in _TRANSPORT:
            if isinstance(error, theirs):
                return cls(ours.__name__, str(error))
        log.log(logging.DEBUG if isinstance(error, OSError) else logging.ERROR, "unexpected error", exc_info=error)
        return cls("SyncError", f"{type(error).__name__}: {error}")

    def at(self, where: str) -> "Failure":
        return self if where in self.message else Failure(self.kind, f"{where}: {self.message}")

    def error(self) -> SyncError:
        return _KINDS.get(self.kind, SyncError)(self.message)


def some(items: list[str], most: int = 6, separator: str = ", ") -> str:
    """The first few of `items`, for a message."""
    rest = f"{separator}and {len(items) - most:,} more" if len(items) > most else ""
    return separator.join(items[:most]) + rest
