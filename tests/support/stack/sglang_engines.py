"""Real SGLang servers for tests, on the GPU if there is one, and syncs that are held against its own cold loads."""

import contextlib
import importlib.metadata
import json
import os
import runpy
import signal
import sys
import tempfile
import time
from pathlib import Path

import requests
from safetensors.torch import load_file

from fp8sync.adapters.sglang import SglangServer
from fp8sync.adapters.tensors import TensorSource
from fp8sync.bridge import Bridge
from tests.support.commands import free_port
from tests.support.stack import processes, sglang_inspection
from tests.support.stack.engines import ROOT, as_flags, assert_same_ranks
from tests.support.stack.processes import GPU

PROMPT = list(range(3, 43))
ADMIN = {"admin_api_key": "the key"}  # SGLang 1.0 lets nobody pause it or put it to sleep without one
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
# What SGLang reads from DeepSeek's published configs.
FOR_MLA = {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}, "moe_layer_freq": 1}
MTP = {"speculative_algorithm": "EAGLE", "speculative_num_steps": 1, "speculative_eagle_topk": 1}
MTP |= {"speculative_num_draft_tokens": 2}


def release():
    return importlib.metadata.version("sglang")


def settings(**changes):
    """Those of a small engine. They have nothing to do with syncs."""
    common = {"skip_tokenizer_init": True, "max_total_tokens": 4096, "max_running_requests": 4, "random_seed": 0}
    common |= {"grammar_backend": "none", "sampling_backend": "pytorch"}
    has_piecewise_graphs = release().startswith(("0.5.12", "0.5.13"))
    if GPU:
        common |= {"attention_backend": "triton", "mem_fraction_static": 0.9, "disable_flashinfer_autotune": True}
        if has_piecewise_graphs:
            common |= {"cuda_graph_max_bs": 2, "disable_piecewise_cuda_graph": True}
        else:
            common |= {"cuda_graph_max_bs_decode": 2, "disable_prefill_cuda_graph": True}
    else:
        common |= {"device": "cpu", "attention_backend": "torch_native", "disable_overlap_schedule": True}
        common |= {"disable_piecewise_cuda_graph": True} if has_piecewise_graphs else {}
    return common | changes


def with_inspection(folder):
    """Call it in a process that is about to start SGLang."""
    sglang_inspection.write_entry_point(folder)
    sys.path.insert(0, str(folder))
    path = os.pathsep.join([str(folder), str(ROOT), os.environ.get("PYTHONPATH", "")])
    os.environ.update(INSPECTION=str(folder), PYTHONPATH=path, SGLANG_HOST_IP="127.0.0.1")


def _run(folder, command, environment):
    os.setsid()
    os.environ.update(environment)
    with open(folder / "log", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    with_inspection(folder)
    if command[0] == "fp8sync.cli.main" and not GPU:
        from fp8sync.cli import serve

        serve._LONGEST_ARGUMENT = 0  # so it becomes SGLang within this process, which has the stand-ins
    sys.argv[1:] = command[1:]
    runpy.run_module(command[0], run_name="__main__", alter_sys=True)


class Server:
    """`fp8sync serve --engine sglang` or, if `cold`, SGLang by itself. It starts at once; `with` waits for it."""

    def __init__(self, model, *flags, cold=False, environment=None, **changes):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.key = changes.get("admin_api_key") or changes.get("api_key")
        self.headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        self._scratch = tempfile.TemporaryDirectory()
        self._folder = Path(self._scratch.name)
        if cold:
            command = ["sglang.launch_server", "--model-path", str(model), "--skip-server-warmup"]
        else:
            command = ["fp8sync.cli.main", "serve", str(model), "--engine", "sglang"]
        command += [*flags, *as_flags(settings(port=port, **changes))]
        ranks = changes.get("tp_size", 1) * (1 if release() == "0.5.12" else changes.get("dp_size", 1))
        cores = "|".join("0" * ranks)  # else each rank needs a NUMA node
        environment = {"SGLANG_CPU_OMP_THREADS_BIND": cores} | (environment or {})
        self._process = processes.context(environment).Process(target=_run, args=(self._folder, command, environment))
        self._process.start()

    def __getstate__(self):
        return vars(self) | {"_scratch": None, "_process": None}

    @property
    def log(self):
        return (self._folder / "log").read_text()

    def ready(self, seconds=400):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and (self._process is None or self._process.is_alive()):
            with contextlib.suppress(requests.ConnectionError):
                self.get("/model_info")
                return self
            time.sleep(0.2)
        raise AssertionError(f"the server did not start:\n{self._log_in_brief()}")

    def _log_in_brief(self):
        """From the first error on, or else the end."""
        lines = [line[:300] for line in self.log.splitlines() if "HTTP/1.1" not in line and "^^^" not in line]
        first = next((index for index, line in enumerate(lines) if "Traceback" in line), None)
        return "\n".join(lines[-40:] if first is None else lines[first : first + 120])

    def get(self, route):
        return requests.get(self.url + route, headers=self.headers, timeout=120)

    def post(self, route, body=None, timeout=200):
        response = requests.post(self.url + route, json=body or {}, headers=self.headers, timeout=timeout)
        assert response.ok, response.text
        return response.json() if response.content else None

    def handle(self):
        return SglangServer(self.url, api_key=self.key)

    def inspect(self, what, *arguments):
        return sglang_inspection.ask(self._folder, what, *arguments)

    def generate(self, prompt=PROMPT, tokens=6, timeout=200):
        """The tokens and their log-probabilities. `self.about` has the rest of the answer."""
        self.about = self.post("/generate", _request(prompt, tokens), timeout)["meta_info"]
        return [(token, logprob) for logprob, token, _ in self.about["output_token_logprobs"]]

    def stream(self, prompt, tokens):
        """An iterator over what the server says of a growing answer, once the first token has come."""
        body = _request(prompt, tokens) | {"stream": True}
        answer = requests.post(f"{self.url}/generate", json=body, headers=self.headers, stream=True, timeout=200)
        lines = (line for line in answer.iter_lines(None) if line.startswith(b"data: {"))
        events = (json.loads(line.removeprefix(b"data: "))["meta_info"] for line in lines)
        next(events)
        return events

    def __enter__(self):
        try:
            return self.ready()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        print(self._log_in_brief())
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.join()
        self._scratch.cleanup()


def _request(prompt, tokens):
    sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
    return {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}


@contextlib.contextmanager
def cold_loads(folder, generate, **changes):
    """Starts SGLang on the checkpoints `a` and `b`. Gives a function for their bits on each rank, and their output."""
    servers = {name: Server(folder / name, cold=True, **changes) for name in "ab"}
    with contextlib.ExitStack() as stack:
        for server in servers.values():
            stack.push(server)

        def results():
            with stack:
                found = {k: (s.ready().inspect("bits"), generate and s.generate()) for k, s in servers.items()}
            assert found["a"][0] != found["b"][0] and (not generate or found["a"][1] != found["b"][1])
            return found

        yield results


def a_b_a(server, folder, colds, between=lambda: None, **options):
    """Sync the checkpoints `a`, `b` and `a` into a server whose weights are lost. Returns the last report."""
    server.inspect("poison")
    addresses = server.inspect("addresses")
    live = {}
    with contextlib.ExitStack() as stack:
        for version, name in enumerate("aba", 1):
            tensors = load_file(folder / name / "model.safetensors", "cuda" if GPU else "cpu")
            live.update(tensors)
            if version == 1:
                bridge = stack.enter_context(Bridge(TensorSource(live), [server.handle()], **options))
            else:
                between()
            report = bridge.sync(step=version)
            bits, output = colds[name]
            assert_same_ranks(server.inspect("bits"), bits)
            assert_same_ranks(server.inspect("addresses"), addresses)
            assert (report.exact, report.left_out) == (True, [])
            if output:
                assert server.generate() == output
                assert (server.about["cached_tokens"], server.about["weight_version"]) == (0, str(version))
                server.generate()
                assert server.about["cached_tokens"] > 0
    return report


def equals_cold_loads(folder, generate, serve=None, **changes):
    """`folder` has the checkpoints `bf16`, `a` and `b`. `serve` has flags for the server that takes the syncs."""
    with cold_loads(folder, generate, **changes) as colds, Server(folder / "bf16", **changes | (serve or {})) as server:
        return a_b_a(server, folder, colds())
