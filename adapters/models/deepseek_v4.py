"""DeepSeek-V4's experts follow a key of their own, whatever its `quantization_config` says. Without it they are FP4."""

from collections.abc import Mapping, Sequence
from typing import Any

from fp8sync.bridge.formats import TensorSpec

FP8_EXPERTS: dict[str, Any] = {"expert_dtype": "fp8"}
"""With this in its config, the `quantization_config` decides."""


def has_expert_dtype(config: Mapping[str, Any]) -> bool:
    return config.get("model_type") == "deepseek_v4" or "expert_dtype" in config


def is_deepseek_v4(specs: Sequence[TensorSpec]) -> bool:
    return any(spec.name.endswith(".attn.wo_a.weight") for spec in specs)
