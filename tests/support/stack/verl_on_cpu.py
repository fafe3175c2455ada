"""Lets verl run on a CPU. Each of its processes imports this, through VERL_USE_EXTERNAL_MODULES."""

import importlib.util
import os
from unittest import mock

import torch
from verl.plugin.platform import platform_manager
from verl.plugin.platform.platform_cuda import PlatformCUDA

IN_SERVER = "FP8SYNC_TEST_VERL_SERVER"


class _NoDevice:
    """What verl asks of `torch.cuda`: it has no memory to count, and nothing to wait for."""

    def current_device(self):
        return "cpu"

    def device_count(self):
        return 1

    def get_device_name(self, *_):
        return "CPU"

    def mem_get_info(self, *_):
        return 1, 1

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *_, **__: 0


class CpuPlatform(PlatformCUDA):
    device_name = "cpu"
    device_module = _NoDevice()
    current_device = device_module.current_device
    set_device = synchronize = empty_cache = set_allocator_settings = device_module.nothing

    def communication_backend_name(self):
        return "gloo"

    def rollout_env_vars(self):
        return {IN_SERVER: "1"}


def _use_gloo():
    """verl names a back end for the CPU and one for the device, which here are the same."""
    start = torch.distributed.init_process_group
    torch.distributed.init_process_group = lambda backend=None, **keywords: start("gloo", **keywords)


def _prepare_server():
    from tests.support.stack import cpu_formats, cpu_vllm
    from tests.support.stack.inspection import Inspector

    cpu_vllm.install()
    if os.environ.get("ALL_FORMATS"):
        cpu_formats.install()
    from verl.workers.rollout.vllm_rollout.utils import vLLMColocateWorkerExtension as Extension

    Extension.inspect_save = Inspector.inspect_save
    Extension.inspect_save_bits = Inspector.inspect_save_bits
    Extension.inspect_poison = Inspector.inspect_poison


def allow_megatron(_worker):
    """Its modules, mappings and verl's engine around them are real. There is no DDP buffer and no optimizer."""
    from verl.utils import megatron_utils

    from tests.support.stack import trainer

    trainer.pretend_gpu()
    mock.patch("megatron.core.tensor_parallel.model_parallel_cuda_manual_seed").start()
    make = megatron_utils.make_megatron_module

    def make_on_the_cpu(*, provider, **keywords):
        provider.use_cpu_initialization = True
        provider.perform_initialization = provider.gradient_accumulation_fusion = False
        provider.attention_backend = type(provider.attention_backend).unfused
        with mock.patch("torch.cuda.is_available", lambda: True), mock.patch("torch.cuda._lazy_init"):
            with trainer.CudaMeansCpu():
                return make(provider=provider, **keywords)

    megatron_utils.make_megatron_module = make_on_the_cpu


platform_manager.set_platform(CpuPlatform())
_use_gloo()
mock.patch("torch.distributed.fsdp._init_utils._check_module_states_for_sync_module_states").start()  # it wants a GPU
if importlib.util.find_spec("sglang"):
    importlib.import_module(f"tests.support.stack.{'cpu_sglang' if os.environ.get(IN_SERVER) else 'absent_kernels'}")
elif os.environ.get(IN_SERVER):
    _prepare_server()
