"""What runs in each rank of an engine."""

from fp8sync.bridge.receiver.server import Receiver

__all__ = ["Receiver"]
