"""GRPO with a Megatron FP8 trainer and vLLM rollouts on one GPU, with `bridge.sync()` after each step.

    python examples/grpo.py --out grpo

A small random Qwen3 learns to count: the reward is the share of its tokens that are one more than the token before.
A second engine gets the same weights by the BF16 round trip, to compare how far each is from the trainer.
"""

import argparse
import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import requests
import torch

from fp8sync.adapters.checkpoint import CheckpointSource
from fp8sync.adapters.megatron import MegatronSource, load_hf_weights
from fp8sync.adapters.models.quantization import quantization_config
from fp8sync.adapters.tensors import TensorSource
from fp8sync.adapters.vllm import SCHEDULER, VllmServer
from fp8sync.bridge import Bridge

DIGITS, GROUP, PROMPT, ANSWER = 16, 16, 9, 8


def write_model(folder: Path) -> None:
    from transformers import Qwen3Config, Qwen3ForCausalLM

    torch.manual_seed(0)
    config = Qwen3Config(
        vocab_size=DIGITS, hidden_size=256, intermediate_size=512, num_hidden_layers=2, num_attention_heads=2,
        num_key_value_heads=2, head_dim=128, max_position_embeddings=64, tie_word_embeddings=False,
    )  # fmt: skip
    Qwen3ForCausalLM(config).bfloat16().save_pretrained(folder)


@contextlib.contextmanager
def vllm_server(folder: Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    overrides = {"quantization_config": quantization_config(CheckpointSource(folder).specs)}
    command = f"""{sys.executable} -m vllm.entrypoints.cli.main serve {folder} --host 127.0.0.1 --port {port}
        --load-format dummy --weight-transfer-config {{"backend":"fp8sync"}} --scheduler-cls {SCHEDULER}
        --skip-tokenizer-init --enforce-eager --attention-backend TRITON_ATTN --linear-backend cutlass
        --gpu-memory-utilization 0.03 --kv-cache-memory-bytes {1 << 28} --disable-uvicorn-access-log""".split()
    environment = os.environ | {"VLLM_SERVER_DEV_MODE": "1"}
    with subprocess.Popen([*command, "--hf-overrides", json.dumps(overrides)], env=environment) as server:
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def build_trainer(folder: Path, rate: float) -> tuple[Any, list[Any], Any]:
    from megatron.bridge import AutoBridge
    from megatron.core import parallel_state
    from megatron.core.distributed import DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
    from megatron.core.transformer.enums import AttnBackend

    torch.cuda.set_device(0)
    torch.distributed.init_process_group("nccl", f"file://{folder}/.rendezvous", rank=0, world_size=1)
    parallel_state.initialize_model_parallel(create_gloo_process_groups=False)
    model_parallel_cuda_manual_seed(0)
    auto_bridge = AutoBridge.from_hf_pretrained(str(folder))
    provider = auto_bridge.to_megatron_provider(load_weights=False)
    provider.fp8, provider.fp8_recipe, provider.fp8_param = "e4m3", "blockwise", True
    provider.attention_backend, provider.hidden_dropout = AttnBackend.unfused, 0.0
    provider.gradient_accumulation_fusion = provider.masked_softmax_fusion = False  # these need apex
    provider.finalize()
    ddp = DistributedDataParallelConfig(use_distributed_optimizer=True, fp8_param_gather=True, grad_reduce_in_fp32=True)
    model = provider.provide_distributed_model(ddp_config=ddp)
    config = OptimizerConfig(
        lr=rate, weight_decay=0.0, bf16=True, params_dtype=torch.bfloat16, fp8_recipe="blockwise",
        use_distributed_optimizer=True,
    )  # fmt: skip
    optimizer = get_megatron_optimizer(config, model, use_gloo_process_groups=False)
    load_hf_weights(auto_bridge, model, optimizer)
    return auto_bridge, model, optimizer


def sample(url: str, prompts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """GROUP answers to each prompt: whole sequences, and the engine's log-probabilities of the answers."""
    body = {"prompt": prompts.tolist(), "n": GROUP, "max_tokens": ANSWER, "temperature": 1.0, "logprobs": 0}
    body |= {"ignore_eos": True, "return_token_ids": True, "return_tokens_as_token_ids": True}
    response = requests.post(f"{url}/v1/completions", json=body, timeout=300)
    response.raise_for_status()
    choices = sorted(response.json()["choices"], key=lambda choice: choice["index"])
    answers = torch.tensor([choice["token_ids"] for choice in choices])
    logprobs = torch.tensor([choice["logprobs"]["token_logprobs"] for choice in choices])
    return torch.cat([prompts.repeat_interleave(GROUP, 0), answers], 1).cuda(), logprobs.cuda()


def trainer_logprobs(chunk: Any, tokens: torch.Tensor) -> torch.Tensor:
    positions = torch.arange(tokens.shape[1] - 1, device="cuda").repeat(len(tokens), 1)
    logits = chunk(tokens[:, :-1].contiguous(), positions, None).float()
    return logits[:, -ANSWER:].log_softmax(-1).gather(2, tokens[:, -ANSWER:, None])[..., 0]


def grpo_loss(logprobs: torch.Tensor, tokens: torch.Tensor) -> tuple[torch.Tensor, float]:
    """One update per batch, so the ratio to the sampling policy is 1 and needs no clipping."""
    rewards = (tokens[:, -ANSWER - 1 :].diff() % DIGITS == 1).float().mean(1).view(-1, GROUP)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
    return -(advantages.view(-1, 1) * logprobs).mean(), rewards.mean().item()


def train(folder: Path, direct_url: str, round_trip_url: str, steps: int) -> list[dict[str, float]]:
    auto_bridge, model, optimizer = build_trainer(folder, rate=3e-4)
    (chunk,), history = model, []

    def bf16_export() -> dict[str, torch.Tensor]:
        return {name: tensor.detach() for name, tensor in auto_bridge.export_hf_weights(model, show_progress=False)}

    dequantized = bf16_export()
    with (
        Bridge(MegatronSource(model, auto_bridge), [VllmServer(direct_url)], timeout=600) as bridge,
        Bridge(TensorSource(dequantized, power_of_two=False), [VllmServer(round_trip_url)], timeout=600) as round_trip,
    ):
        for step in range(steps):
            report = bridge.sync()
            dequantized.update(bf16_export())
            round_trip.sync()

            prompts = torch.randint(DIGITS, (16, PROMPT))
            (tokens, served), (other_tokens, other_served) = (
                sample(direct_url, prompts),
                sample(round_trip_url, prompts),
            )
            with torch.no_grad():
                other_gap = (trainer_logprobs(chunk, other_tokens) - other_served).abs().mean().item()
            chunk.zero_grad_buffer()
            optimizer.zero_grad()
            logprobs = trainer_logprobs(chunk, tokens)
            loss, reward = grpo_loss(logprobs, tokens)
            loss.backward()
            chunk.finish_grad_sync()
            optimizer.step()
            gap = (logprobs.detach() - served).abs().mean().item()
            history.append(
                {"reward": reward, "direct_gap": gap, "round_trip_gap": other_gap, "sync_seconds": report.seconds}
            )
            print(step, history[-1], flush=True)
    return history


def plot(history: list[dict[str, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot([step["reward"] for step in history])
    left.set(title="Mean reward", xlabel="step", ylim=(0, 1.02))
    for key, label in (("direct_gap", "direct FP8"), ("round_trip_gap", "BF16 round trip")):
        right.plot([step[key] for step in history], label=label)
    right.set(title="Mean |trainer - rollout| log-probability", xlabel="step", ylim=(0, None))
    right.legend()
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--out", type=Path, default=Path("grpo"), help="writes OUT.json and OUT.png")
    arguments = parser.parse_args()
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", TORCHDYNAMO_DISABLE="1")
    with tempfile.TemporaryDirectory() as scratch:
        write_model(Path(scratch))
        with vllm_server(Path(scratch)) as first, vllm_server(Path(scratch)) as second:
            result = train(Path(scratch), first, second, arguments.steps)
    arguments.out.with_suffix(".json").write_text(json.dumps({"gpu": torch.cuda.get_device_name(), "steps": result}))
    plot(result, arguments.out.with_suffix(".png"))
