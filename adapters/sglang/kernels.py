"""The table of SGLang's quantization methods. How each kernel is filled is found by trial."""

from typing import Any

import torch

from fp8sync.adapters.serving.kernel_layouts import Marlin
from fp8sync.adapters.serving.kernel_layouts.marlin_nvfp4 import Encoding
from fp8sync.adapters.serving.kernel_layouts.planewise import Matrix
from fp8sync.adapters.serving.model import Kernel
from fp8sync.bridge.errors import RefusedError

# The methods and schemes that load plain values and scales.
_FP8 = {"Fp8LinearMethod", "Fp8MoEMethod", *(f"CompressedTensorsW8A{name}" for name in ("8Fp8", "8Fp8MoE", "16Fp8"))}
_ON_MARLIN = {
    "CompressedTensorsW4A16Fp4": "nvfp4",
    "CompressedTensorsW4A16Nvfp4MoE": "nvfp4",
    "CompressedTensorsW4A16Mxfp4": "mxfp4",
    "CompressedTensorsW4A16Mxfp4MoE": "mxfp4",
}
_QUANTIZED = {*_FP8, *_ON_MARLIN, "CompressedTensorsW8A8MXFp8"}
_PLAIN = {"UnquantizedLinearMethod", "UnquantizedEmbeddingMethod"}
_UNQUANTIZED = {*_PLAIN, "UnquantizedFusedMoEMethod"}
_ADVICE = {"Mxfp4MoEMethod": "serve this model's experts in nvfp4 or FP8"}


class _Marlin(Marlin):
    """Marlin's layout in SGLang, which neither shuffles the bias nor stretches NVFP4's scales."""

    def rearranged(self, matrix: Matrix) -> list[str]:
        return [matrix.values, matrix.scales]

    def encoding_of(self, scales: torch.Tensor) -> Encoding:
        return Encoding.as_given(scales.device)

    def is_gated(self) -> bool:
        return bool(self.module.moe_runner_config.is_gated)


def kernel_of(name: str, module: Any) -> Kernel | None:
    """As `EngineModel.kernel_of`."""
    method = getattr(module, "scheme", None) or getattr(module, "quant_method", None)
    kind = type(method).__name__
    if method is None or kind.endswith("KVCacheMethod") or not module._parameters:
        return None
    if kind not in _QUANTIZED | _UNQUANTIZED:
        advice = _ADVICE.get(kind, "start it with `fp8sync serve --engine sglang`, or with SGLang's engine_settings")
        raise RefusedError(f"the engine quantizes {name} with {kind}, which fp8sync does not fill: {advice}")
    return Kernel(
        name=kind,
        method=type(method),
        is_quantized=kind in _QUANTIZED,
        is_plain=kind in _PLAIN,
        layouts={_ON_MARLIN[kind]: _Marlin} if kind in _ON_MARLIN else {},
        is_calibrated=kind not in _ON_MARLIN,
    )
