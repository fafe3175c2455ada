"""Deltas on consecutive Adam steps, against full syncs, over loopback through a proxy that allows 1 Gb/s.

python -m benchmarks.delta --model qwen3-0.6b                           # a shape, with random weights
python -m benchmarks.delta --model HuggingFaceTB/SmolLM2-135M-Instruct  # real weights
"""

import argparse
import contextlib
import os
import socket
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.common import publish
from fp8sync.adapters.models.shapes import SHAPES
from fp8sync.adapters.tensors import TensorSource, whole_tensors
from fp8sync.bridge import Bridge, Receiver, Remote, Sink
from fp8sync.bridge.formats import FP8, TensorSpec
from fp8sync.bridge.interfaces import Pulse
from fp8sync.bridge.layout import Layout
from fp8sync.bridge.threads import background
from fp8sync.cli.child import answer, child

BYTES_PER_SECOND = 1e9 / 8
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


class Fp8Rollout(Sink):
    device = DEVICE

    def layout(self, offered: Sequence[TensorSpec], pulse: Pulse) -> Layout:
        return whole_tensors([TensorSpec(s.name, s.shape, FP8) if "_proj" in s.name else s for s in offered], DEVICE)


def forward(source: socket.socket, target: socket.socket) -> None:
    due = 0.0
    with contextlib.suppress(OSError), target:
        while data := source.recv(1 << 18):
            due = max(due, time.perf_counter() - 0.002) + len(data) / BYTES_PER_SECOND
            time.sleep(max(0.0, due - time.perf_counter()))
            target.sendall(data)


def throttled(address: str) -> str:
    listener = socket.create_server(("127.0.0.1", 0))

    def accept() -> None:
        ends = listener.accept()[0], socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])))
        for end, other in (ends, ends[::-1]):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            background(forward, end, other)

    background(accept)
    return f"tcp://127.0.0.1:{listener.getsockname()[1]}"


def load(name: str) -> Any:
    """With FP32 masters that are off BF16's grid, as they are in the middle of a run."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    with DEVICE:
        if name in SHAPES:
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES[name]), dtype=torch.float32)
        else:
            model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for parameter in model.parameters():
        parameter.data *= 1 + (torch.rand_like(parameter) - 0.5) / 128
    return model


def policy_gradient_step(model: Any, optimizer: torch.optim.Optimizer) -> None:
    """On the model's own samples, rewarding those with more even token ids."""
    prompts = torch.randint(1000, 5000, (2, 8), device=DEVICE).repeat_interleave(4, 0)
    tokens = model.generate(
        prompts, attention_mask=torch.ones_like(prompts), do_sample=True, max_new_tokens=8, pad_token_id=0
    )
    rewards = (tokens[:, 8:] % 2 == 0).float().mean(1)
    logprobs = model(tokens).logits[:, 7:-1].log_softmax(-1).gather(2, tokens[:, 8:, None]).sum((1, 2))
    optimizer.zero_grad()
    (-(rewards - rewards.mean()) * logprobs).mean().backward()
    optimizer.step()


def measure(name: str, rate: float, steps: int) -> dict[str, Any]:
    with child("benchmarks.delta", "serve") as ask, contextlib.ExitStack() as stack:
        model = load(name)
        optimizer = torch.optim.Adam(model.parameters(), rate)
        tensors = {key: parameter.detach().bfloat16() for key, parameter in model.named_parameters()}
        kinds = {"full": {}, "delta": {"delta": True}}
        kinds |= {"delta, base on host": {"delta": True, "delta_base_on_host": True}} if DEVICE.type == "cuda" else {}
        bridges = {
            kind: stack.enter_context(Bridge(TensorSource(tensors), [Remote(ask("receiver"))], link="tcp", **options))
            for kind, options in kinds.items()
        }
        for future in [bridge.start_sync() for bridge in bridges.values()]:
            future.result()
        reports: dict[str, list[Any]] = {kind: [] for kind in kinds}
        for step in range(steps):
            policy_gradient_step(model, optimizer)
            for key, parameter in model.named_parameters():
                tensors[key].copy_(parameter.detach())
            for kind, bridge in bridges.items():
                if kind != "full" or step >= steps - 2:  # a full sync takes the same time whatever has changed
                    reports[kind].append(bridge.sync())
    rows = {
        kind: {
            "bytes": [report.bytes_sent for report in done],
            "seconds": [report.seconds for report in done],
            "median_seconds": statistics.median(report.seconds for report in done),
            "last_phases": done[-1].phases,
        }
        for kind, done in reports.items()
    }
    hardware = torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"{os.cpu_count()} CPU cores"
    return {"model": name, "hardware": hardware, "learning_rate": rate, "rows": rows}


if __name__ == "__main__":
    if sys.argv[1:] == ["serve"]:
        answer(receiver=lambda: throttled(Receiver(Fp8Rollout()).start().address))
        os._exit(0)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="qwen3-0.6b")
    parser.add_argument("--learning-rate", type=float, default=1e-6)
    parser.add_argument("--steps", type=int, default=7)
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()
    publish(measure(arguments.model, arguments.learning_rate, arguments.steps), arguments.out)
