"""Drives verl's real workers, checkpoint manager and vLLM servers under Ray, with fp8sync as its only switch.

    python -m tests.support.stack.verl_run FOLDER RANKS MODE,... [Hydra overrides under actor_rollout_ref]

A mode is `colocated`, with a replica on each rank, or `separate`. tests/stack/test_verl.py sets up the environment.
"""

import asyncio
import functools
import json
import os
import sys
from pathlib import Path

import hydra
import pytest
import ray
import torch
import verl
from verl.checkpoint_engine import CheckpointEngineManager
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.single_controller.ray.base import create_colocated_worker_cls
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.model import convert_weight_keys
from verl.workers.engine_workers import ActorRolloutRefWorker
from verl.workers.rollout.replica import get_rollout_replica_class

from fp8sync.bridge import Bridge
from tests.support import oracle
from tests.support.snippets import commands
from tests.support.stack import ray_cluster, rl, verl_on_cpu

ROLE = "actor_rollout"
NODE_ADDRESS = "127.0.0.2"  # unlike the default, and still on loopback
SMALL_AND_ON_A_CPU = """
    model.use_remove_padding=False model.override_config.attn_implementation=eager
    actor.ppo_micro_batch_size_per_gpu=1 rollout.log_prob_micro_batch_size_per_gpu=1
    rollout.name=vllm rollout.tensor_model_parallel_size=1 rollout.n_gpus_per_node=1
    rollout.enforce_eager=True rollout.enable_sleep_mode=False rollout.gpu_memory_utilization=0.05
    rollout.max_model_len=128 rollout.max_num_batched_tokens=128 rollout.max_num_seqs=4
    rollout.prompt_length=32 rollout.response_length=8
    rollout.engine_kwargs.vllm={block_size:32,kv_cache_memory_bytes:33554432,compilation_config:{custom_ops:[none]}}
""".split()  # noqa: SIM905


def configure(folder, overrides, as_typed=()):
    """With the README's switch. `overrides` are those under `actor_rollout_ref`."""
    settings = [f"model.path={folder}", *SMALL_AND_ON_A_CPU, *overrides]
    groups = ["model_engine=megatron"] if "actor.strategy=megatron" in overrides else []
    (the_switch,) = commands("README.md", {})[-1]
    with hydra.initialize_config_dir(str(Path(verl.__file__).parent / "trainer/config"), version_base=None):
        listed = [*groups, the_switch, *as_typed, *(f"++actor_rollout_ref.{setting}" for setting in settings)]
        return hydra.compose("ppo_trainer", listed).actor_rollout_ref


def change_weights(fused_worker, step, path):
    """In a trainer worker: move each trained weight a little, and save what verl itself would send."""
    (worker,) = fused_worker.worker_dict.values()
    trainer = worker.actor.engine
    generator = torch.Generator().manual_seed(step * 100 + torch.distributed.get_rank())
    chunks = trainer.module if isinstance(trainer.module, list) else [trainer.module]
    with torch.no_grad():
        for parameter in (each for chunk in chunks for each in chunk.parameters() if each.requires_grad):
            local = getattr(parameter, "_local_tensor", parameter)
            local += (torch.randint(-2, 3, local.shape, generator=generator) / 128).to(local.dtype)
    trainer.model_config.lora["merge"] = True  # for verl's own export
    if trainer.engine_config.strategy == "fsdp":  # that export would move FSDP1 to a GPU, and then do this
        weights = convert_weight_keys(trainer.module.state_dict(), trainer.module.module).items()
    else:
        weights = type(trainer).get_per_tensor_param(trainer)[0]
    weights = {name: getattr(tensor, "full_tensor", tensor.clone)() for name, tensor in weights}
    if torch.distributed.get_rank() == 0:
        torch.save(weights, path)
    if trainer.is_param_offload_enabled and trainer.engine_config.strategy != "megatron":
        trainer.optimizer_step()  # with no gradients
        trainer.to("cpu", model=True, optimizer=False, grad=False)
        source = worker.checkpoint_engine._source
        assert source is None or source._offer._kept, "the trained weights were not kept for the sync"


def last_report(fused_worker):
    (worker,) = fused_worker.worker_dict.values()
    offer = getattr(worker.checkpoint_engine._source, "_offer", None)
    assert offer is None or offer._kept is None, "the weights are still kept after the sync"
    return worker.checkpoint_engine.report


def announce_syncs(_worker, folder):
    """In a trainer worker: leave a file when a sync starts, and one with the address that the bridge listens on."""
    sync = Bridge.sync
    ray.util.get_node_ip_address = lambda: NODE_ADDRESS

    def announced(bridge, **keywords):
        (folder / "host").write_text(bridge.options.network.host)
        (folder / "syncing").touch()
        return sync(bridge, **keywords)

    Bridge.sync = announced


def wake_slowly(server, folder):
    """In a server: the weights take a while to wake, and all that is written before then is lost."""
    wake_up = server.engine.wake_up
    one_wake_at_a_time = asyncio.Lock()  # else an update could end, and be checked, before its bytes are lost

    async def wake_up_to_noise(tags):
        await wake_up(tags=tags)
        if tags != ["weights"]:
            return
        await asyncio.sleep(1)
        assert not (folder / "syncing").exists(), "the sync did not wait for the wake"
        if (folder / "full").exists():
            raise MemoryError("the GPU is full")
        await server.engine.collective_rpc("inspect_poison")

    async def wake_up_in_turn(tags):
        async with one_wake_at_a_time:
            await wake_up_to_noise(tags)

    server.engine.wake_up = wake_up_in_turn


async def fail_to_wake(folder, manager):
    (folder / "syncing").unlink()
    (folder / "full").touch()
    await manager.sleep_replicas()
    with pytest.raises(ray.exceptions.RayTaskError, match="the GPU is full"):
        await manager.update_weights(0)
    (folder / "full").unlink()


async def start_replicas(config, trainer, mode):
    ranks = range(trainer.world_size) if mode == "colocated" else [trainer.world_size]
    replicas = [
        get_rollout_replica_class(config.rollout.name)(rank, config.rollout, config.model, gpus_per_node=1)
        for rank in ranks
    ]
    await asyncio.gather(
        *(each.init_hybrid(trainer) if mode == "colocated" else each.init_standalone() for each in replicas)
    )
    return replicas


async def update_and_check(folder, manager, trainer, step):
    servers = [replica.server_handle for replica in manager.replicas]
    await manager.sleep_replicas()
    ray.get([server.collective_rpc.remote("inspect_poison") for server in servers])  # as a GPU's sleep would
    saved = folder / f"weights-{step}.pt"
    ray.get([worker.__ray_call__.remote(change_weights, step, saved) for worker in trainer.workers])
    (folder / "syncing").unlink(missing_ok=True)
    metrics = await manager.update_weights(step)
    due = rl.due_from(torch.load(saved))
    for server in servers:

        def inspect(what, path, server=server):
            ray.get(server.collective_rpc.remote(f"inspect_{what}", args=(str(path),)))

        if os.environ.get("ALL_FORMATS"):  # the test holds these against cold loads
            inspect("save_bits", folder / f"bits-{step}.json")
        else:
            oracle.assert_same(rl.served(functools.partial(inspect, "save"), folder), due)
        answer = await asyncio.wait_for(server.generate.remote([5, 6, 7], {"max_tokens": 3}, f"at {step}"), 120)
        assert answer.token_ids and answer.extra_fields["global_steps"] == step
    report = ray.get(trainer.workers[0].__ray_call__.remote(last_report))
    facts = {"step": report.step, "engines": len(report.engines), "converted": sorted(set(report.converted.values()))}
    return facts | {"verified": report.verified, "bytes": rl.fingerprint(due), "metrics": metrics}


def start_trainer(config, ranks):
    worker = create_colocated_worker_cls({ROLE: RayClassWithInitArgs(ray.remote(ActorRolloutRefWorker), config, ROLE)})
    pool = RayResourcePool([ranks], max_colocate_count=1)
    trainer = RayWorkerGroup(pool, worker, device_name="cpu").spawn([ROLE])[ROLE]
    if config.actor.strategy == "megatron":
        ray.get([each.__ray_call__.remote(verl_on_cpu.allow_megatron) for each in trainer.workers])
    trainer.init_model()
    return trainer


async def main(folder, ranks, modes, overrides):
    config = configure(folder, overrides)
    trainer = start_trainer(config, ranks)
    ray.get([each.__ray_call__.remote(announce_syncs, folder) for each in trainer.workers])
    started = await asyncio.gather(*(start_replicas(config, trainer, mode) for mode in modes))
    results = {}
    for number, (mode, replicas) in enumerate(zip(modes, started, strict=True)):
        settings = omega_conf_to_dataclass(config.rollout.checkpoint_engine)
        if mode == "colocated":
            if not os.environ.get("AS_THE_OLDER_TRAINER"):
                settings.backend = "naive"  # as verl's default trainer does
            ray.get([each.server_handle.__ray_call__.remote(wake_slowly, folder) for each in replicas])
        manager = CheckpointEngineManager(settings, trainer, replicas)
        update = functools.partial(update_and_check, folder, manager, trainer)
        results[mode] = [await update(10 * number), await update(10 * number + 1)]
        if mode == "colocated":
            await fail_to_wake(folder, manager)
        results[mode].append(await update(10 * number + 2))
    (folder / "results.json").write_text(json.dumps(results))
    for replica in (replica for replicas in started for replica in replicas):
        ray.get(replica.server_handle.__ray_call__.remote(lambda server: server.engine.shutdown()))


if __name__ == "__main__":
    folder, ranks, modes, *overrides = sys.argv[1:]
    ray_cluster.start(num_cpus=8, num_gpus=int(ranks) + 1)  # GPUs that are only numbers
    try:
        asyncio.run(main(Path(folder), int(ranks), modes.split(","), overrides))
    finally:
        ray.shutdown()
