"""A healthy engine's time out of service, while a second one answers and while it is frozen.

python -m benchmarks.frozen

Both are the tests' small engines, in processes of their own; they really pause, resume and lend their threads.
"""

import argparse
import logging
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.common import publish
from fp8sync.adapters.tensors import TensorSource
from fp8sync.bridge import Bridge, SyncReport
from tests.support import oracle
from tests.support.serving import engine_apart


def row(reports: list[SyncReport]) -> dict[str, float]:
    paused = [report.engines[0].paused_seconds for report in reports]
    return {
        "syncs": len(reports),
        "median_paused_seconds": statistics.median(paused),
        "longest_paused_seconds": max(paused),
        "median_sync_seconds": statistics.median(report.seconds for report in reports),
    }


def measure(folder: Path, freezes: int, timeout: float) -> dict[str, Any]:
    usual, first, later = list[SyncReport](), list[SyncReport](), list[SyncReport]()
    with engine_apart(folder / "healthy") as healthy, engine_apart(folder / "other") as other:
        with Bridge(TensorSource(oracle.small_model(0)), [healthy, other], timeout=timeout) as bridge:
            for _ in range(freezes):
                bridge.sync()  # it connects again
                usual += [bridge.sync() for _ in range(20)]
                other.freeze()
                first.append(bridge.sync())
                later += [bridge.sync() for _ in range(20)]
                other.thaw()
                time.sleep(1)
    assert not any(report.failed for report in usual)
    assert all(list(report.failed) == [other.name] for report in first + later)
    rows = {"both answer": row(usual), "the sync that finds one frozen": row(first), "later syncs": row(later)}
    return {"hardware": f"{os.cpu_count()} CPU cores", "timeout": timeout, "rows": rows}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--freezes", type=int, default=5)
    parser.add_argument("--timeout", type=float, default=8)
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()
    logging.disable()
    with tempfile.TemporaryDirectory() as scratch:
        publish(measure(Path(scratch), arguments.freezes, arguments.timeout), arguments.out)
