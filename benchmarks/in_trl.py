"""One route of `benchmarks.frameworks` in TRL: `GRPOTrainer` with a colocated engine."""

import functools
import json
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import fp8sync.adapters.trl
from benchmarks.common import timed
from benchmarks.trainers import LORA_RANK
from tests.support.stack import engines
from tests.support.stack.processes import GPU, Ranks

# By route. TRL has no sync of its own into an FP8 engine.
ENGINES = {"stock": "bf16", "fp8sync": "fp8", "fp8sync-bf16": "bf16", "stock-lora": "bf16", "fp8sync-lora": "fp8"}
SET_BY_TRL = (
    "skip_tokenizer_init",
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "gpu_memory_utilization",
)
TRAINING = {
    "per_device_train_batch_size": 32 if GPU else 4,
    "num_generations": 4,
    "max_completion_length": 32,
    "learning_rate": 1e-5,
    "model_init_kwargs": {"dtype": "bfloat16"},
    "gradient_checkpointing": False,
    "use_cpu": not GPU,
    "bf16": GPU,
    "use_vllm": True,
    "vllm_mode": "colocate",
    "vllm_max_model_length": 128,
    "vllm_gpu_memory_utilization": 0.05,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


def run(route: str, model: Path, steps: int, step_log: Path, sync_log: Path) -> None:
    """Train in a process of its own."""
    environment = {"BENCHMARK_SYNC_LOG": str(sync_log), "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    environment |= {"TORCHDYNAMO_DISABLE": "1", "LOCAL_WORLD_SIZE": "1"}
    # TRL would look for a free port on every interface. None is opened: the ranks meet through a file.
    environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    Ranks(1, _train, route, model, steps, step_log, environment=environment).results(timeout=None)


def steps_of(lines: list[Any]) -> list[dict[str, float]]:
    return lines


def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """It differs between completions, so that each step changes the weights."""
    return [sum(tokens) / 1000 for tokens in completion_ids]


def _kl(trainer: Any, model: Any, batch: dict[str, Any]) -> float:
    """The k3 estimate of the KL between rollout and trainer, as verl makes it. TRL logs none."""
    tokens = torch.cat([batch["prompt_ids"], batch["completion_ids"]], dim=1)
    mask = torch.cat([batch["prompt_mask"], batch["completion_mask"]], dim=1)
    length = batch["completion_ids"].shape[1]
    with torch.no_grad():
        by_trainer = trainer._get_per_token_logps_and_entropies(model, tokens, mask, length)[0]
    log_ratio = (by_trainer.float() - batch["sampling_per_token_logps"])[batch["completion_mask"].bool()]
    return (log_ratio.exp() - log_ratio - 1).mean().item()


def _train(route: str, model: Path, steps: int, step_log: Path) -> None:
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer
    from trl.generation import vllm_generation

    import benchmarks.sync_log  # noqa: F401

    dist.init_process_group("nccl" if GPU else "gloo", os.environ["RENDEZVOUS"], rank=0, world_size=1)
    engine = engines.settings(enforce_eager=True, kv_cache_memory_bytes=1 << 28)
    engine = {key: value for key, value in engine.items() if key not in SET_BY_TRL}
    if GPU:
        engine |= {"compilation_config": {"mode": 0}, "moe_backend": "triton"}
    if route.startswith("stock"):
        vllm_generation.LLM = functools.partial(vllm_generation.LLM, **engine)  # TRL takes no keywords for it
    else:
        is_fp8 = ENGINES[route] == "fp8"
        engine |= engines.CUTLASS if is_fp8 else {}
        fp8sync.adapters.trl.install(format=None if is_fp8 else "bf16", engine=engine, timeout=300)
    update_times: list[float] = []

    class Measured(GRPOTrainer):
        def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Any:
            """TRL calls this once a step, with the weights that it last sent."""
            step = {"update_seconds": update_times.pop(), "kl": _kl(self, model, inputs)}
            with step_log.open("a") as log:
                print(json.dumps(step), file=log)
            return super()._compute_loss(model, inputs)

    prompts = [[{"role": "user", "content": f"w{10 + number} w{400 + number}"}] for number in range(256)]
    config = GRPOConfig(str(step_log.parent / "out"), max_steps=steps, **TRAINING)
    lora = LoraConfig(r=LORA_RANK, target_modules="all-linear") if route.endswith("lora") else None
    dataset = Dataset.from_dict({"prompt": prompts})
    trainer = Measured(str(model), reward, args=config, train_dataset=dataset, peft_config=lora)
    sync_weights = trainer.vllm_generation.sync_weights
    trainer.vllm_generation.sync_weights = lambda: update_times.extend(timed(sync_weights, 1))
    trainer.train()
