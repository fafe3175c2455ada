"""What each vLLM kernel does to its weights after loading. Shapes do not tell: some swap or requantize in place."""

import enum
from typing import Any

from fp8sync.adapters.models.quantization import ROUTER
from fp8sync.adapters.schemes import unsupported
from fp8sync.adapters.vllm.worker.twins import Target
from fp8sync.bridge.errors import RefusedError
from fp8sync.bridge.formats import BLOCK

# By the class that defines the post-processing. DeepGEMM's only re-encodes the values; on Hopper its kernel reads
# any FP32 scales, and elsewhere it packs them into another type, which `arrangement` sees.
_PLAIN_LINEAR = {
    "Fp8BlockLinearKernel",
    "DeepGemmFp8BlockLinearKernel",
    "FlashInferFp8DeepGemmDynamicBlockLinearKernel",
    "FlashInferTrtllmFp8BlockLinearKernel",
    # Before vLLM 0.36.
    "Fp8BlockScaledMMLinearKernel",
    "CutlassFp8BlockScaledMMKernel",
    "DeepGemmFp8BlockScaledMMKernel",
    "FlashInferFp8DeepGEMMDynamicBlockScaledKernel",
}
_PLAIN_EXPERTS = {"TRITON", "BATCHED_TRITON", "DEEPGEMM", "BATCHED_DEEPGEMM"}
_UNQUANTIZED = {"UnquantizedLinearMethod", "UnquantizedEmbeddingMethod", "UnquantizedFusedMoEMethod", "NoneType"}
_KV_CACHE = {"Fp8KVCacheMethod", "ModelOptKVCacheMethod", "CompressedTensorsKVCacheMethod", "QuarkKVCacheMethod"}
_HAVE_SCHEMES = ("CompressedTensorsLinear", "QuarkLinear")
SAFE_FLAGS = "--linear-backend cutlass --moe-backend triton"


class Arrangement(enum.Enum):
    """How a kernel keeps a parameter, compared with how the loader wrote it."""

    PLAIN = enum.auto()  # unchanged
    SWAPPED = enum.auto()  # the gate and up halves of each expert trade places
    OPAQUE = enum.auto()  # in a way that is not known, so only vLLM's own reload can fill it


def kernel_name(module: Any) -> str:
    """The name of the kernel that runs `module`: the back end of experts, or the class of any other."""
    method = getattr(module, "quant_method", None)
    backend = getattr(method, "fp8_backend", None) or getattr(method, "unquantized_backend", None)
    if backend:
        return backend.name
    kernel = getattr(method, "fp8_linear", method)
    return type(kernel).__name__


def arrangement(target: Target) -> Arrangement:
    """How the kernel keeps the parameter of `target`. Raises for a layer that no path can fill."""
    method: Any = getattr(target.module, "quant_method", None)
    kind = type(method).__name__
    if kind in ("Fp8LinearMethod", "Fp8MoEMethod"):
        _require_blockwise(target, method)
    elif kind not in _UNQUANTIZED | _KV_CACHE:
        kind = type(getattr(target.module, "scheme", method) if kind.startswith(_HAVE_SCHEMES) else method).__name__
        raise RefusedError(
            f"the engine quantizes {target.module_name} with {kind}: "
            "start it with the quantization_config that `fp8sync config` prints"
        )
    if not _has_its_loaded_form(target):
        return Arrangement.OPAQUE
    if kind == "Fp8LinearMethod":
        return _linear_arrangement(method.fp8_linear)
    if kind.endswith("MoEMethod"):
        return _experts_arrangement(target)
    return Arrangement.PLAIN


def _has_its_loaded_form(target: Target) -> bool:
    """Whether the live parameter still has the shape, type and strides that the loader gave it."""
    live = target.live
    twin = target.twin
    return live is not None and live.shape == twin.shape and live.dtype == twin.dtype and live.stride() == twin.stride()


def _linear_arrangement(kernel: Any) -> Arrangement:
    post_processor = next(each for each in type(kernel).__mro__ if "process_weights_after_loading" in vars(each))
    return Arrangement.PLAIN if post_processor.__name__ in _PLAIN_LINEAR else Arrangement.OPAQUE


def _experts_arrangement(target: Target) -> Arrangement:
    kernel = kernel_name(target.module)
    if kernel == "FLASHINFER_CUTLASS" and target.module.moe_config.is_act_and_mul:
        return Arrangement.SWAPPED if target.key.startswith("w13") else Arrangement.PLAIN
    return Arrangement.PLAIN if kernel in _PLAIN_EXPERTS else Arrangement.OPAQUE


def require_no_router(quantized_module: str) -> None:
    if ROUTER.search(quantized_module):
        raise RefusedError(
            f"the engine holds the MoE router {quantized_module} in FP8 or FP4: add each router to ignored_layers, "
            "or what its quantization_config calls that list, as `fp8sync config` does"
        )


def _require_blockwise(target: Target, method: Any) -> None:
    """Raise for an FP8 layer that is a router, or whose blocks have another size."""
    require_no_router(target.module_name)
    block = method.quant_config.weight_block_size
    if list(block or ()) != [BLOCK, BLOCK]:
        scheme = f"FP8 in {block[0]}x{block[1]} blocks" if block else "per-tensor FP8"
        reason = unsupported(f"in the engine, {target.name}", scheme)
        raise RefusedError(f"{reason}: see `fp8sync config`")
