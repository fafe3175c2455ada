"""Starts Ray so that it contacts nothing beyond this machine. Run as a module, it runs the Ray example.

Every test or benchmark that needs Ray calls `start()`, in a process whose command begins with `loopback_only()`.
"""

import subprocess
import sys
from unittest import mock

import ray

from examples import ray_actors

NEW_NAMESPACE = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
ENVIRONMENT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}  # the first means loopback


def loopback_only():
    """The prefix that runs a command in a network namespace of its own. Empty where the machine allows none."""
    allowed = subprocess.run(["env", *NEW_NAMESPACE, "true"], capture_output=True).returncode == 0
    return NEW_NAMESPACE if allowed else []


def start(num_cpus=1, **resources):
    """Start Ray without its dashboard process.

    That process asks the cloud providers' metadata addresses where it runs. It starts, and asks, even when
    the dashboard and the usage statistics are switched off.
    """
    with mock.patch("ray._private.node.Node.start_api_server"):
        ray.init(
            "local",
            _node_ip_address="127.0.0.1",
            include_dashboard=False,
            object_store_memory=100 << 20,
            num_cpus=num_cpus,
            _system_config={"enable_worker_prestart": False, "prestart_worker_first_driver": False},
            **resources,
        )


class CpuEngine(ray_actors.Engine):
    def __init__(self, model, quantization):
        from tests.support.stack import cpu_vllm
        from tests.support.stack.engines import InProcess

        cpu_vllm.install()
        self.llm = InProcess(model, quantization).llm


if __name__ == "__main__":
    start()
    print("PROCESSES", sorted(ray._private.worker._global_node.all_processes))
    print("ANSWERS", ray_actors.run(sys.argv[1], CpuEngine))
