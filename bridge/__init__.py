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
from fp8sync.bridge.formats import (
    BF16,
    FP8,
    FP8_CHANNEL,
    FP8_TENSOR,
    FP32,
    MXFP4,
    MXFP8,
    NVFP4,
    Box,
    Format,
    Region,
    TensorSpec,
)
from fp8sync.bridge.heartbeat import Pulse
from fp8sync.bridge.interfaces import Engine, InFlight, Remote, Sink, Source
from fp8sync.bridge.layout import Arena, Feed, Held, Layout, Place
from fp8sync.bridge.options import Options
from fp8sync.bridge.protocol.messages import Claims, Status, TrainerInfo
from fp8sync.bridge.receiver import Receiver
from fp8sync.bridge.report import EngineReport, SyncReport
from fp8sync.bridge.sender import Bridge
from fp8sync.bridge.sender.probing import EngineProbe
from fp8sync.bridge.status import status_of
from fp8sync.transport.address import Network

__all__ = [
    "BF16",
    "FP8",
    "FP8_CHANNEL",
    "FP8_TENSOR",
    "FP32",
    "MXFP4",
    "MXFP8",
    "NVFP4",
    "Arena",
    "Box",
    "Bridge",
    "Claims",
    "DivergedError",
    "Engine",
    "EngineProbe",
    "EngineReport",
    "Feed",
    "Format",
    "Held",
    "InFlight",
    "InputError",
    "Layout",
    "Network",
    "Options",
    "PeerError",
    "Place",
    "Pulse",
    "Receiver",
    "RefusedError",
    "Region",
    "Remote",
    "Sink",
    "Source",
    "Status",
    "SyncError",
    "SyncReport",
    "SyncTimeout",
    "TensorSpec",
    "TrainerInfo",
    "VerificationError",
    "status_of",
]
