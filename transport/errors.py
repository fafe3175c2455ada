"""What can go wrong between two processes."""


class TransportError(Exception):
    """A peer is unreachable, gone or talking nonsense, or memory could not be shared."""


class PeerTimeout(TransportError):
    """A wait ran out with no sign of progress."""


class VersionError(TransportError):
    """The peer has another version of the protocol."""


class AddressError(TransportError, ValueError):
    """An address is malformed, taken, or not allowed without a secret."""
