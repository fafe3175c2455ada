"""Draws results of `benchmarks.real_stack`: python -m benchmarks.chart OUT.png RESULT.json..."""

import json
import sys
from pathlib import Path

from fp8sync.cli.chart import draw


def panel(rows: dict[str, dict[str, float]]) -> dict[str, float]:
    seconds = {name: row["median_seconds"] for name, row in rows.items()}
    stock = [seconds[name] for name in seconds if name.startswith("stock FP8")]
    seconds |= {"stock FP8 export": min(stock)} if stock else {}
    ours = ["copy floor", "fp8sync", "fp8sync with a pause"]
    theirs = ["verl bucketed transfer", "stock FP8 export", "stock BF16 export, requantized", "checkpoint-engine"]
    return {name: seconds[name] for name in ours + theirs if name in seconds}


if __name__ == "__main__":
    results = [json.loads(Path(path).read_text()) for path in sys.argv[2:]]
    draw({f"{result['shape']}, {result['gpu']}": panel(result["rows"]) for result in results}, Path(sys.argv[1]))
