"""Draws results of `benchmarks.real_stack` or `benchmarks.scenes`: python -m benchmarks.chart OUT.png RESULT.json..."""

import json
import sys
from pathlib import Path
from typing import Any

from fp8sync.cli.chart import draw

SCENE_LABELS = {
    "offload": "fp8sync, after an offload",
    "verl-offload": "verl bucketed transfer, after an offload",
    "stock-offload": "stock FP8 export, after an offload",
    "idle": "fp8sync, idle",
    "verl-idle": "verl bucketed transfer, idle",
    "stock-idle": "stock FP8 export, idle",
}


def panel(rows: dict[str, dict[str, Any]]) -> dict[str, float]:
    seconds = {SCENE_LABELS.get(name, name): row["median_seconds"] for name, row in rows.items() if "failed" not in row}
    stock = [seconds[name] for name in ("stock FP8 export, packed", "stock FP8 export, unpacked") if name in seconds]
    seconds |= {"stock FP8 export": min(stock)} if stock else {}
    ours = ["copy floor", "fp8sync", "fp8sync with a pause"]
    theirs = ["verl bucketed transfer", "stock FP8 export", "stock BF16 export, requantized", "checkpoint-engine"]
    return {name: seconds[name] for name in [*ours, *theirs, *SCENE_LABELS.values()] if name in seconds}


if __name__ == "__main__":
    results = [json.loads(Path(path).read_text()) for path in sys.argv[2:]]
    draw({f"{result['shape']}, {result['gpu']}": panel(result["rows"]) for result in results}, Path(sys.argv[1]))
