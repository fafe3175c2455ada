"""Stand-ins that let the CUDA build of vLLM run on a CPU: torch code for the operators that it has only compiled.

The engine, scheduler, executors, models, loaders, FP8 methods and their post-processing stay vLLM's own.
The kernels here read the live weights and scales through the same attributes as the Triton ones.
"""

import os
import tempfile
import uuid
from unittest import mock

import torch
from torch.nn import functional

from tests.support import oracle

_NAMES_BEFORE_036 = {
    "TritonFp8BlockLinearKernel": "TritonFp8BlockScaledMMKernel",
    "CutlassFp8LinearKernel": "CutlassFP8ScaledMMLinearKernel",
}


def install():
    os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_CPU_OMP_THREADS_BIND="nobind", TORCHDYNAMO_DISABLE="1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    # Where the processor has these, vLLM would repack weights with compiled operators.
    torch.cpu._is_avx512_bf16_supported = torch.cpu._is_amx_tile_supported = lambda: False
    if _release() < (0, 30):
        _platform_before_030()
    _platform()
    operators = torch.ops._C
    operators.init_cpu_memory_env = operators.silu_and_mul = _nothing
    torch.accelerator.synchronize = torch.accelerator.empty_cache = torch.accelerator.empty_host_cache = _nothing
    _attention()
    _first_model_runner(operators)
    _second_model_runner(operators)
    _fp8_kernels()
    _models()


def _release():
    import vllm

    return vllm.__version_tuple__[:2]


def is_024():
    return _release() == (0, 24)


def linear_kernel(name):
    """The class that vLLM 0.36 has under this name."""
    from vllm.model_executor.kernels import linear

    return getattr(linear, name, None) or getattr(linear, _NAMES_BEFORE_036[name])


def _nothing(*_, **__):
    return None


def _platform_before_030():
    import vllm.platforms
    from vllm.platforms.cpu import CpuPlatform
    from vllm.utils import network_utils, platform_utils, torch_utils

    vllm.platforms._current_platform = CpuPlatform()
    torch_utils.PIN_MEMORY = False
    platform_utils.is_pin_memory_available.cache_clear()
    # Its TCP rendezvous would listen on every interface.
    network_utils.get_distributed_init_method = lambda *_: f"file://{tempfile.gettempdir()}/vllm-{uuid.uuid4().hex}"
    network_utils.get_open_port = lambda: 0
    from vllm.v1.worker.workspace import init_workspace_manager

    init_workspace_manager(torch.device("cpu"))


def _platform():
    from vllm.platforms.cpu import CpuPlatform
    from vllm.utils import system_utils
    from vllm.v1.worker import cpu_worker

    cpu_worker.get_worker_memory_nodes = lambda _: [0]  # it wants a NUMA node for each data-parallel replica
    configure = CpuPlatform.check_and_update_config

    def configure_without_triton(config):
        with mock.patch("vllm.triton_utils.HAS_TRITON", True):
            configure(config)

    # Workers must inherit the stand-ins.
    system_utils._maybe_force_spawn = lambda: os.environ.update(VLLM_WORKER_MULTIPROC_METHOD="fork")
    CpuPlatform.check_and_update_config = staticmethod(configure_without_triton)
    CpuPlatform.uses_standalone_cpu_model_runner = staticmethod(lambda: True)


def _attention():
    from vllm.v1.attention.backends.cpu_attn import ops

    def store(keys, values, key_cache, value_cache, slots, *_, **__):
        page_size = key_cache.shape[2]
        for token, slot in enumerate(slots.tolist()):
            if slot >= 0:
                key_cache[slot // page_size, :, slot % page_size] = keys[token]
                value_cache[slot // page_size, :, slot % page_size] = values[token]

    def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_):
        bounds = query_start_loc.tolist()
        for pages, length, start, stop in zip(block_table, seq_lens.tolist(), bounds, bounds[1:], strict=False):
            keys, values = (
                torch.cat([*cache[pages.long()]], 1)[:, :length].float() for cache in (key_cache, value_cache)
            )
            visible = torch.arange(length) <= torch.arange(length - (stop - start), length)[:, None]
            queries = query[start:stop].float().movedim(0, 1)
            mixed = functional.scaled_dot_product_attention(
                queries, keys, values, visible, scale=scale, enable_gqa=True
            )
            output[start:stop] = mixed.movedim(0, 1)

    ops.cpu_attn_reshape_and_cache, ops.cpu_attention_with_kv_cache = store, attend
    ops.cpu_attn_get_scheduler_metadata = _nothing


def _requests(states, bounds):
    """For each request of a batch: its position there, its row in the runner's tables, and its tokens' slice."""
    return [(at, int(row), slice(int(bounds[at]), int(bounds[at + 1]))) for at, row in enumerate(states)]


def _map_slots(pages, slots, states, bounds, positions, page_size, *_):
    slots[:] = -1
    for _, row, tokens in _requests(states, bounds):
        slots[tokens] = pages[row][positions[tokens] // page_size].long() * page_size + positions[tokens] % page_size


def _first_model_runner(operators):
    """The operators with which vLLM's older model runner, as in 0.24, lays out a batch and samples."""

    def map_slots(bounds, positions, pages, slots, page_size):
        _map_slots(pages, slots, range(len(bounds) - 1), bounds, positions, page_size)

    operators.compute_slot_mapping_kernel_impl = map_slots
    operators.greedy_argmax = lambda logits: logits.argmax(-1)


def _second_model_runner(operators):
    """The same for its newer model runner, as in 0.35."""

    def gather_pages(pages, batch_pages, states, *_):
        for at, row in enumerate(states.tolist()):
            batch_pages[at] = pages[row]

    def prompt_inputs(inputs, _, states, bounds, history, prompt_lengths, computed):
        for _, row, tokens in _requests(states, bounds):
            if (done := int(computed[row])) < prompt_lengths[row]:
                inputs[tokens] = history[row, done:][: tokens.stop - tokens.start]

    def number_positions(states, bounds, computed, positions, lengths):
        lengths[:] = 0
        for at, row, tokens in _requests(states, bounds):
            lengths[at] = computed[row] + tokens.stop - tokens.start
            positions[tokens] = torch.arange(int(computed[row]), int(lengths[at]))

    def sampled_inputs(inputs, states, latest, bounds, lengths, prompt_lengths, *_):
        requests = _requests(states, bounds)
        for at, row, tokens in requests:
            if lengths[at] > prompt_lengths[row]:
                inputs[tokens.stop - 1] = int(latest[row])
        return torch.tensor([tokens.stop - 1 for _, _, tokens in requests])

    def record_step(states, computed, latest, _, sampled, counts, __, bounds, history, totals):
        for at, row, tokens in _requests(states, bounds):
            computed[row] += tokens.stop - tokens.start
            if counts[at] > 0:
                history[row, totals[row]] = latest[row] = int(sampled[at, 0])
                totals[row] += 1

    def sample(logits, states, temperatures, *_):
        drawn = torch.multinomial(logits.float().softmax(-1).nan_to_num(1.0), 1).flatten()
        return drawn.where(temperatures[states.long()] > 0, logits.argmax(-1))

    operators.compute_slot_mapping_cpu = _map_slots
    operators.gather_block_table_cpu = gather_pages
    operators.prepare_prefill_inputs_cpu = prompt_inputs
    operators.prepare_pos_seq_lens_cpu = number_positions
    operators.combine_sampled_and_draft_tokens_cpu = sampled_inputs
    operators.post_update_cpu = record_step
    operators.gumbel_sample_cpu = sample


def _fp8_kernels():
    import vllm.platforms
    from vllm import _custom_ops
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
    from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
    from vllm.model_executor.layers.quantization import fp8

    class Linear(linear_kernel("TritonFp8BlockLinearKernel")):
        @classmethod
        def is_supported(cls, *_):
            return True, None

        def apply_block_scaled_mm(self, A, B, As, Bs):
            return functional.linear(A.float() * As.repeat_interleave(128, -1), oracle.dequantize(B, Bs))

    class Experts(TritonExperts):
        expects_unquantized_inputs = True

        def apply(self, output, hidden_states, w1, w2, topk_weights, topk_ids, expert_map, **_):
            chosen, total = topk_ids if expert_map is None else expert_map[topk_ids.long()], torch.zeros(output.shape)
            for expert, (first, second) in enumerate(zip(w1, w2, strict=True)):
                gate, up = functional.linear(
                    hidden_states.float(), oracle.dequantize(first, self.w1_scale[expert])
                ).chunk(2, 1)
                result = functional.linear(functional.silu(gate) * up, oracle.dequantize(second, self.w2_scale[expert]))
                total += result * topk_weights.where(chosen == expert, 0).sum(1)[:, None]
            output[:] = total

    def route(weights, chosen, _, logits, renormalize, *__, **___):
        best = logits.float().softmax(1).topk(chosen.shape[1])
        weights[:], chosen[:] = best.values / (best.values.sum(1, keepdim=True) if renormalize else 1), best.indices

    linear._POSSIBLE_FP8_BLOCK_KERNELS[vllm.platforms.PlatformEnum.CPU] = [Linear]
    fp8.select_fp8_moe_backend = lambda **_: (Fp8MoeBackend.TRITON, Experts)
    _custom_ops.topk_softmax = route


def _models():
    """Registering the classes spares each engine a slow subprocess that inspects them."""
    from vllm import ModelRegistry
    from vllm.model_executor.models import deepseek_v2, glm4_moe, llama, qwen3, qwen3_moe, qwen3_next

    for kind in (
        llama.LlamaForCausalLM,
        qwen3.Qwen3ForCausalLM,
        qwen3_moe.Qwen3MoeForCausalLM,
        qwen3_next.Qwen3NextForCausalLM,
        glm4_moe.Glm4MoeForCausalLM,
        deepseek_v2.DeepseekV3ForCausalLM,
    ):
        ModelRegistry.register_model(kind.__name__, kind)


def skip_forward_passes():
    """For models that are only loaded: no warm-up, and any attention back end."""
    from vllm.v1.worker.cpu_worker import CPUWorker

    original = CPUWorker.compile_or_warm_up_model

    def without_running(worker):
        with mock.patch.object(worker.model_runner, "warming_up_model", create=True):
            return original(worker)

    CPUWorker.compile_or_warm_up_model = without_running
    if is_024():  # it also warms up to measure its memory
        from vllm.v1.worker.cpu_model_runner import CPUModelRunner

        CPUModelRunner.warming_up_model = _nothing


def use_moe_backend(name):
    """That back end's real post-processing. What it then computes is wrong."""
    from vllm.model_executor.layers.fused_moe.experts.flashinfer_cutlass_moe import FlashInferExperts
    from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
    from vllm.model_executor.layers.quantization import fp8

    experts = fp8.select_fp8_moe_backend()[1]
    if hasattr(FlashInferExperts, "prepare_fp8_weights"):
        experts.prepare_fp8_weights = staticmethod(FlashInferExperts.prepare_fp8_weights)
    fp8.select_fp8_moe_backend = lambda **_: (Fp8MoeBackend[name], experts)
