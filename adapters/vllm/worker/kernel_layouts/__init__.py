"""How vLLM's kernels keep their weights."""

from fp8sync.adapters.vllm.worker.kernel_layouts.arrangements import SAFE_FLAGS, Arrangement, arrangement, kernel_name
from fp8sync.adapters.vllm.worker.kernel_layouts.base import KernelLayout
from fp8sync.adapters.vllm.worker.kernel_layouts.marlin import Marlin
from fp8sync.adapters.vllm.worker.kernel_layouts.swizzled import Swizzled

LAYOUTS: list[type[KernelLayout]] = [Marlin, Swizzled]
"""The first that matches a layer is used."""

__all__ = ["LAYOUTS", "SAFE_FLAGS", "Arrangement", "KernelLayout", "arrangement", "kernel_name"]
