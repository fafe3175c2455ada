"""Real vLLM engines for tests, in this process or as a server, on the GPU if there is one."""

import contextlib
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import requests
import torch

from fp8sync.adapters.versions import OLD_VLLM
from fp8sync.adapters.vllm import SCHEDULER, VllmServer
from tests.support.commands import free_port
from tests.support.stack import cpu_formats, cpu_vllm
from tests.support.stack.processes import GPU, Ranks

PROMPT = list(range(3, 259))
CUTLASS = {"linear_backend": "cutlass", "moe_backend": "triton"} if GPU else {}
ROOT = Path(__file__).parents[3]


def settings(quantization=None, **changes):
    """With `quantization`, an engine that starts on dummy weights and takes syncs; else a plain cold load."""
    common = {
        "skip_tokenizer_init": True,
        "max_model_len": 384,
        "max_num_seqs": 4,
        "max_num_batched_tokens": 384,
        "kv_cache_memory_bytes": 1 << 25,
        "worker_extension_cls": "tests.support.stack.slowing.SlowableInspector",
    }
    if GPU:
        common |= {"gpu_memory_utilization": 0.03, "attention_backend": "TRITON_ATTN"}
        common |= {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}
        if not OLD_VLLM.is_installed():
            common |= {"kernel_config": {"enable_jit_warmup": False}}
    else:
        common |= {"enforce_eager": True, "block_size": 32, "compilation_config": {"custom_ops": ["none"]}}
        common |= {"gpu_memory_utilization": 0.05}
    if quantization is not None:
        common |= {"load_format": "dummy", "weight_transfer_config": {"backend": "fp8sync"}, "scheduler_cls": SCHEDULER}
        common |= {"hf_overrides": {"quantization_config": quantization}} if quantization else {}
    return {key: value for key, value in (common | changes).items() if value is not None}


def as_flags(chosen):
    flags = []
    for key, value in chosen.items():
        flag = "--" + key.replace("_", "-")
        flags += [flag] if value is True else [flag, json.dumps(value) if isinstance(value, dict) else str(value)]
    return flags


def path_with_stand_ins(folder):
    """A PYTHONPATH for `fp8sync serve`. It becomes vLLM, so the stand-ins must come with the interpreter."""
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(
        "import sys\nif 'vllm.entrypoints.cli.main' in sys.orig_argv:\n    import tests.support.stack.serve\n"
    )
    return os.pathsep.join([str(folder), str(ROOT), os.environ["PYTHONPATH"]])


class InProcess:
    def __init__(self, folder, quantization=None, all_formats=False, **changes):
        if all_formats and not GPU:
            cpu_formats.install()
        os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", NCCL_HOSTID=f"engine-{os.getpid()}")
        from vllm import LLM

        self.llm = LLM(str(folder), **settings(quantization, **changes))

    def inspect(self, what, *arguments):
        return self.llm.collective_rpc(f"inspect_{what}", args=arguments)

    def generate(self, prompt=PROMPT, tokens=6):
        from vllm import SamplingParams

        sampling = SamplingParams(temperature=0, max_tokens=tokens, logprobs=0, detokenize=False, ignore_eos=True)
        (result,) = self.llm.generate({"prompt_token_ids": prompt}, sampling, use_tqdm=False)
        output, self.cached_tokens = result.outputs[0], result.num_cached_tokens
        return list(output.token_ids), [
            step[t].logprob for t, step in zip(output.token_ids, output.logprobs, strict=True)
        ]


def assert_same_ranks(got, expected):
    for one, other in zip(got, expected, strict=True):
        differ = [name for name in one | other if one.get(name) != other.get(name)]
        assert not differ, differ


def _load_cold(folder, changes, generate):
    if not (GPU or generate):
        cpu_vllm.skip_forward_passes()
    engine = InProcess(folder, **changes)
    return engine.inspect("bits"), engine.generate() if generate else None


def cold_loads(folders, generate=True, **changes):
    """For each checkpoint: the bits on each rank of an engine that loaded it the ordinary way, and its output."""
    started = (Ranks(1, _load_cold, folder, changes, generate) for folder in folders)
    return [ranks.results()[0] for ranks in (list(started) if GPU else started)]


class Server:
    """Starts at once; `ready()` waits for it."""

    def __init__(self, folder, quantization=None, environment=None, all_formats=False, **changes):
        port = free_port()
        self.url, self._owner = f"http://127.0.0.1:{port}", os.getpid()
        self.headers = {"Authorization": f"Bearer {changes['api_key']}"} if "api_key" in changes else {}
        command = self.command(folder, port)
        command += as_flags(settings(quantization, enable_prompt_tokens_details=True, **changes))
        own = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "1", "NCCL_HOSTID": f"engine-{port}"}
        own["ALL_FORMATS"] = "1" if all_formats else ""
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            command, cwd=ROOT, env=os.environ | own | {"OMP_NUM_THREADS": "1"} | (environment or {}),
            stdout=self._log, stderr=subprocess.STDOUT, start_new_session=True,
        )  # fmt: skip

    @property
    def pid(self):
        return self._process.pid

    def command(self, folder, port):
        return [
            sys.executable,
            "-m",
            "tests.support.stack.serve",
            "serve",
            str(folder),
            "--host=127.0.0.1",
            f"--port={port}",
        ]

    def __getstate__(self):
        return {"url": self.url, "_owner": None, "headers": self.headers}

    def ready(self, seconds=400):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and (self._owner != os.getpid() or self._process.poll() is None):
            with contextlib.suppress(requests.ConnectionError):
                return requests.get(f"{self.url}/health", timeout=60).raise_for_status() or self
            time.sleep(0.3)
        raise AssertionError("the server did not start")

    def handle(self):
        return VllmServer(self.url)

    def post(self, route, body=None, timeout=120):
        response = requests.post(self.url + route, json=body, headers=self.headers, timeout=timeout)
        assert response.ok, response.text
        return response.json() if response.content else None

    @property
    def paused(self):
        return requests.get(f"{self.url}/is_paused", headers=self.headers, timeout=60).json()["is_paused"]

    def inspect(self, what, *arguments):
        return self.post("/collective_rpc", {"method": f"inspect_{what}", "args": list(arguments)})["results"]

    def generate(self, prompt=PROMPT, tokens=6, timeout=120):
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "logprobs": 0, "ignore_eos": True}
        answer = self.post(
            "/v1/completions", body | {"return_token_ids": True, "return_tokens_as_token_ids": True}, timeout
        )
        self.cached_tokens = (answer["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        return answer["choices"][0]["token_ids"], answer["choices"][0]["logprobs"]["token_logprobs"]

    def start_generating(self, prompt, tokens):
        """Returns an iterator over the answer's tokens, once the first has come."""
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "return_token_ids": True}
        answer = requests.post(f"{self.url}/v1/completions", json=body, headers=self.headers, stream=True, timeout=120)
        lines = (line for line in answer.iter_lines(None) if line.startswith(b"data: {"))
        events = (json.loads(line.removeprefix(b"data: ")) for line in lines)
        generated = (token for event in events for token in event["choices"][0]["token_ids"])
        return itertools.chain([next(generated)], generated)

    @contextlib.contextmanager
    def slowed(self, seconds_a_step):
        self.inspect("slow_down", str(seconds_a_step))
        try:
            yield
        finally:
            self.inspect("speed_up")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(8)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._log.seek(0)
        print("".join([line for line in self._log if "HTTP/1.1" not in line][-120:]))
        self._log.close()


class AlwaysPaused(VllmServer):
    """With its own `resume`, it is paused even when idle, as an engine with requests is."""

    def resume(self, timeout):
        super().resume(timeout)


def served_tensors(engine, folder):
    """A one-rank Qwen engine's live parameters under checkpoint names, by vLLM's documented order of fusing."""
    engine.inspect("save", str(folder / "served.pt"))
    config, tensors = json.loads((folder / "config.json").read_text()), {}
    heads, groups = config["num_attention_heads"], config["num_key_value_heads"]
    fused = {
        "qkv_proj": {"q_proj": heads, "k_proj": groups, "v_proj": groups},
        "gate_up_proj": {"gate_proj": 1, "up_proj": 1},
    }
    stacked = {}
    for name, tensor in torch.load(folder / "served.pt").items():
        if match := re.fullmatch(r"(.*\.experts).*\.w(13|2)_(weight.*)", name):
            kind = "gate_up_proj" if match[2] == "13" else "down_proj"
            stacked |= {f"{match[1]}.{expert}.{kind}.{match[3]}": part for expert, part in enumerate(tensor)}
        elif "embed_tokens" in name or "lm_head" in name:
            stacked[name], padding = tensor.tensor_split([config["vocab_size"]])
            assert not padding.any()
        else:
            stacked[name] = tensor
    for name, tensor in stacked.items():
        module = name.split(".")[-2]
        shares = fused.get(module, {module: 1})
        sizes = [len(tensor) * share // sum(shares.values()) for share in shares.values()]
        tensors |= {name.replace(module, part): rows for part, rows in zip(shares, tensor.split(sizes), strict=True)}
    return tensors
