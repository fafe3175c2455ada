"""Draws the results of `benchmarks.scenes`: python -m benchmarks.chart OUT.png scenes.json"""

import json
import sys
from pathlib import Path
from typing import Any

from fp8sync.cli.chart import draw

SCENE_LABELS = {
    "copy floor": "copy floor",
    "offload": "fp8sync, after an offload",
    "verl-offload": "verl bucketed transfer, after an offload",
    "stock-offload": "stock FP8 export, after an offload",
    "idle": "fp8sync, idle",
    "verl-idle": "verl bucketed transfer, idle",
    "stock-idle": "stock FP8 export, idle",
}


def panel(rows: dict[str, dict[str, Any]]) -> dict[str, float]:
    measured = {name: row for name, row in rows.items() if "failed" not in row}
    return {label: measured[name]["median_seconds"] for name, label in SCENE_LABELS.items() if name in measured}


if __name__ == "__main__":
    results = json.loads(Path(sys.argv[2]).read_text())
    draw({f"{result['shape']}, {result['gpu']}": panel(result["rows"]) for result in results}, Path(sys.argv[1]))
