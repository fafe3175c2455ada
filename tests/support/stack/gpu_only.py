"""Stand-ins that let vLLM build, though not run, what needs a GPU or files that a tiny model lacks."""

import contextlib
import functools
import os
from unittest import mock

import torch

from tests.support.stack import cpu_vllm


@functools.cache
def install():
    """Call it after `cpu_vllm.install()`, in a process whose engine only loads weights."""
    if not cpu_vllm.is_024():  # it has no MLA for the CPU
        _sparse_attention()
        _linear_attention()
    os.environ["VLLM_KIMI_K3_GEMM_AR"] = "0"  # a kernel in the CuTe DSL
    _unquantized_experts()
    _experts_without_a_gate()
    _compiled_activations()
    _towers_without_a_processor()


def deepseek_v4_for_nvidia():
    """The class that users run. vLLM has another one for CPUs."""
    from vllm.models.deepseek_v4.nvidia import flashmla, model

    flashmla.compute_fp8_einsum_recipe = lambda: ((1, 128, 128), False)  # as on Hopper
    torch.cuda.Stream = torch.cuda.Event = mock.Mock
    return model.DeepseekV4ForCausalLM


def _sparse_attention():
    """The dense back end takes the place of the sparse one. The indexer's layers stay vLLM's own."""
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.attention.backends.mla.cpu_mla import CPUMLABackend, CPUMLAImpl
    from vllm.v1.worker import utils

    select = CpuPlatform.get_attn_backend_cls

    def select_dense(selected_backend, attn_selector_config, **more):
        dense = attn_selector_config._replace(use_sparse=False, kv_cache_dtype="auto")
        return select(selected_backend, dense, **more)

    CpuPlatform.get_attn_backend_cls = staticmethod(select_dense)
    CPUMLAImpl.is_sparse = True
    CPUMLABackend.supports_block_size = staticmethod(lambda *_: True)
    utils.select_common_block_size = lambda page_size, *_, **__: page_size


def _linear_attention():
    """GLM-5.3-Flash prepares its batches with Triton. The CPU's usual way takes its place."""
    from vllm.v1.worker.cpu import model_states

    resolve = model_states.resolve_model_state_cls
    # A container has the model's layers, but not its way of preparing batches.
    model_states.resolve_model_state_cls = lambda config, model: resolve(config, torch.nn.Sequential(model))


def _unquantized_experts():
    """Triton's back end, as on a GPU. The CPU's own repacks the weights with a compiled operator."""
    from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as method
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts

    method.select_unquantized_moe_backend = lambda *_, **__: (method.UnquantizedMoeBackend.TRITON, TritonExperts)


def _experts_without_a_gate():
    from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

    validate = FusedMoEConfig.__post_init__

    def validate_for_any_platform(config):
        with contextlib.suppress(NotImplementedError):
            validate(config)

    FusedMoEConfig.__post_init__ = validate_for_any_platform


def _compiled_activations():
    """Their layers look the operators up when they are built."""
    for name in ("gelu_new", "gelu_fast", "gelu_quick", "gelu_and_mul", "gelu_tanh_and_mul"):
        setattr(torch.ops._C, name, None)


def _towers_without_a_processor():
    """The engine builds its towers, but takes no images, for which it would need a tokenizer and a processor."""
    from vllm.config import ModelConfig
    from vllm.multimodal import MULTIMODAL_REGISTRY

    ModelConfig._supports_multimodal_inputs = lambda _: False
    if cpu_vllm.is_024():
        MULTIMODAL_REGISTRY.supports_multimodal_inputs = lambda _: False
