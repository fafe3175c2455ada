"""Stand-ins that let vLLM serve the formats besides blockwise FP8 on a CPU, with the kernels that Hopper gets.

Those are CUTLASS and Triton for FP8, and Marlin for the rest. Their classes and post-processing stay vLLM's own. Only
the arithmetic is replaced, by code that decodes the live tensors through the attributes that the real kernels read.
"""

import importlib

import torch
from torch.nn import functional

from tests.support import oracle_formats
from tests.support.stack import cpu_marlin, cpu_vllm

_METHODS = "vllm.model_executor.layers."
_COMPRESSED = "quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_"
_MODULES_THAT_SELECT = [
    "fused_moe.unquantized_fused_moe_method",
    *(f"quantization.{name}" for name in ("fp8", "modelopt", "mxfp4", "quark.quark_moe")),
    *(_COMPRESSED + name for name in ("w8a8_fp8", "w8a8_mxfp8", "w4a4_nvfp4", "w4a4_mxfp4")),
]


def install():
    """Call it after `cpu_vllm.install`, in the process that starts the engine."""
    from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
    from vllm.model_executor.layers.quantization.quark.quark import QuarkConfig

    cpu_marlin.install()
    for config in (CompressedTensorsConfig, QuarkConfig):  # they ask for the GPU's compute capability
        config._check_scheme_supported = lambda *_, **__: True
    _linear_kernels()
    _experts_kernels()


def _supported(*_):
    return True, None


def _linear_kernels():
    from vllm import _custom_ops
    from vllm.model_executor.kernels import linear
    from vllm.platforms import PlatformEnum

    def scaled_fp8_quant(values, scale, **_):
        return (values.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale

    def silu_and_mul_quant(result, values, scale):
        gate, up = values.float().chunk(2, -1)
        result.copy_(scaled_fp8_quant(functional.silu(gate) * up, scale)[0])

    def cutlass_scaled_mm(a, b, scale_a, scale_b, out_dtype, bias):
        product = (a.float() * scale_a.reshape(-1, 1)) @ (b.float() * scale_b.reshape(1, -1))
        return (product if bias is None else product + bias).to(out_dtype)

    def marlin(_, layer, x, bias=None):
        weight = marlin_weight(layer.weight, layer.weight_scale, getattr(layer, "weight_global_scale", None))
        product = functional.linear(x.float(), weight[:, : x.shape[-1]], marlin_bias(bias))
        return product[..., : layer.output_size_per_partition].to(x.dtype)

    _custom_ops.scaled_fp8_quant, _custom_ops.cutlass_scaled_mm = scaled_fp8_quant, cutlass_scaled_mm
    torch.ops._C.silu_and_mul_quant = silu_and_mul_quant
    for choices, kernel in (
        (linear._POSSIBLE_FP8_KERNELS, cpu_vllm.linear_kernel("CutlassFp8LinearKernel")),
        (linear._POSSIBLE_MXFP8_KERNELS, linear.MarlinMxfp8LinearKernel),
        (linear._POSSIBLE_NVFP4_KERNELS, linear.MarlinNvFp4LinearKernel),
        (linear._POSSIBLE_MXFP4_KERNELS, linear.MarlinMxFp4LinearKernel),
    ):
        choices[PlatformEnum.CPU] = [kernel]
        kernel.is_supported = classmethod(_supported)
        if kernel.__name__.startswith("Marlin"):
            kernel.apply_weights = marlin


def _experts_kernels():
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExperts
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
    from vllm.model_executor.layers.fused_moe.oracle import fp8, mxfp4, nvfp4, unquantized

    class Fp8Experts(TritonExperts):
        expects_unquantized_inputs = True

        def apply(self, w1, w2, **arguments):
            stacks = (w1, self.w1_scale), (w2, self.w2_scale)
            _mix([[_fp8_weight(*each) for each in zip(*stack, strict=True)] for stack in stacks], None, **arguments)

    class PlainExperts(TritonExperts):
        def apply(self, w1, w2, **arguments):
            _mix([w1.float(), w2.float()], None, **arguments)

    def marlin(self, w1, w2, **arguments):
        weights = []
        for values, scales, overall in ((w1, self.w1_scale, self.g1_alphas), (w2, self.w2_scale, self.g2_alphas)):
            overall = [None] * len(values) if overall is None else overall
            weights.append([marlin_weight(*each) for each in zip(values, scales, overall, strict=True)])
        biases = None if self.w1_bias is None else [marlin_bias(self.w1_bias), marlin_bias(self.w2_bias)]
        _mix(weights, biases, **arguments)

    MarlinExperts.apply = marlin
    MarlinExperts._supports_current_device = staticmethod(lambda: True)
    select_experts("unquantized", unquantized.UnquantizedMoeBackend.TRITON, PlainExperts)
    select_experts("fp8", fp8.Fp8MoeBackend.TRITON, Fp8Experts)
    select_experts("mxfp8", fp8.Fp8MoeBackend.MARLIN, MarlinExperts)
    select_experts("nvfp4", nvfp4.NvFp4MoeBackend.MARLIN, MarlinExperts)
    select_experts("mxfp4", mxfp4.Mxfp4MoeBackend.MARLIN, MarlinExperts)


def select_experts(format, backend, experts):
    """Have every quantization method choose this kernel for experts in `format`."""
    function = f"select_{format}_moe_backend"
    for name in _MODULES_THAT_SELECT:
        module = importlib.import_module(_METHODS + name)
        if hasattr(module, function):
            setattr(module, function, lambda *_, **__: (backend, experts))


def _mix(weights, biases, *, output, hidden_states, topk_weights, topk_ids, expert_map, activation, **_):
    chosen = topk_ids if expert_map is None else expert_map[topk_ids.long()]
    total = torch.zeros(output.shape)
    for expert, (first, second) in enumerate(zip(*weights, strict=True)):
        first_bias, second_bias = (bias[expert] for bias in biases) if biases else (None, None)
        both = functional.linear(hidden_states.float(), first, first_bias)
        if activation.name == "SWIGLUOAI":
            gate, up = both[:, ::2].clamp(max=7), both[:, 1::2].clamp(-7, 7)
            hidden = gate * (1.702 * gate).sigmoid() * (up + 1)
        else:
            gate, up = both.chunk(2, 1)
            hidden = functional.silu(gate) * up
        shares = topk_weights.where(chosen == expert, 0).sum(1)
        total += functional.linear(hidden, second, second_bias) * shares[:, None]
    output[:] = total


def _fp8_weight(values, scale):
    if scale.dim() == 2 and len(scale) < len(values):
        scale = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return values.float() * (scale if scale.dim() == 2 else scale.reshape(-1, 1))


def _unshuffled(tensor, order):
    return tensor.reshape(-1, len(order))[:, torch.tensor(order).argsort()].reshape(tensor.shape)


def marlin_bias(bias):
    from vllm.model_executor.layers.quantization.utils.marlin_utils import get_scale_perms

    return None if bias is None else _unshuffled(bias.float(), get_scale_perms()[1])


def marlin_weight(values, scales, overall):
    """One matrix, padding included, from the tensors that Marlin reads."""
    from vllm.model_executor.layers.quantization.utils.marlin_utils import get_scale_perms

    bits = values.numel() * 32 // (len(values) * 16 * scales.shape[1])
    codes = cpu_marlin.values_of(values, bits)
    if bits == 8:
        elements = codes.view(torch.float8_e4m3fn).float()
    else:
        elements = torch.from_numpy(oracle_formats.E2M1)[codes.long() % 8] * torch.where(codes < 8, 1, -1)
    scales = _unshuffled(_unshuffled(scales.view(torch.uint8), [0, 2, 1, 3]), get_scale_perms()[0]).T
    if overall is None:
        factors = 2.0 ** (scales.float() - 127)
    else:  # five bits of exponent and three of mantissa; the matrix's scale has BF16's bias in it
        factors = (scales.to(torch.int16) << 7).view(torch.half).float() * (overall.double() * 2.0**-126).float()
    return elements * factors.repeat_interleave(codes.shape[1] // factors.shape[1], 1)
