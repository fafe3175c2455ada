"""GRPO in verl's `main_ppo` and in TRL's `GRPOTrainer`, on one GPU: fp8sync beside each framework's own sync.

python -m benchmarks.frameworks verl --routes stock fp8sync --out verl.json
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks import full_size, in_trl, in_verl
from benchmarks.common import DEVICE, summary
from benchmarks.rows import ResultFile, Row, Rows, at_least, prepare_process
from tests.support.stack import rl, tiny
from tests.support.stack.processes import alone

FRAMEWORKS = {"verl": in_verl, "trl": in_trl}
SPEEDUPS_WANTED = (5, 10)
KL_ALLOWED = 1.3  # at every step, in times the stock route's mean


def write_model(folder: Path, shape: str, layers: int) -> None:
    """The shape's widths with fewer layers, random weights, and the tests' small vocabulary."""
    from transformers import AutoConfig, AutoModelForCausalLM

    rl.write_model(folder)  # for its tokenizer
    settings = full_size.SHAPES[shape] | {"num_hidden_layers": layers, "vocab_size": tiny.BASE["vocab_size"]}
    config = AutoConfig.for_model(**settings, eos_token_id=1, pad_token_id=0)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    saved = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(saved | settings))  # transformers renames keys that others read


def read_lines(path: Path) -> list[Any]:
    """The JSON values of a file's finished lines."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def measure(results: ResultFile, framework: Any, route: str, model: Path, steps: int) -> None:
    """A run that fails or is stopped still leaves the steps that it took."""
    row: Row = {"engine": framework.ENGINES[route]}
    with tempfile.TemporaryDirectory() as scratch:
        step_log = Path(scratch, "steps.jsonl")
        sync_log = Path(scratch, "syncs.jsonl")
        try:
            framework.run(route, model, steps, step_log, sync_log)
        except BaseException as error:
            row["failed"] = f"{type(error).__name__}: {error}"[-3000:]
            if not isinstance(error, Exception):
                raise
        finally:
            row["steps"] = framework.steps_of(read_lines(step_log))
            row["syncs_by_fp8sync"] = read_lines(sync_log)
            results.record(route, row if "failed" in row else row | conclude(row, route, steps))


def conclude(row: Row, route: str, steps: int) -> Row:
    syncs = row["syncs_by_fp8sync"]
    if len(row["steps"]) != steps:
        return {"failed": f"{len(row['steps'])} of {steps} steps were logged"}
    took_its_route = not syncs if route.startswith("stock") else len(syncs) >= steps
    if not took_its_route:
        return {"failed": f"fp8sync made {len(syncs)} syncs in {steps} steps of the route {route}"}
    figures = summary([step["update_seconds"] for step in row["steps"]])
    figures["mean_kl"] = statistics.mean(step["kl"] for step in row["steps"])
    if syncs:
        figures["exact"] = all(sync["exact"] for sync in syncs)
        figures["verified"] = all(sync["verified"] for sync in syncs)
    return figures


def compare(rows: Rows) -> Rows:
    """Each of fp8sync's routes against the stock route of the same setting."""
    peers = {route: route.replace("fp8sync", "stock").removesuffix("-bf16") for route in rows if "fp8sync" in route}
    return {route: _ratios(rows[route], rows[peer]) for route, peer in peers.items() if peer in rows}


def _ratios(ours: Row, stock: Row) -> Row:
    """The targets are judged only against a stock route whose engine is FP8 too."""
    speedup = stock["median_seconds"] / ours["median_seconds"]
    kl_ratios = [step["kl"] / stock["mean_kl"] for step in ours["steps"]]
    ratios: Row = {"stock_engine": stock["engine"], "times_faster": speedup, "kl_over_stock_mean": kl_ratios}
    if stock["engine"] == "fp8":
        ratios |= {f"at least {wanted} times faster": speedup >= wanted for wanted in SPEEDUPS_WANTED}
        ratios[f"every KL at most {KL_ALLOWED} times stock's mean"] = all(each <= KL_ALLOWED for each in kl_ratios)
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=FRAMEWORKS)
    more_routes = "; ".join(f"{name} has {', '.join(each.ENGINES)}" for name, each in FRAMEWORKS.items())
    parser.add_argument("--routes", nargs="+", default=["stock", "fp8sync"], help=more_routes)
    parser.add_argument("--shape", choices=full_size.SHAPES, default="qwen3-30b-a3b")
    parser.add_argument("--layers", type=at_least(1), default=4)
    parser.add_argument("--steps", type=at_least(5), default=6)
    parser.add_argument("--out", type=Path, required=True, help="gains rows if it exists")
    arguments = parser.parse_args()
    framework = FRAMEWORKS[arguments.framework]
    if unknown := set(arguments.routes) - set(framework.ENGINES):
        parser.error(f"{arguments.framework} has no route {unknown.pop()}, only {', '.join(framework.ENGINES)}")
    prepare_process()
    about = {"framework": arguments.framework, "shape": arguments.shape, "layers": arguments.layers}
    results = ResultFile(arguments.out, about, compare)
    with tempfile.TemporaryDirectory() as scratch:
        alone(write_model, Path(scratch), arguments.shape, arguments.layers)
        for route in arguments.routes:
            measure(results, framework, route, Path(scratch), arguments.steps)
    results.finish(arguments.routes)


if __name__ == "__main__":
    main()
