"""GRPO in TRL with FP8 rollouts: a model learns to answer briefly.

    pip install '.[trl]' && python examples/trl_grpo.py Qwen/Qwen3-0.6B

For several GPUs, start it with `accelerate launch`.
"""

import sys
from typing import Any

import fp8sync.adapters.trl


def brevity(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [-float(len(tokens)) for tokens in completion_ids]


def train(model: str, engine: dict[str, Any] | None = None, **settings: Any) -> Any:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    fp8sync.adapters.trl.install(engine=engine)  # the one line that is not plain TRL

    questions = [f"What is {number} times {number + 1}?" for number in range(256)]
    dataset = Dataset.from_dict({"prompt": [[{"role": "user", "content": question}] for question in questions]})
    defaults = {"max_steps": 20, "max_completion_length": 64, "vllm_max_model_length": 256, "logging_steps": 1}
    config = GRPOConfig("trl-grpo", use_vllm=True, report_to="none", **defaults | settings)
    trainer = GRPOTrainer(model, brevity, args=config, train_dataset=dataset)
    trainer.train()
    return trainer


if __name__ == "__main__":
    train(sys.argv[1])
