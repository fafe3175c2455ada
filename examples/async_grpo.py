"""Asynchronous GRPO: two replicas follow a store and never stop sampling, while the trainer learns from their answers.

    python examples/async_grpo.py --steps 30 -- --gpu-memory-utilization 0.1

A small random Qwen3 learns to count. One replica is killed halfway and started again, and finds the newest version by
itself. Answers come from older weights, and some span two versions. vLLM labels each token with its version, so its
importance weight is taken against the policy that really made it. Flags after `--` go to `fp8sync serve`.
"""

import argparse
import contextlib
import copy
import os
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import requests
import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

from fp8sync.adapters.store import Store
from fp8sync.adapters.torch import ModuleSource
from fp8sync.bridge import Bridge

DIGITS, GROUP, PROMPT, ANSWER = 16, 8, 4, 8
OLDEST = 4  # answers from weights that are more steps behind are dropped
LARGEST_WEIGHT = 2.0


class Answers(NamedTuple):
    """A group of answers to one prompt."""

    replica: str
    tokens: torch.Tensor  # with the prompt
    versions: torch.Tensor  # of each token of the answers


class Replica(contextlib.AbstractContextManager):
    """A server that follows the store, and a thread that keeps asking it for answers."""

    def __init__(self, name: str, command: Sequence[str], answers: "queue.Queue[Answers]") -> None:
        with socket.create_server(("127.0.0.1", 0)) as reserved:
            port = reserved.getsockname()[1]
        self.name = name
        self._url = f"http://127.0.0.1:{port}"
        self._answers = answers
        self._is_stopped = threading.Event()
        self.process = subprocess.Popen([*command, "--port", str(port)], start_new_session=True)
        threading.Thread(target=self._keep_sampling, daemon=True).start()

    def _keep_sampling(self) -> None:
        while not self._is_stopped.is_set():
            try:
                self._answers.put(self._sample())
            except requests.RequestException:  # it is still starting
                self._is_stopped.wait(1)

    def _sample(self) -> Answers:
        prompt = torch.randint(DIGITS, (PROMPT,)).tolist()
        body = {"prompt": prompt, "n": GROUP, "max_tokens": ANSWER, "ignore_eos": True}
        body |= {"return_token_ids": True, "return_weight_versions": True}
        response = requests.post(f"{self._url}/v1/completions", json=body, timeout=600)
        response.raise_for_status()
        choices = response.json()["choices"]
        tokens = [prompt + choice["token_ids"] for choice in choices]
        versions = [
            [int(span["version"]) for span in choice["weight_versions"] for _ in range(span["start"], span["end"])]
            for choice in choices
        ]
        return Answers(self.name, torch.tensor(tokens), torch.tensor(versions))

    def __exit__(self, *_: object) -> None:
        self._is_stopped.set()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


def logprobs_of(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    logits = model(tokens[:, :-1]).logits[:, -ANSWER:]
    return logits.log_softmax(-1).gather(2, tokens[:, -ANSWER:, None])[..., 0]


def learn(model: Any, policies: dict[int, Any], answers: Answers) -> dict[str, float]:
    """Add the gradient of one group. `policies` are copies of the model, by version."""
    tokens, versions = answers.tokens, answers.versions
    logprobs = logprobs_of(model, tokens)
    with torch.no_grad():
        sampled = sum(logprobs_of(policies[each], tokens) * (versions == each) for each in versions.unique().tolist())
        weights = (logprobs - sampled).exp().clamp(max=LARGEST_WEIGHT)
    rewards = (tokens[:, -ANSWER - 1 :].diff() % DIGITS == 1).float().mean(1, keepdim=True)
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
    (-weights * advantages * logprobs).mean().backward()
    return {"reward": rewards.mean().item(), "off_policy": (weights - 1).abs().mean().item()}


def next_fresh(answers: "queue.Queue[Answers]", replicas: list[Replica], oldest: int) -> Answers:
    while True:
        if any(replica.process.poll() is not None for replica in replicas):
            raise SystemExit("a replica has ended; see its log above")
        with contextlib.suppress(queue.Empty):
            found = answers.get(timeout=1)
            if found.versions.min() >= oldest:
                return found


def train(folder: Path, steps: int, flags: Sequence[str] = ()) -> list[dict[str, Any]]:
    """It goes on beyond `steps` until the restarted replica has answered."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "max_position_embeddings": 384}
    model = Qwen3ForCausalLM(Qwen3Config(vocab_size=DIGITS, num_attention_heads=2, num_key_value_heads=2, **sizes))
    copy.deepcopy(model).bfloat16().save_pretrained(folder / "model")
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
    store = folder / "store"
    command = [sys.executable, "-m", "fp8sync.cli.main", "serve", str(folder / "model"), "--follow", str(store)]
    command += ["--skip-tokenizer-init", "--disable-uvicorn-access-log", *flags]

    answers: queue.Queue[Answers] = queue.Queue(2)
    history: list[dict[str, Any]] = []
    policies: dict[int, Any] = {}
    with contextlib.ExitStack() as stack:
        bridge = stack.enter_context(Bridge(ModuleSource(model, compute_dtype=torch.bfloat16), [Store(store)]))
        replicas = [stack.enter_context(Replica(name, command, answers)) for name in ("first", "second")]
        while (step := len(history)) < steps or not any(row["replica"] == "restarted" for row in history):
            bridge.start_sync(step=step)  # it returns once it has a snapshot
            policies = {each: policy for each, policy in policies.items() if each >= step - OLDEST}
            policies[step] = copy.deepcopy(model)
            if step == steps // 2:
                replicas[1].__exit__()
                replicas[1] = stack.enter_context(Replica("restarted", command, answers))

            group = next_fresh(answers, replicas, step - OLDEST)
            optimizer.zero_grad()
            row = {"step": step, "replica": group.replica, "versions": group.versions.unique().tolist()}
            history.append(row | learn(model, policies, group))
            optimizer.step()
            print(history[-1], flush=True)
    return history


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("flags", nargs="*", help="for `fp8sync serve`")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        train(Path(scratch), arguments.steps, arguments.flags)
