"""The ways in which known kernels keep their weights. An engine's table says which kernel has which."""

from fp8sync.adapters.serving.kernel_layouts.base import KernelLayout
from fp8sync.adapters.serving.kernel_layouts.marlin import Marlin
from fp8sync.adapters.serving.kernel_layouts.swizzled import Swizzled, SwizzledTransposed

__all__ = ["KernelLayout", "Marlin", "Swizzled", "SwizzledTransposed"]
