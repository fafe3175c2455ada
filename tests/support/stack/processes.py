"""Running test code in processes of its own: Megatron and vLLM each want the default process group."""

import importlib.util
import multiprocessing
import os
import pickle
import sys
import tempfile
import traceback
from multiprocessing.connection import wait
from unittest import mock

import torch

GPU = torch.cuda.is_available()
# Imported once, instead of for half a minute a test. On a GPU, that may only be what leaves CUDA alone.
_ON_CPU = "tests.support.stack.cpu_sglang" if importlib.util.find_spec("sglang") else "tests.support.stack.preload"
multiprocessing.set_forkserver_preload(["vllm.entrypoints.llm" if GPU else _ON_CPU])


def context(environment=None):
    """On a GPU, benchmarks start afresh as a user's program does. So does a test with settings that imports read."""
    is_fresh = GPU and (environment or "PYTEST_VERSION" not in os.environ)
    return multiprocessing.get_context("spawn" if is_fresh else "forkserver")


def _main(pipe, environment, function, arguments):
    os.environ.update(environment)
    try:
        result = True, function(*arguments)
    except BaseException:
        result = False, traceback.format_exc()
    pipe.send_bytes(pickle.dumps(result))
    sys.stdout.flush()
    pipe.poll(60)  # a rank that leaves early would break the collectives that others are still in
    for child in multiprocessing.active_children():
        child.kill()
    os._exit(0)


class Ranks:
    """`function(*arguments)` in `count` new processes, with RANK, WORLD_SIZE and RENDEZVOUS set."""

    def __init__(self, count, function, *arguments, environment=None):
        self._folder = tempfile.TemporaryDirectory()
        self.processes, self._pipes = [], []
        starter = context(environment)
        for rank in range(count):
            # NCCL takes ranks with different host ids for different machines, so they can share one GPU.
            own = {"RANK": str(rank), "WORLD_SIZE": str(count), "LOCAL_RANK": "0", "NCCL_HOSTID": f"trainer-{rank}"}
            own |= {"RENDEZVOUS": f"file://{self._folder.name}/rendezvous", **(environment or {})}
            here, there = starter.Pipe()
            self.processes.append(starter.Process(target=_main, args=(there, own, function, arguments)))
            with mock.patch.dict(os.environ, environment if GPU and environment else {}):
                self.processes[-1].start()
            self._pipes.append(here)
            there.close()

    def results(self, timeout=400):
        try:
            results = {}
            while waiting := [pipe for pipe in self._pipes if pipe not in results]:
                ready = wait(waiting, timeout)
                assert ready, "the ranks hang"
                for pipe in ready:
                    succeeded, results[pipe] = pickle.loads(pipe.recv_bytes())
                    assert succeeded, results[pipe]
            for pipe, process in zip(self._pipes, self.processes, strict=True):
                pipe.close()
                process.join(5)
            return [results[pipe] for pipe in self._pipes]
        finally:
            for process in self.processes:
                process.kill()
            self._folder.cleanup()


def alone(function, *arguments, environment=None):
    return Ranks(1, function, *arguments, environment=environment).results()[0]
