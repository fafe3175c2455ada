"""What a sync did."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass(frozen=True)
class EngineReport:
    """What a sync did to one engine."""

    name: str
    version: int | None = None  # None if it failed
    error: str | None = None
    links: tuple[str, ...] = ()
    bytes_received: int = 0
    paused_seconds: float = 0.0
    converted: dict[str, str] = field(default_factory=dict)  # how, by tensor; every other tensor is exact
    max_errors: dict[str, float] = field(default_factory=dict)  # the largest change in each re-gridded tensor
    left_out: tuple[str, ...] = ()  # the trainer's tensors for which the engine has no place
    notes: tuple[str, ...] = ()
    unverified: tuple[str, ...] = ()  # tensors that were converted or reloaded after their read-back
    verified: bool = False  # whether all that the engine now serves of the trainer's was read back
    still_paused: bool = False  # it was updated, but could not be resumed; the next sync tries again
    bytes_relayed: int = 0  # those of `bytes_received` that came over TCP from another receiver
    quantization_error: float = 0.0  # relative, in a sample of the weights that this sync quantized


@dataclass(frozen=True)
class SyncReport:
    """What a sync did to all engines. It is the same on every trainer rank, but for `seconds` and `phases`."""

    engines: tuple[EngineReport, ...]
    bytes_by_rank: tuple[int, ...]  # what left each trainer rank; bytes that engines relay count once
    seconds: float
    phases: dict[str, float]  # engines go side by side, so each phase has the slowest one's time
    step: int | None = None  # as given to `sync`
    weight_version: int = 0  # the engines' label for these weights: the step, or else the bridge's count of syncs

    @property
    def version(self) -> int:
        """The highest version committed. Each engine counts its own."""
        return max(engine.version or 0 for engine in self.engines)

    @property
    def bytes_sent(self) -> int:
        """The payload, summed over receivers."""
        return sum(engine.bytes_received for engine in self.engines)

    @property
    def failed(self) -> dict[str, str]:
        """The error of each engine that was not updated, by its name."""
        return {engine.name: engine.error for engine in self.engines if engine.error is not None}

    @property
    def converted(self) -> dict[str, str]:
        """How each tensor was converted, for those that were for any engine."""
        return {name: how for engine in self.engines for name, how in engine.converted.items()}

    @property
    def left_out(self) -> list[str]:
        """The trainer's tensors for which some engine has no place."""
        return list(dict.fromkeys(name for engine in self.engines for name in engine.left_out))

    @property
    def exact(self) -> bool:
        """Whether no tensor was converted on its way."""
        return not any(engine.converted for engine in self.engines)

    @property
    def verified(self) -> bool:
        """Whether the engines that were updated serve the very bytes that were read back."""
        return all(engine.verified for engine in self.engines if engine.error is None)

    @property
    def quantization_error(self) -> float:
        """The norm of what quantizing changed, over that of the weights, for the engine where that is largest."""
        return max(engine.quantization_error for engine in self.engines)

    def metrics(self, prefix: str = "fp8sync/") -> dict[str, float]:
        """Flat numbers, for Weights & Biases or TensorBoard."""
        errors = [error for engine in self.engines for error in engine.max_errors.values()]
        numbers = {
            "version": self.version,
            "seconds": self.seconds,
            "bytes_sent": self.bytes_sent,
            "paused_seconds": max(engine.paused_seconds for engine in self.engines),
            "engines_failed": len(self.failed),
            "tensors_converted": len(self.converted),
            "tensors_left_out": len(self.left_out),
            "quantization_error": self.quantization_error,
            "max_regrid_error": max(errors, default=0.0),
            "verified": float(self.verified),
            **{f"{phase}_seconds": seconds for phase, seconds in self.phases.items()},
        }
        if self.step is not None:
            numbers["step"] = self.step
        return {prefix + key: value for key, value in numbers.items()}

    def __str__(self) -> str:
        parts = [f"version {self.version}: {self.bytes_sent / 1e6:,.1f} MB in {self.seconds * 1e3:,.1f} ms"]
        parts.append("exact" if self.exact else f"{len(self.converted):,} tensors converted")
        if self.left_out:
            parts.append(f"{len(self.left_out):,} left out")
        if unverified := {name for engine in self.engines for name in engine.unverified}:
            parts.append(f"{len(unverified):,} verified only as sent")
        parts += [f"{engine.name} STILL PAUSED" for engine in self.engines if engine.still_paused]
        parts += [f"{name} FAILED" for name in self.failed]
        return ", ".join(parts)


class Stopwatch:
    """The time since it was made, and in each phase."""

    def __init__(self) -> None:
        self._began = time.perf_counter()
        self._own = dict.fromkeys(("connect", "prepare", "pause", "copy", "verify", "commit"), 0.0)
        self._longest_included = self._own.copy()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._own[name] += time.perf_counter() - began

    def include(self, other: "Stopwatch") -> None:
        """Add the times of one of several jobs that ran side by side. In each phase, only the longest counts."""
        for name, seconds in other.phases.items():
            self._longest_included[name] = max(self._longest_included[name], seconds)

    @property
    def phases(self) -> dict[str, float]:
        return {name: seconds + self._longest_included[name] for name, seconds in self._own.items()}

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._began
