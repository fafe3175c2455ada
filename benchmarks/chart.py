"""Draws the results of `benchmarks.scenes`: python -m benchmarks.chart OUT.png trainers.json"""

import json
import sys
from pathlib import Path
from typing import Any

from fp8sync.cli.chart import draw

SCENE_LABELS = {
    "fsdp2": "fp8sync, FSDP2 in BF16 to vLLM",
    "masters": "fp8sync, FP32 masters to vLLM",
    "lora": "fp8sync, LoRA to vLLM",
    "idle": "fp8sync, Megatron FP8 to vLLM",
    "sglang-idle": "fp8sync, Megatron FP8 to SGLang",
    "sglang-own": "SGLang's own update",
    "copy floor": "one plain copy of the FP8 bytes",
}


def panel(rows: dict[str, dict[str, Any]]) -> dict[str, float]:
    measured = {name: row for name, row in rows.items() if "failed" not in row}
    return {label: measured[name]["median_seconds"] for name, label in SCENE_LABELS.items() if name in measured}


if __name__ == "__main__":
    results = json.loads(Path(sys.argv[2]).read_text())
    draw({f"{result['shape']}, {result['gpu']}": panel(result["rows"]) for result in results}, Path(sys.argv[1]))
