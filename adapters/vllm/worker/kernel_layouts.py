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
    "Fp8BlockScaledMMLinearKernel",
    "CutlassFp8BlockScaledMMKernel",
    "DeepGemmFp8BlockScaledMMKernel",
    "FlashInferFp8DeepGEMMDynamicBlockScaledKernel",
}
_PLAIN_EXPERTS = {"TRITON", "BATCHED_TRITON", "DEEPGEMM", "BATCHED_DEEPGEMM"}
_UNQUANTIZED = {"UnquantizedLinearMethod", "UnquantizedEmbeddingMethod", "Fp8KVCacheMethod", "NoneType"}
SAFE_FLAGS = "--linear-backend cutlass --moe-backend triton"


class Arrangement(enum.Enum):
    PLAIN = enum.auto()
    SWAPPED = enum.auto()  # the gate and up halves of each expert trade places
    OPAQUE = enum.auto()


def kernel_name(module: Any) -> str:
    method = getattr(module, "quant_method", None)
    backend = getattr(method, "fp8_backend", None) or getattr(method, "unquantized_backend", None)
    return backend.name if backend else type(getattr(method, "fp8_linear", method)).__name__


def arrangement(target: Target) -> Arrangement:
    """Raises for a layer that no path can fill."""
    method: Any = getattr(target.module, "quant_method", None)
    kind = type(method).__name__
    if kind in ("Fp8LinearMethod", "Fp8MoEMethod"):
        _require_blockwise(target, method)
    elif kind not in (*_UNQUANTIZED, "UnquantizedFusedMoEMethod"):
        raise RefusedError(
            f"the engine quantizes {target.module_name} with {kind}: "
            "start it with the quantization_config that `fp8sync config` prints"
        )
    live, twin = target.live, target.twin
    if live is None or (live.shape, live.dtype, live.stride()) != (twin.shape, twin.dtype, twin.stride()):
        return Arrangement.OPAQUE
    if kind == "Fp8LinearMethod":
        classes = type(method.fp8_linear).__mro__
        owner = next(each for each in classes if "process_weights_after_loading" in vars(each))
        return Arrangement.PLAIN if owner.__name__ in _PLAIN_LINEAR else Arrangement.OPAQUE
    if kind.endswith("MoEMethod"):
        if kernel_name(target.module) == "FLASHINFER_CUTLASS" and target.module.moe_config.is_act_and_mul:
            return Arrangement.SWAPPED if target.key.startswith("w13") else Arrangement.PLAIN
        return Arrangement.PLAIN if kernel_name(target.module) in _PLAIN_EXPERTS else Arrangement.OPAQUE
    return Arrangement.PLAIN


def _require_blockwise(target: Target, method: Any) -> None:
    if ROUTER.search(target.module_name):
        raise RefusedError(
            f"the engine holds the MoE router {target.module_name} in FP8: add each router to ignored_layers "
            "in its quantization_config, as `fp8sync config` does"
        )
    block = method.quant_config.weight_block_size
    if list(block or ()) != [BLOCK, BLOCK]:
        scheme = f"FP8 in {block[0]}x{block[1]} blocks" if block else "per-tensor FP8"
        raise RefusedError(f"{unsupported(f'in the engine, {target.name}', scheme)}: see `fp8sync config`")
