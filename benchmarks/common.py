"""Timing and output that the benchmarks share."""

import json
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Around = Callable[[], AbstractContextManager[object]]


def timed(work: Callable[[], object], repeats: int, around: Around = nullcontext) -> list[float]:
    """Seconds for each call, with the GPU's work included. Each call is made inside `around`, which is not timed."""
    times = []
    for _ in range(repeats):
        with around():
            wait()
            began = time.perf_counter()
            work()
            wait()
            times.append(time.perf_counter() - began)
    return times


def wait() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def median_of(work: Callable[[], object], repeats: int) -> float:
    """After one call that is not counted."""
    return statistics.median(timed(work, repeats + 1)[1:])


def summary(times: list[float]) -> dict[str, Any]:
    """Of all syncs but the first, which is given apart."""
    later = sorted(times[1:])
    p95 = later[min(len(later) - 1, int(0.95 * len(later)))]
    return {
        "first_seconds": times[0],
        "median_seconds": statistics.median(later),
        "p95_seconds": p95,
        "syncs": len(later),
    }


def median_phases(reports: Sequence[Any]) -> dict[str, float]:
    return {name: statistics.median(report.phases[name] for report in reports) for name in reports[0].phases}


def measure_floor(size: int, repeats: int) -> dict[str, Any]:
    """One plain copy of `size` bytes. It goes in parts of up to 10 GiB, which fit beside the models."""
    parts = -(-size // (10 << 30))
    source, target = torch.empty((2, size // parts // 256 * 256), dtype=torch.uint8, device=DEVICE)
    for part in source.split(1 << 30):
        part.random_()
    seconds = median_of(lambda: [target.copy_(source) for _ in range(parts)], repeats)
    return {"median_seconds": seconds, "bytes": size}


def publish(result: dict[str, Any], path: Path | None) -> None:
    print(json.dumps(result), flush=True)
    if path:
        path.write_text(json.dumps(result, indent=2) + "\n")
