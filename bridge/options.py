"""The settings of a bridge."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self, get_args

from fp8sync.bridge import links
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.interfaces import InFlight
from fp8sync.bridge.protocol.messages import MAX_STAGING_BYTES, MAX_TIMEOUT, MIN_STAGING_BYTES, Link
from fp8sync.transport.address import Network

WhoPauses = Literal["bridge", "caller"]
Staged = bool | Literal["if_room"] | None
_DEFAULT_STAGING_BYTES = 128 << 20


@dataclass(frozen=True, kw_only=True)
class Options:
    """Keyword arguments of `Bridge`. Give every trainer rank the same.

    Values may come from YAML or NumPy: None stands for the default, `256e6` for a whole number, and 1 for true.
    """

    timeout: float = 60.0
    """Seconds that any wait may last without progress, connecting included."""
    verify: bool = True
    """Compare digests of both sides' memory, and refuse NaN and invalid scales."""
    link: Link | None = None
    """By default the fastest that works for each pair of ranks."""
    staging_bytes: int | None = None
    """Bounds the buffers through which a rank sends or receives.

    By default it keeps up to 128 MiB. A sync then borrows free memory: for a copy of what it quantizes, or for slots.
    """
    regrid: bool = False
    """Requantize FP8 tensors whose blocks differ between the two sides, instead of refusing them."""
    pause: WhoPauses = "bridge"
    """With "caller", the bridge neither pauses nor resumes an engine. It writes, and clears the caches."""
    in_flight: InFlight = "keep"
    """What becomes of requests that are running when the engine pauses."""
    require_all: bool = False
    """Raise, on every rank, if any engine was not updated."""
    staged: Staged = None
    """Receive and verify into a second copy while the old version serves; pause only to copy it in.

    By default an engine does so over a slow link, if it has room. With "if_room", it does over any link.
    """
    delta: bool = False
    """Over TCP and shared memory, send only the bytes that changed. Keeps a copy of what this rank sends."""
    delta_base_on_host: bool = False
    """Keep that copy in pinned host memory instead of on the GPU."""
    accept_config: Sequence[str] = ()
    """Keys in which the engine's config may differ from the trainer's."""
    leave_out: Sequence[str] = ()
    """Names or globs of the trainer's tensors that are not offered to engines."""
    network: Network = field(default_factory=Network)

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """As the constructor, but an unknown name is an InputError."""
        known = [option.name for option in fields(cls)]
        if unknown := [name for name in given if name not in known]:
            raise UnknownOption(f"there is no option {unknown[0]!r}; the options are {', '.join(known)}")
        return cls(**given)

    @property
    def kept_staging_bytes(self) -> int:
        """The bound on the buffers that are kept from one sync to the next."""
        return _DEFAULT_STAGING_BYTES if self.staging_bytes is None else self.staging_bytes

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            if value is None:
                value = Network() if option.name == "network" else option.default
            elif convert := _CONVERSIONS.get(option.type):
                value = convert(option.name, value)
            object.__setattr__(self, option.name, value)
        if not 0 < self.timeout <= MAX_TIMEOUT:
            raise InputError(f"timeout must be above 0 and at most {MAX_TIMEOUT:g} seconds, not {self.timeout}")
        if not MIN_STAGING_BYTES <= self.kept_staging_bytes <= MAX_STAGING_BYTES:
            raise InputError(f"staging_bytes must be from 1 MiB to 4 GiB, not {self.staging_bytes}")
        if self.delta and not self.verify:
            raise InputError("delta needs verify: only digests tell which version a receiver holds")
        if self.link is not None:
            object.__setattr__(self, "link", links.named(self.link).name)
        for name, kind in (("in_flight", InFlight), ("pause", WhoPauses)):
            if getattr(self, name) not in get_args(kind):
                raise InputError(f"{name} must be one of {', '.join(get_args(kind))}, not {getattr(self, name)!r}")


class UnknownOption(InputError, TypeError):
    """Also a TypeError, as an unknown keyword is anywhere else."""


def _number(name: str, value: Any) -> float:
    with contextlib.suppress(TypeError, ValueError):
        return float(value)  # YAML reads 256e6 as a string
    raise InputError(f"{name} must be a number, not {value!r}")


def whole_number(name: str, value: Any) -> int:
    """`value` as an int, from any type that holds a whole number."""
    number = _number(name, value)
    if not number.is_integer() or abs(number) > 1 << 53:
        raise InputError(f"{name} must be a whole number, not {value!r}")
    return int(number)


def _flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise InputError(f"{name} must be true or false, not {value!r}")
    return bool(value)


def _names(name: str, value: Any) -> tuple[str, ...]:
    with contextlib.suppress(TypeError):
        return (value,) if isinstance(value, str) else tuple(map(str, value))
    raise InputError(f"{name} must be a list of names, not {value!r}")


def _network(name: str, value: Any) -> Network:
    with contextlib.suppress(TypeError):
        return value if isinstance(value, Network) else Network(**value)
    raise InputError(f"{name} must be a Network, or a mapping of its fields")


_CONVERSIONS: dict[object, Any] = {
    float: _number,
    int | None: whole_number,
    bool: _flag,
    Staged: lambda name, value: value if value == "if_room" else _flag(name, value),
    Sequence[str]: _names,
    Network: _network,
}
