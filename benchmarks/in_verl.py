"""One route of `benchmarks.frameworks` in verl: examples/verl_grpo.py, and so verl's own `main_ppo`."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from examples import verl_grpo
from tests.support.stack.engines import ROOT
from tests.support.stack.processes import GPU

# These overrides all go under actor_rollout_ref.
EVERY_ROUTE = [
    "rollout.quantization=fp8",
    "rollout.agent.num_workers=1",
    "actor.optim.lr=1e-5",
    "actor.use_torch_compile=False",
]
ON_A_GPU = [
    "model.override_config.attn_implementation=sdpa",
    "rollout.enforce_eager=True",
    "rollout.gpu_memory_utilization=0.1",
    "rollout.max_model_len=128",
    "rollout.max_num_seqs=32",
    "rollout.max_num_batched_tokens=512",
    "rollout.engine_kwargs.vllm.attention_backend=TRITON_ATTN",
    "rollout.engine_kwargs.vllm.moe_backend=triton",
    f"rollout.engine_kwargs.vllm.kv_cache_memory_bytes={1 << 28}",
]
FSDP2 = ["actor.strategy=fsdp2", "actor.fsdp_config.use_torch_compile=False"]
TRANSFORMER_CONFIG = [
    "fp8=e4m3",
    "fp8_recipe=blockwise",
    "fp8_param=True",
    "attention_backend=unfused",
    "gradient_accumulation_fusion=False",
    "masked_softmax_fusion=False",
    "apply_rope_fusion=False",
    "cross_entropy_loss_fusion=False",
    "moe_permute_fusion=False",
]
MEGATRON_FP8 = [
    "actor.megatron.use_remove_padding=False",
    "actor.megatron.sequence_parallel=False",
    "actor.megatron.override_ddp_config.fp8_param_gather=True",
    "actor.optim.override_optimizer_config.fp8_recipe=blockwise",
    *(f"actor.megatron.override_transformer_config.{each}" for each in TRANSFORMER_CONFIG),
]
NVFP4_EXPERTS = [
    "rollout.checkpoint_engine.engine_kwargs.fp8sync={format:nvfp4,only:experts}",
    *(["rollout.engine_kwargs.vllm.moe_backend=marlin"] if GPU else []),
]
STOCK = [*FSDP2, "rollout.checkpoint_engine.backend=naive"]  # the example has the switch on
OFFLOAD = ["actor.fsdp_config.param_offload=True", "actor.fsdp_config.optimizer_offload=True"]
_SMALL_SGLANG = {"attention_backend": "triton", "sampling_backend": "pytorch", "grammar_backend": "none"}
_SMALL_SGLANG |= {"max_total_tokens": "8192", "disable_piecewise_cuda_graph": "True", "mem_fraction_static": "0.9"}
SGLANG = ["rollout.name=sglang", *(f"rollout.engine_kwargs.sglang.{k}={v}" for k, v in _SMALL_SGLANG.items())]
BY_ROUTE = {
    "stock": STOCK,
    "fp8sync": FSDP2,
    "stock-offload": [*STOCK, *OFFLOAD],
    "fp8sync-offload": [*FSDP2, *OFFLOAD],
    "stock-sglang": [*STOCK, *SGLANG],
    "fp8sync-sglang": [*FSDP2, *SGLANG],
    "megatron-fp8": MEGATRON_FP8,
    "nvfp4-experts": [*FSDP2, *NVFP4_EXPERTS],
}
ENGINES = dict.fromkeys(BY_ROUTE, "fp8") | {"nvfp4-experts": "nvfp4"}  # by route


def overrides(route: str, steps: int, scratch: Path) -> list[str]:
    """For Hydra, after the example's own."""
    settings = [
        "data.max_prompt_length=32",
        "data.max_response_length=32",
        "data.dataloader_num_workers=0",
        "reward.num_workers=1",
        "transfer_queue.backend.SimpleStorage.num_data_storage_units=1",
    ]
    if GPU:
        settings += [f"actor_rollout_ref.{each}" for each in ON_A_GPU]
    else:
        from tests.support.stack import verl_example

        settings += [each for each in verl_example.OVERRIDES if "fsdp_config" not in each]
    settings += [f"actor_rollout_ref.{each}" for each in EVERY_ROUTE + BY_ROUTE[route]]
    settings += [f"trainer.total_training_steps={steps}", "trainer.logger=[console,file]"]
    settings += ["trainer.save_freq=-1", "trainer.test_freq=-1", f"trainer.default_local_dir={scratch}/out"]
    groups = ["model_engine=megatron"] if route == "megatron-fp8" else []
    return [*groups, *(f"++{each}" for each in settings), f"hydra.run.dir={scratch}/hydra"]


def _environment(route: str, step_log: Path, sync_log: Path) -> dict[str, str]:
    from tests.support.stack import ray_cluster
    from tests.support.stack.verl_environment import ON_A_CPU, PATIENT_RAY

    environment = os.environ | ray_cluster.ENVIRONMENT | PATIENT_RAY
    environment |= {"VERL_FILE_LOGGER_PATH": str(step_log), "BENCHMARK_SYNC_LOG": str(sync_log)}
    environment |= {"TORCHDYNAMO_DISABLE": "1", "NVTE_TORCH_COMPILE": "0", "SGLANG_HOST_IP": "127.0.0.1"}
    # The checkout comes first, since verl's wheel also has a package called `tests`.
    path = [str(ROOT), os.environ.get("FP8SYNC_VERL"), os.environ.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, path))
    modules = ["benchmarks.sync_log"]
    if route == "megatron-fp8":
        environment["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"  # verl sets it only if it starts Ray itself
        modules.append("benchmarks.unmasked")
    if not GPU:
        environment |= ON_A_CPU | {"OMP_NUM_THREADS": "1", "ALL_FORMATS": "1" if ENGINES[route] == "nvfp4" else ""}
        environment.pop("CUDA_VISIBLE_DEVICES", None)  # Ray is told of a GPU that is only a number
        modules.append(ON_A_CPU["VERL_USE_EXTERNAL_MODULES"])
    return environment | {"VERL_USE_EXTERNAL_MODULES": ",".join(modules)}


def run(route: str, model: Path, steps: int, step_log: Path, sync_log: Path) -> None:
    """Train in a process that has a Ray cluster of its own, and reaches no other machine."""
    from tests.support.stack import ray_cluster

    if not GPU and route not in ("fp8sync", "fp8sync-offload", "nvfp4-experts"):
        raise RuntimeError(f"verl's route {route} needs a GPU")
    command = [*ray_cluster.loopback_only(), sys.executable, "-m", __name__, route, model, str(steps), step_log.parent]
    environment = _environment(route, step_log, sync_log)
    process = subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True)
    try:
        if process.wait():
            raise RuntimeError(f"main_ppo ended with status {process.returncode}; its output has the error")
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def steps_of(lines: list[Any]) -> list[dict[str, float]]:
    """From the lines of verl's file logger."""
    return [
        {"update_seconds": line["data"]["timing_s/update_weights"], "kl": line["data"]["rollout_corr/k3_kl"]}
        for line in lines
        if "timing_s/update_weights" in line["data"]
    ]


def _train(route: str, model: str, steps: str, scratch: str) -> None:
    import ray

    from tests.support.stack import ray_cluster

    ray_cluster.start(num_cpus=16, num_gpus=1)
    try:
        verl_grpo.train(model, *overrides(route, int(steps), Path(scratch)))
    finally:
        ray.shutdown()


if __name__ == "__main__":
    _train(*sys.argv[1:])
