"""The scalars that the engine derives from NVFP4's tensor scales and activation scales, whatever the kernel."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch


class GlobalScales(NamedTuple):
    """Those of a linear layer, or of one of the experts' two stacks."""

    loaded_key: str  # of the tensor scale, of which fused parts have one each
    live_key: str  # of the one that the kernel multiplies with
    derived: dict[str, torch.Tensor]  # by live key
    parts_differ: torch.Tensor  # The engine then takes one part's scale for all, which is wrong for the others


def global_scales(module: Any, loaded: Mapping[str, torch.Tensor], prefix: str) -> GlobalScales:
    """`prefix` is `w13_` or `w2_` for experts, and empty for a linear layer."""
    # compressed-tensors stores divisors, and the others factors.
    divides = f"{prefix}weight_global_scale" in loaded
    loaded_key = f"{prefix}weight_global_scale" if divides else f"{prefix}weight_scale_2"
    live_key = f"{prefix}weight_scale_2" if prefix else "weight_global_scale"
    parts = loaded[loaded_key].view(len(loaded[loaded_key]) if prefix else 1, -1)
    chosen = parts[:, 0] if prefix else parts.max()
    derived = {live_key: 1.0 / chosen if divides else chosen}
    if not prefix and hasattr(module, "alpha"):
        derived |= _for_activations(loaded, derived[live_key])
    return GlobalScales(loaded_key, live_key, derived, (parts != parts[:, :1]).any())


def _for_activations(loaded: Mapping[str, torch.Tensor], weight_scale: torch.Tensor) -> dict[str, torch.Tensor]:
    if "input_global_scale" in loaded:
        divisor = loaded["input_global_scale"].max()
        factor = 1.0 / divisor
    else:
        factor = loaded["input_scale_2" if "input_scale_2" in loaded else "input_scale"].max()
        divisor = 1.0 / factor
    return {"input_global_scale": factor, "input_global_scale_inv": divisor, "alpha": factor * weight_scale}
