"""What runs in the trainer."""

from fp8sync.bridge.sender.bridge import Bridge

__all__ = ["Bridge"]
