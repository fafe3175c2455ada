"""Ray actors, and vLLM's own weight sources."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from fp8sync.adapters.tensors import Shard, ShardSource, TensorSource
from fp8sync.bridge import InputError
from fp8sync.bridge.formats import BF16, Box, Region, TensorSpec
from tests.support import oracle
from tests.support.stack import tiny
from tests.support.stack.processes import alone


def test_a_trainer_and_two_engines_as_ray_actors(tmp_path):
    from tests.support.stack import ray_cluster

    tiny.write(tmp_path, "qwen3")
    path = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
    command = [*ray_cluster.loopback_only(), sys.executable, "-m", "tests.support.stack.ray_cluster", str(tmp_path)]
    environment = os.environ | ray_cluster.ENVIRONMENT | {"PYTHONPATH": path}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert "ANSWERS [42, 42]" in done.stdout, done.stdout + done.stderr
    (processes,) = re.findall("PROCESSES .*", done.stdout)
    assert "raylet" in processes and "dashboard" not in processes


def _weight_source():
    from vllm.distributed.weight_transfer import WeightSource

    from fp8sync.adapters.vllm.weight_source import Fp8WeightSource

    tensors = oracle.small_model(0)
    source = Fp8WeightSource(TensorSource(tensors))
    assert isinstance(source, WeightSource) and source.implements_iter_full()
    assert [(m.name, m.dtype, m.shape) for m in source.metadata] == [
        (n, t.dtype, t.shape) for n, t in source.iter_full()
    ]
    oracle.assert_same(dict(source.iter_full()), tensors)
    half = Shard(Region(TensorSpec("w", (2002, 96), BF16), Box(0, 0, 1001, 96)), tensors["embed.weight"])
    with pytest.raises(InputError, match="only a shard of w"):
        _ = Fp8WeightSource(ShardSource([half])).metadata


def test_the_export_is_a_weight_source():
    alone(_weight_source)
