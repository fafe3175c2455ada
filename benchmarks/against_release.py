"""This build's sync beside the last release's, on one GPU: python -m benchmarks.against_release --shape qwen3-8b

Each build has its own Megatron trainer and `vllm serve`. They take turns, so that a busy host slows both alike.
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks import full_size
from benchmarks.common import median_phases, publish, summary, timed
from fp8sync.adapters.megatron import MegatronSource
from fp8sync.adapters.vllm import VllmServer
from fp8sync.bridge import Bridge
from tests import released
from tests.stack.engines import AlwaysPaused, Server

HANDLES = {"idle": VllmServer, "with a pause": AlwaysPaused}
SYNCS_A_TURN = 10


class Trainer:
    """One build's side of the comparison. It lives in a process that imports that build."""

    def build(self, folder: Path) -> str:
        """Returns the file that `Bridge` comes from."""
        self.auto_bridge, self.model = full_size.build_trainer(folder, fp8_param=True)
        torch.cuda.empty_cache()
        return str(sys.modules[Bridge.__module__].__file__)

    def connect(self, url: str, scene: str) -> None:
        began = time.perf_counter()
        self.bridge = Bridge(MegatronSource(self.model, self.auto_bridge), [HANDLES[scene](url)], timeout=300)
        self.bridge.connect()
        self.connect_seconds = time.perf_counter() - began
        self.times: list[float] = []
        self.reports: list[Any] = []

    def sync(self, count: int) -> None:
        self.times += timed(lambda: self.reports.append(self.bridge.sync()), count)

    def finish(self) -> dict[str, Any]:
        self.bridge.close()
        phases = median_phases(self.reports[1:])
        return {"connect_seconds": self.connect_seconds, **summary(self.times), "phases": phases}


_trainer = Trainer()


def _call(method: str, *arguments: object) -> Any:
    return getattr(_trainer, method)(*arguments)


class Side:
    """A build's trainer and server, which start side by side. `code` is the build's folder, unless it is this one."""

    def __init__(self, stack: contextlib.ExitStack, shape: str, folder: Path, code: Path | None) -> None:
        folder.mkdir()
        full_size.write_empty_checkpoint(shape, folder)
        environment = {"PYTHONPATH": released.unpack(code)["PYTHONPATH"]} if code else {}
        self.server: Server = stack.enter_context(full_size.start_server(shape, folder, environment=environment))
        self.code = code
        pool = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        self.start = functools.partial(pool.submit, _call)
        own_path = sys.path
        sys.path = [str(code), *own_path] if code else own_path  # a spawned process starts with its parent's path
        self.built = self.start("build", folder)
        sys.path = own_path

    def wait(self) -> None:
        origin = Path(self.built.result())
        assert self.code is None or origin.is_relative_to(self.code), f"{origin} is not the released build"
        self.server.ready()


def compare(sides: dict[str, Side], scene: str, turns: int) -> dict[str, Any]:
    """Both connect at once, and then sync in turns. The first sync of each is given apart."""
    for connecting in [side.start("connect", side.server.url, scene) for side in sides.values()]:
        connecting.result()
    for count in [1, *[SYNCS_A_TURN] * turns]:
        for side in sides.values():
            side.start("sync", count).result()
    return {name: side.start("finish").result() for name, side in sides.items()}


def measure(shape: str, scratch: Path, turns: int) -> dict[str, Any]:
    with contextlib.ExitStack() as stack:
        sides = {
            released.COMMIT: Side(stack, shape, scratch / "old", scratch / "code"),
            "this build": Side(stack, shape, scratch / "new", None),
        }
        for side in sides.values():
            side.wait()
        scenes = {scene: compare(sides, scene, turns) for scene in HANDLES}
    return {"shape": shape, "gpu": torch.cuda.get_device_name(), "scenes": scenes}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=full_size.SHAPES, default="qwen3-8b")
    parser.add_argument("--turns", type=int, default=8, help=f"of {SYNCS_A_TURN} syncs, for each build")
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()
    os.environ.update(
        VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", NCCL_SOCKET_IFNAME="lo", TORCHDYNAMO_DISABLE="1"
    )
    with tempfile.TemporaryDirectory() as scratch:
        publish(measure(arguments.shape, Path(scratch), arguments.turns), arguments.out)
