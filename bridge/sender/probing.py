"""Probing engines: what each is, and how fast it can be reached. A probe is a sync into scratch memory."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from fp8sync.bridge import links
from fp8sync.bridge.errors import SyncError
from fp8sync.bridge.formats import Format, TensorSpec, ceil_div
from fp8sync.bridge.interfaces import Engine, Probing, Source
from fp8sync.bridge.layout import Layout
from fp8sync.bridge.options import Options
from fp8sync.bridge.report import SyncReport
from fp8sync.bridge.scratch import TENSOR_BYTES, scratch_layout
from fp8sync.bridge.sender.connections import Connections
from fp8sync.transport.address import Network

_LONG_ENOUGH_SECONDS = 0.5
_MOST_TENSORS = 2048
_MOST_GROWTH = 32
_COLS = 1024


@dataclass(frozen=True)
class PairProbe:
    """The link that would join a trainer rank and one of an engine's receivers."""

    trainer_rank: int
    receiver: str
    link: str
    why: str


@dataclass(frozen=True)
class EngineProbe:
    """What a probe has found of one engine."""

    name: str
    error: str | None = None
    about: dict[str, str] = dataclasses.field(default_factory=dict)  # its build, formats and kernels
    pairs: tuple[PairProbe, ...] = ()
    bytes_per_second: float = 0.0  # over all its pairs at once, as in a sync
    notes: tuple[str, ...] = ()  # why a faster link was passed over

    def __str__(self) -> str:
        if self.error:
            return f"{self.name}: FAILED: {self.error}"
        lines = [f"{key}: {value}" for key, value in self.about.items()]
        for link in dict.fromkeys(pair.link for pair in self.pairs):
            pairs = [pair for pair in self.pairs if pair.link == link]
            lines.append(f"link: {link}, for {len(pairs)} of {len(self.pairs)} pairs of ranks: {pairs[0].why}")
        lines += [f"rate: {self.bytes_per_second / 1e6:,.1f} MB/s", *(f"note: {note}" for note in self.notes)]
        return "\n  ".join([self.name, *lines])


class Probed(Engine):
    """Stands for `engine` in a probe. It finds the same receivers, and never pauses them."""

    def __init__(self, engine: Engine, options: Options) -> None:
        self._probing = Probing(wants_patches=options.delta)
        self._engine = engine
        self.name, self.in_process = engine.name, engine.in_process
        self.part_of, self.parts = engine.part_of, engine.parts

    def locate(self, network: Network, timeout: float) -> list[str]:
        addresses = self._engine.locate(network, timeout)
        self.link, self.secret, self.networked = self._engine.link, self._engine.secret, self._engine.networked
        return addresses


class ProbeSource(Source):
    """Bytes that mean nothing. Each rank offers its share of `count` tensors."""

    def __init__(self, group: "dist.ProcessGroup | None", rank: int, ranks: int, device: torch.device) -> None:
        self.group = group
        self.count = 1
        self._rank, self._ranks, self._device = rank, ranks, device

    def layout(self) -> Layout:
        names = (f"{self._rank}.{number}" for number in range(ceil_div(self.count, self._ranks)))
        shape = TENSOR_BYTES // _COLS, _COLS
        return scratch_layout([TensorSpec(name, shape, Format("uint8")) for name in names], self._device)


def options_for_probe(options: Options) -> dict[str, Any]:
    """Those of a bridge's options that bear on its links. Each engine is to be written straight, and at once."""
    kept = {name: getattr(options, name) for name in ("timeout", "link", "staging_bytes", "network")}
    return kept | {"staged": False, "verify": False}


def measure(name: str, source: ProbeSource, sync: Callable[..., SyncReport], connections: Connections) -> EngineProbe:
    """Send more and more to one engine, until that takes long enough to time. All ranks get the same reports."""
    source.count = 1
    while True:
        try:
            (report,) = sync(engines=[name]).engines
        except SyncError as error:
            return EngineProbe(name, error=str(error).removeprefix(f"{name}: "))
        if report.paused_seconds >= _LONG_ENOUGH_SECONDS or source.count >= _MOST_TENSORS:
            break
        growth = min(_MOST_GROWTH, 2 * _LONG_ENOUGH_SECONDS / report.paused_seconds)
        source.count = min(_MOST_TENSORS, int(source.count * growth))
    endpoints = connections[name].endpoints
    pairs = [
        PairProbe(rank, endpoint.address, link, links.named(link).why)
        for endpoint in endpoints
        for rank, link in endpoint.links.items()
    ]
    rate = report.bytes_received / report.paused_seconds
    return EngineProbe(name, None, endpoints[0].about, tuple(pairs), rate, report.notes)
