"""The table of vLLM's quantization methods and kernels. A kernel that it lacks is still filled, by trial."""

from typing import Any

import torch

from fp8sync.adapters.models.quantization import ROUTER
from fp8sync.adapters.schemes import unsupported
from fp8sync.adapters.serving.kernel_layouts import KernelLayout, Marlin, Swizzled, SwizzledTransposed
from fp8sync.adapters.serving.layers.regions import advice_on_cut
from fp8sync.adapters.serving.model import Kernel
from fp8sync.bridge.errors import RefusedError
from fp8sync.bridge.formats import BLOCK

# The methods and schemes that load plain values and scales. Others may, say, expect weights that are rotated.
_QUANTIZED = {
    *("Fp8LinearMethod", "Fp8MoEMethod", "Mxfp4MoEMethod", "PackedMxfp4MoEMethod", "GptOssMxfp4MoEMethod"),
    *("ModelOptLinearMethod", "ModelOptFp8MoEMethod", "ModelOptMxFp8FusedMoE", "ModelOptNvFp4FusedMoE"),
    *(f"ModelOpt{name}LinearMethod" for name in ("Fp8", "Fp8PcPt", "NvFp4", "NvFp4W4A16")),  # in vLLM 0.24
    *(f"CompressedTensors{name}" for name in ("W8A8Fp8", "W8A16Fp8", "W8A8Mxfp8", "W4A4Fp4", "W4A4Mxfp4")),
    *(f"CompressedTensors{name}MoEMethod" for name in ("W8A8Fp8", "W8A8Mxfp8", "W4A4Nvfp4", "W4A4Mxfp4")),
    *(f"Quark{name}" for name in ("W8A8Fp8", "NVFP4", "OCP_MX")),
    *(f"Quark{name}MoEMethod" for name in ("W8A8Fp8", "W8A8Mxfp8", "Nvfp4", "OCP_MX_")),
}
_HAVE_SCHEMES = ("CompressedTensorsLinearMethod", "QuarkLinearMethod")
_KERNELS = ("kernel", "fp8_linear", "linear_kernel", "ocp_mx_linear")  # where linear methods keep theirs
_PLAIN = {"UnquantizedLinearMethod", "UnquantizedEmbeddingMethod"}
_UNQUANTIZED = {*_PLAIN, "UnquantizedFusedMoEMethod"}
_NO_LAYERS = {"NoneType", *(f"{name}KVCacheMethod" for name in ("Fp8", "ModelOpt", "CompressedTensors", "Quark"))}
# The methods and schemes whose post-processing is their kernel's, and a layout's `global_scales`.
_LINEAR_METHODS = {
    "ModelOptLinearMethod",
    "ModelOptNvFp4LinearMethod",  # in vLLM 0.24, as is the next
    "ModelOptNvFp4W4A16LinearMethod",
    "CompressedTensorsW4A4Fp4",
    "CompressedTensorsW4A4Mxfp4",
    "CompressedTensorsW8A8Mxfp8",
    "QuarkNVFP4",
    "QuarkOCP_MX",
}
# By the class that defines a linear kernel's post-processing: the name of its format, and its layout.
LINEAR_LAYOUTS: dict[str, tuple[str, type[KernelLayout]]] = {
    "MarlinMxfp8LinearKernel": ("mxfp8", Marlin),
    "MarlinNvFp4LinearKernel": ("nvfp4", Marlin),
    "MarlinMxFp4LinearKernel": ("mxfp4", Marlin),
    "FlashInferCutlassMxfp8LinearKernel": ("mxfp8", Swizzled),
    "FlashInferCutedslMxfp8LinearKernel": ("mxfp8", SwizzledTransposed),
    "CutlassNvFp4LinearKernel": ("nvfp4", Swizzled),
    **{f"FlashInfer{name}NvFp4LinearKernel": ("nvfp4", Swizzled) for name in ("Cutlass", "CuteDsl", "Cudnn", "B12x")},
    "FlashInferMxFp4LinearKernel": ("mxfp4", Swizzled),
}
# By the name of the format: the methods that give their experts Marlin's layout, if they run on Marlin.
MARLIN_EXPERTS = {
    "mxfp8": {"ModelOptMxFp8FusedMoE", "CompressedTensorsW8A8Mxfp8MoEMethod", "QuarkW8A8Mxfp8MoEMethod"},
    "nvfp4": {"ModelOptNvFp4FusedMoE", "CompressedTensorsW4A4Nvfp4MoEMethod", "QuarkNvfp4MoEMethod"},
    "mxfp4": {
        "Mxfp4MoEMethod",
        "PackedMxfp4MoEMethod",
        "GptOssMxfp4MoEMethod",
        "CompressedTensorsW4A4Mxfp4MoEMethod",
        "QuarkOCP_MX_MoEMethod",
    },
}


def kernel_of(name: str, module: Any, *, is_gpt_oss: bool = False) -> Kernel | None:
    """As `EngineModel.kernel_of`."""
    method = method_of(module)
    kind = type(method).__name__
    if kind in _NO_LAYERS:
        return None
    if "process_weights_after_loading" in vars(method):  # on a copy of the layer, it would still change the live one
        raise RefusedError(f"the model has replaced the post-processing of {name}, which a sync cannot repeat")
    if kind in _QUANTIZED:
        _require_supported(name, module, method)
    elif kind not in _UNQUANTIZED:
        if not module._parameters:
            return None
        raise RefusedError(
            f"the engine quantizes {name} with {kind}: "
            "start it with the quantization_config that `fp8sync config` prints"
        )
    kernel = next(filter(None, (getattr(method, key, None) for key in _KERNELS)), method)
    return Kernel(
        name=(getattr(method, "experts_cls", None) or type(kernel)).__name__,
        method=type(method),
        is_quantized=kind in _QUANTIZED,
        is_plain=kind in _PLAIN,
        layouts=_layouts(module),
        is_calibrated=not (_is_weight_only(method) or getattr(method, "per_token_activation", False)),
        padding_scale_byte=1 if kind.startswith("Quark") else 0,
        stack_scale_suffix="_scales" if type(module).__name__ == "GptOssRoutedExperts" else None,
        flips_stacks=is_gpt_oss,  # unquantized, they are [experts, in, out]; packed, [experts, out, in]
    )


def method_of(module: Any) -> Any:
    """The object that makes a layer's parameters, and post-processes them."""
    method = getattr(module, "quant_method", None)
    return module.scheme if type(method).__name__ in _HAVE_SCHEMES else method


def is_vllms_own_blockwise(module: Any) -> bool:
    """Whether a layer is in blockwise FP8 under the names of DeepSeek's checkpoints."""
    method = method_of(module)
    return type(method).__name__ in ("Fp8LinearMethod", "Fp8MoEMethod") and bool(method.block_quant)


def _require_supported(name: str, module: Any, method: Any) -> None:
    if ROUTER.search(name):
        raise RefusedError(
            f"the engine holds the MoE router {name} in FP8 or FP4: add each router to ignored_layers, "
            "or what its quantization_config calls that list, as `fp8sync config` does"
        )
    block = method.quant_config.weight_block_size if type(method).__name__.startswith("Fp8") else None
    if block and list(block) != [BLOCK, BLOCK]:
        reason = unsupported(f"in the engine, {name}", f"FP8 in {block[0]}x{block[1]} blocks")
        raise RefusedError(f"{reason}: see `fp8sync config`")
    experts = getattr(module, "moe_config", None)
    if block and experts and module.intermediate_size_per_partition % BLOCK:  # vLLM then takes smaller blocks
        raise RefusedError(
            f"the engine cuts the experts of {name} inside a {BLOCK}x{BLOCK} block. "
            + advice_on_cut(experts.intermediate_size, BLOCK, is_sharded=experts.tp_size > 1, has_experts=True)
        )


def _layouts(module: Any) -> dict[str, type[KernelLayout]]:
    method = module.quant_method
    found: dict[str, type[KernelLayout]] = {}
    if any(
        each.__name__ == "MarlinExpertsBase" for each in getattr(getattr(method, "experts_cls", None), "__mro__", ())
    ):
        found = {format: Marlin for format, methods in MARLIN_EXPERTS.items() if _post_processor(method) in methods}
    elif _linear_kernel(module) in LINEAR_LAYOUTS:
        found = dict([LINEAR_LAYOUTS[_linear_kernel(module)]])
    # vLLM takes Marlin's scales through the model's type, and only BF16 holds them all.
    holds_all_scales = getattr(module, "params_dtype", None) == torch.bfloat16
    return {format: layout for format, layout in found.items() if holds_all_scales or layout is not Marlin}


def _post_processor(method_or_kernel: Any) -> str:
    """The name of the class that defines this object's post-processing, if any does."""
    classes = type(method_or_kernel).__mro__
    return next((each.__name__ for each in classes if "process_weights_after_loading" in vars(each)), "")


def _linear_kernel(module: Any) -> str:
    """The class that post-processes a linear layer's kernel, or nothing if vLLM does more than is known here."""
    method = getattr(module, "scheme", None) or module.quant_method
    keeps_more = getattr(module, "is_bmm", False) or getattr(module, "_retain_weight_for_gather", False)
    if keeps_more or _post_processor(method) not in _LINEAR_METHODS:
        return ""
    return _post_processor(getattr(method, "kernel", None) or getattr(method, "ocp_mx_linear", None))


def _is_weight_only(method: Any) -> bool:
    """Whether its kernel leaves the activations unquantized. Each kind of method records that in another way."""
    if hasattr(method, "use_a16"):
        return bool(method.use_a16)
    if hasattr(method, "nvfp4_backend"):  # in vLLM 0.24, compressed-tensors' experts remember only their kernel
        return bool(method.nvfp4_backend.name == "MARLIN")
    if hasattr(method, "spec"):
        return getattr(method.spec, "activation", True) is None
    return type(method).__name__ == "ModelOptNvFp4W4A16LinearMethod"
