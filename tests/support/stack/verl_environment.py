"""The environment of verl's runs, in a module that needs no Ray."""

import os
import subprocess
import sys

from tests.support.snippets import ROOT

ON_A_CPU = {"VERL_USE_EXTERNAL_MODULES": "tests.support.stack.verl_on_cpu", "VERL_ENGINE_DEVICE": "cuda"}
PATIENT_RAY = {"RAY_worker_register_timeout_seconds": "300", "RAY_raylet_start_wait_time_s": "200"}


def with_verl(*arguments, ahead=(), **more):
    """Run Python with verl's pins on the path, behind the checkout: verl's wheel has a package called `tests`."""
    from tests.support.stack import ray_cluster

    environment = os.environ | ray_cluster.ENVIRONMENT | PATIENT_RAY | more
    environment |= {"PYTHONPATH": os.pathsep.join([str(ROOT), *ahead, os.environ["FP8SYNC_VERL"]])}
    environment |= {"HF_HUB_OFFLINE": "1", "TORCHDYNAMO_DISABLE": "1", "OMP_NUM_THREADS": "1"}
    del environment["CUDA_VISIBLE_DEVICES"]
    command = [*ray_cluster.loopback_only(), sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, env=environment, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=560
    )
    assert done.returncode == 0, done.stdout[-20000:]
    return done.stdout
