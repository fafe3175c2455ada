"""Runs examples/verl_grpo.py on a CPU, for three steps.

python -m tests.support.stack.verl_example FOLDER [overrides]
"""

import sys

import ray

from examples import verl_grpo
from tests.support.stack import ray_cluster
from tests.support.stack.verl_run import SMALL_AND_ON_A_CPU

SMALL = """
    data.max_prompt_length=32 data.max_response_length=8 data.dataloader_num_workers=0
    actor_rollout_ref.actor.optim.lr=1e-3 actor_rollout_ref.actor.use_torch_compile=False
    actor_rollout_ref.actor.fsdp_config.use_torch_compile=False actor_rollout_ref.rollout.agent.num_workers=1
    reward.num_workers=1 transfer_queue.backend.SimpleStorage.num_data_storage_units=1
    trainer.device=cpu trainer.total_training_steps=3
""".split()  # noqa: SIM905
OVERRIDES = [*(f"actor_rollout_ref.{each}" for each in SMALL_AND_ON_A_CPU), *SMALL]

if __name__ == "__main__":
    folder, *more = sys.argv[1:]
    ray_cluster.start(num_cpus=16, num_gpus=1)
    overrides = [*OVERRIDES, *more, f"trainer.default_local_dir={folder}/out"]
    try:
        verl_grpo.train(folder, *(f"++{each}" for each in overrides), f"hydra.run.dir={folder}/hydra")
    finally:
        ray.shutdown()
