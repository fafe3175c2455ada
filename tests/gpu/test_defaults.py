"""`fp8sync serve` with no memory flag: its KV cache fills the GPU, and syncs must find room all the same."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import requests
import torch

from fp8sync.adapters.tensors import TensorSource
from fp8sync.adapters.vllm import VllmServer
from fp8sync.bridge import Bridge, status_of
from tests.support.commands import free_port
from tests.support.snippets import ROOT
from tests.support.stack import tiny
from tests.support.stack.processes import alone

# These spare it a tokenizer, FlashAttention and minutes of compiling.
FLAGS = ["--skip-tokenizer-init", "--attention-backend", "TRITON_ATTN", "--max-model-len", "384", "--enforce-eager"]
FLAGS += ["--kernel-config", json.dumps({"enable_jit_warmup": False}), "--linear-backend", "cutlass"]


@contextmanager
def serving(folder, *flags):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "fp8sync.cli.main", "serve", str(folder), f"--port={port}", *FLAGS, *flags]
    server = subprocess.Popen(command, cwd=ROOT, start_new_session=True)
    try:
        for _ in range(600):
            assert server.poll() is None, "the server did not start"
            with suppress(requests.ConnectionError):
                requests.get(f"{url}/health", timeout=60)
                break
            time.sleep(0.5)
        yield url
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def gpu_mebibytes(what):
    """By a program that takes none itself."""
    command = ["nvidia-smi", f"--query-gpu=memory.{what}", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(command).split()[0])


def answers(url, prompts):
    body = {"prompt": [list(range(5 + n, 305 + n)) for n in range(prompts)], "max_tokens": 4, "temperature": 0}
    body |= {"logprobs": 0, "ignore_eos": True, "return_tokens_as_token_ids": True}
    reply = requests.post(f"{url}/v1/completions", json=body, timeout=200)
    assert reply.ok, reply.text
    return [choice["logprobs"]["token_logprobs"] for choice in reply.json()["choices"]]


def _from_fp32_masters(url, checkpoint):
    """The trainer is on the host, so that the engine has the GPU to itself."""
    engine = VllmServer(url)
    assert status_of(engine).whole and not status_of(engine).dummy
    started_with = answers(url, 1)
    assert 1024 < gpu_mebibytes("free") < gpu_mebibytes("total") / 8
    for options in {}, {"staged": True}, {"staged": True, "delta": True}:
        masters = {name: tensor.float() for name, tensor in tiny.randomize(checkpoint, 7).items()}
        with Bridge(TensorSource(masters), [engine], timeout=200, **options) as bridge:
            assert bridge.sync().verified
            assert answers(url, 1) != started_with
            for name, tensor in checkpoint.items():
                masters[name].copy_(tensor)
            assert bridge.sync().verified
            assert answers(url, 1) == started_with
            assert torch.tensor(answers(url, 256)).isfinite().all()


def test_a_server_that_fills_the_gpu_serves_its_checkpoint_and_takes_fp32_masters(tmp_path):
    checkpoint = tiny.write(tmp_path, "qwen3", num_attention_heads=32, num_key_value_heads=32)  # fewer, larger blocks
    with serving(tmp_path, "--load-format", "auto") as url:
        alone(_from_fp32_masters, url, checkpoint, environment={"CUDA_VISIBLE_DEVICES": "-1"})
