"""Timing and output that the benchmarks share."""

import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch


def timed(work: Callable[[], object], repeats: int) -> list[float]:
    """Seconds for each call, with the GPU's work included."""
    times = []
    for _ in range(repeats):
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


def publish(result: dict[str, Any], path: Path | None) -> None:
    print(json.dumps(result), flush=True)
    if path:
        path.write_text(json.dumps(result, indent=2) + "\n")
