"""The settings of a bridge."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import get_args

from fp8sync.bridge.errors import InputError
from fp8sync.bridge.interfaces import InFlight
from fp8sync.bridge.links import LINKS
from fp8sync.bridge.protocol.messages import MAX_STAGING_BYTES, MAX_TIMEOUT, MIN_STAGING_BYTES, Link
from fp8sync.transport.address import Network


@dataclass(frozen=True, kw_only=True)
class Options:
    """Keyword arguments of `Bridge`. Give every trainer rank the same."""

    timeout: float = 60.0
    """Seconds that any wait may last without progress, connecting included."""
    verify: bool = True
    """Compare digests of both sides' memory, and refuse NaN and invalid scales."""
    link: Link | None = None
    """By default the fastest for each pair of ranks."""
    staging_bytes: int = 128 << 20
    """Bounds the buffers through which a rank sends or receives."""
    regrid: bool = False
    """Requantize FP8 tensors whose blocks differ between the two sides, instead of refusing them."""
    in_flight: InFlight = "keep"
    """What becomes of requests that are running when the engine pauses."""
    staged: bool = False
    """Receive and verify into a second copy while the old version serves; pause only to copy it in."""
    delta: bool = False
    """Over TCP and shared memory, send only the bytes that changed. Keeps a copy of what this rank sends."""
    delta_base_on_host: bool = False
    """Keep that copy in pinned host memory instead of on the GPU."""
    accept_config: Sequence[str] = ()
    """Keys in which the engine's config may differ from the trainer's."""
    leave_out: Sequence[str] = ()
    """Names or globs of the trainer's tensors that are not offered to engines."""
    network: Network = field(default_factory=Network)

    def __post_init__(self) -> None:
        for name in ("accept_config", "leave_out"):
            value = getattr(self, name)
            object.__setattr__(self, name, (value,) if isinstance(value, str) else tuple(value or ()))
        if not 0 < self.timeout <= MAX_TIMEOUT:
            raise InputError(f"timeout must be above 0 and at most {MAX_TIMEOUT:g} seconds, not {self.timeout}")
        if not MIN_STAGING_BYTES <= self.staging_bytes <= MAX_STAGING_BYTES:
            raise InputError(f"staging_bytes must be from 1 MiB to 4 GiB, not {self.staging_bytes}")
        if self.delta and not self.verify:
            raise InputError("delta needs verify: only digests tell which version a receiver holds")
        if self.link not in (None, *LINKS):
            raise InputError(f"link must be one of {', '.join(LINKS)}, not {self.link!r}")
        if self.in_flight not in get_args(InFlight):
            raise InputError(f"in_flight must be one of {', '.join(get_args(InFlight))}, not {self.in_flight!r}")
