"""Runs the Ray example on loopback, with engines that have the CPU stand-ins."""

import sys

import ray

from examples import ray_actors


class CpuEngine(ray_actors.Engine):
    def __init__(self, model, quantization):
        from tests.stack import cpu_vllm
        from tests.stack.engines import InProcess

        cpu_vllm.install()
        self.llm = InProcess(model, quantization, scheduler_cls=None).llm


if __name__ == "__main__":
    ray.init("local", _node_ip_address="127.0.0.1", include_dashboard=False, object_store_memory=100 << 20, num_cpus=1)
    print("ANSWERS", ray_actors.run(sys.argv[1], CpuEngine))
