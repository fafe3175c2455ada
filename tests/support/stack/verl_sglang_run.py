"""As `verl_run`, with SGLang for the rollout: python -m tests.support.stack.verl_sglang_run FOLDER MODE"""

import asyncio
import functools
import sys
from pathlib import Path

import ray
import torch
from verl.checkpoint_engine import CheckpointEngineManager
from verl.utils.config import omega_conf_to_dataclass

from tests.support import oracle
from tests.support.stack import ray_cluster, rl, sglang_engines, sglang_inspection, verl_run


def _find_a_cpu(_worker):
    """verl's adapter makes SGLang's settings once more, without the user's."""
    from sglang.srt import server_args

    server_args.get_device = lambda: "cpu"


async def main(folder, mode):
    small = sglang_engines.settings(enable_memory_saver=False)
    overrides = [f"rollout.engine_kwargs.sglang.{key}={value}" for key, value in small.items()]
    config = verl_run.configure(folder, ["rollout.name=sglang", "actor.strategy=fsdp2", *overrides])
    trainer = verl_run.start_trainer(config, 1)
    ray.get(trainer.workers[0].__ray_call__.remote(_find_a_cpu))
    (replica,) = await verl_run.start_replicas(config, trainer, mode)
    manager = CheckpointEngineManager(omega_conf_to_dataclass(config.rollout.checkpoint_engine), trainer, [replica])
    inspect = functools.partial(sglang_inspection.ask, folder)
    for step in range(3):
        if mode == "colocated":
            await manager.sleep_replicas()
        inspect("poison")
        ray.get(trainer.workers[0].__ray_call__.remote(verl_run.change_weights, step, folder / "weights.pt"))
        await manager.update_weights(step)
        due = rl.due_from(torch.load(folder / "weights.pt"))
        oracle.assert_same(rl.served(functools.partial(inspect, "save"), folder), due)
        answer = await asyncio.wait_for(replica.server_handle.generate.remote([5, 6, 7], {"max_tokens": 3}, "r"), 120)
        assert answer.token_ids and answer.extra_fields["global_steps"] == step
        assert ray.get(trainer.workers[0].__ray_call__.remote(verl_run.last_report)).verified
    print("three updates were served")


if __name__ == "__main__":
    folder, mode = Path(sys.argv[1]), sys.argv[2]
    sglang_engines.with_inspection(folder)
    ray_cluster.start(num_cpus=8, num_gpus=2)  # GPUs that are only numbers
    try:
        asyncio.run(main(folder, mode))
    finally:
        ray.shutdown()
