"""Plans and runs syncs between any source and any sink. Knows no framework."""

from fp8sync.bridge.errors import (
    DivergedError,
    InputError,
    PeerError,
    RefusedError,
    SyncError,
    SyncTimeout,
    VerificationError,
)
from fp8sync.bridge.interfaces import Engine, Remote, Sink, Source
from fp8sync.bridge.options import Options
from fp8sync.bridge.receiver.server import Receiver
from fp8sync.bridge.report import EngineReport, SyncReport
from fp8sync.bridge.sender.bridge import Bridge
from fp8sync.bridge.status import status_of
from fp8sync.transport.address import Network

__all__ = [
    "Bridge",
    "DivergedError",
    "Engine",
    "EngineReport",
    "InputError",
    "Network",
    "Options",
    "PeerError",
    "Receiver",
    "RefusedError",
    "Remote",
    "Sink",
    "Source",
    "SyncError",
    "SyncReport",
    "SyncTimeout",
    "VerificationError",
    "status_of",
]
