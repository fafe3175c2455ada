"""A run that learns: GRPO in TRL teaches SmolLM2-135M to name the larger of two digits, in each of some formats.

python -m benchmarks.learning --out learning.json --plot learning.png

On a CPU, the engine's quantized matrix products are the tests' stand-ins. It downloads the model.
"""

import argparse
import os
import random
import re
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch.distributed as dist

import fp8sync.adapters.trl
from benchmarks import in_trl
from benchmarks.rows import ResultFile, Row, Rows, at_least, prepare_process
from tests.support.stack import cpu_formats, engines
from tests.support.stack.processes import GPU, Ranks

MODEL = "HuggingFaceTB/SmolLM2-135M"
TRAINING = {"per_device_train_batch_size": 32, "num_generations": 8, "max_completion_length": 2}
TRAINING |= {"learning_rate": 5e-5, "lr_scheduler_type": "constant", "model_init_kwargs": {"dtype": "float32"}}
_STEPS_AVERAGED = 5


def is_right(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    """1 if a completion begins with the answer."""
    numbers = [re.match(r"\s*(\d+)", completion) for completion in completions]
    return [float(number is not None and number[1] == due) for number, due in zip(numbers, answer, strict=True)]


def _train(format: str, steps: int) -> Row:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    if not GPU:
        cpu_formats.install()
    dist.init_process_group("nccl" if GPU else "gloo", os.environ["RENDEZVOUS"], rank=0, world_size=1)
    engine = engines.settings(enforce_eager=True, kv_cache_memory_bytes=1 << 28)
    engine = {key: value for key, value in engine.items() if key not in in_trl.SET_BY_TRL}
    fp8sync.adapters.trl.install(engine, format=format, timeout=300)
    draw = random.Random(0)
    pairs = [draw.sample(range(1, 10), 2) for _ in range(4 * steps)]
    rows = [{"prompt": f"Q: Which is larger, {a} or {b}?\nA:", "answer": str(max(a, b))} for a, b in pairs]
    dataset = Dataset.from_list(rows)
    with tempfile.TemporaryDirectory() as scratch:
        config = GRPOConfig(scratch, max_steps=steps, **in_trl.TRAINING | TRAINING)
        trainer = GRPOTrainer(MODEL, is_right, args=config, train_dataset=dataset)
        trainer.train()
    log = [entry for entry in trainer.state.log_history if "reward" in entry]
    return {
        "rewards": [entry["reward"] for entry in log],
        "verified": all(entry["fp8sync/verified"] for entry in log),
        "quantization_error": log[-1]["fp8sync/quantization_error"],
    }


def compare(rows: Rows) -> Rows:
    """The mean reward of the first steps, and of the last."""
    ends = {"first": slice(_STEPS_AVERAGED), "last": slice(-_STEPS_AVERAGED, None)}
    return {
        name: {end: statistics.mean(row["rewards"][part]) for end, part in ends.items()} for name, row in rows.items()
    }


def plot(rows: Rows, path: Path) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(6, 3), layout="constrained")
    for format, row in rows.items():
        axes.plot(range(1, len(row["rewards"]) + 1), row["rewards"], label=f"rollouts in {format}")
    axes.set(xlabel="step", ylabel="share of right answers", ylim=(0, 1), title="GRPO on SmolLM2-135M")
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="*", default=["bf16", "fp8-channel"])
    parser.add_argument("--steps", type=at_least(2 * _STEPS_AVERAGED), default=20)
    parser.add_argument("--out", type=Path, required=True, help="gains rows if it exists")
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    prepare_process()
    results = ResultFile(arguments.out, {"model": MODEL}, compare)
    environment = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "TORCHDYNAMO_DISABLE": "1", "LOCAL_WORLD_SIZE": "1"}
    environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}  # as in `in_trl`, no port is opened
    for format in arguments.formats:
        with results.attempt(format):
            (row,) = Ranks(1, _train, format, arguments.steps, environment=environment).results(timeout=None)
            results.record(format, row)
    if arguments.plot:
        plot(results.rows, arguments.plot)
    results.finish(arguments.formats)


if __name__ == "__main__":
    main()
