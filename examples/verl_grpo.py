"""GRPO in verl with FP8 rollouts, on one GPU: a model learns to answer briefly.

pip install '.[verl]' && python examples/verl_grpo.py MODEL_DIR [more of verl's overrides]
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

THE_SWITCH = "actor_rollout_ref.rollout.checkpoint_engine.backend=fp8sync"  # all the rest is plain verl
SETTINGS = [
    "algorithm.adv_estimator=grpo",
    "data.train_batch_size=8",
    "data.max_prompt_length=64",
    "data.max_response_length=64",
    "actor_rollout_ref.model.use_remove_padding=False",
    "actor_rollout_ref.actor.ppo_mini_batch_size=8",
    "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=8",
    "actor_rollout_ref.rollout.name=vllm",
    "actor_rollout_ref.rollout.n=4",
    "actor_rollout_ref.rollout.tensor_model_parallel_size=1",
    "actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=8",
    "actor_rollout_ref.rollout.calculate_log_probs=True",
    "trainer.n_gpus_per_node=1",
    "trainer.logger=[console]",
    "trainer.val_before_train=False",
    "trainer.total_training_steps=20",
]


def compute_score(solution_str: str, **_: Any) -> float:
    """verl loads this from this file."""
    return -len(solution_str) / 100


def write_questions(path: Path) -> None:
    import pandas

    rows = [
        {
            "data_source": "arithmetic",
            "prompt": [{"role": "user", "content": f"What is {number} times {number + 1}?"}],
            "reward_model": {"ground_truth": str(number * (number + 1))},
        }
        for number in range(256)
    ]
    pandas.DataFrame(rows).to_parquet(path)


def train(model: str, *overrides: str) -> None:
    from verl.trainer import main_ppo

    with tempfile.TemporaryDirectory() as scratch:
        questions = Path(scratch, "questions.parquet")
        write_questions(questions)
        inputs = [f"actor_rollout_ref.model.path={model}", f"reward.custom_reward_function.path={__file__}"]
        inputs += [f"data.train_files={questions}", f"data.val_files={questions}"]
        sys.argv[1:] = [THE_SWITCH, *SETTINGS, *inputs, *overrides]  # Hydra reads them there
        main_ppo.main()


if __name__ == "__main__":
    train(*sys.argv[1:])
