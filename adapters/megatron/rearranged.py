"""Parameters whose rows a Megatron setting has moved, and mappings that put them back before Megatron-Bridge's."""

from typing import Any

import torch

from fp8sync.bridge.errors import InputError

_FUSED_DOWN = "linear_qkv_down_proj"
_INTERLEAVED = (  # a part of the parameter's name, the setting, and the only class whose forward pass obeys it
    (".experts.", "moe_mlp_glu_interleave_size", "TEGroupedMLP"),
    (".shared_experts.", "moe_shared_expert_glu_interleave_size", "FusedSharedExpertMLP"),
)


class Rearranged:
    """A mapping that hands some rows of a parameter, in a given order, to each of Megatron-Bridge's mappings."""

    def __init__(self, *parts: tuple[Any, torch.Tensor]) -> None:
        self._parts = parts
        self.hf_param = {name: name for mapping, _ in parts for name in hf_names(mapping)}

    @property
    def inner(self) -> Any:
        """The first of Megatron-Bridge's mappings."""
        return self._parts[0][0]

    def megatron_to_hf(self, tensor: torch.Tensor, module: torch.nn.Module) -> dict[str, torch.Tensor]:
        exported: dict[str, torch.Tensor] = {}
        for mapping, rows in self._parts:
            exported |= mapping.megatron_to_hf(tensor[rows.to(tensor.device)], module)
        return exported


def hf_names(mapping: Any) -> list[str]:
    """The Hugging Face tensors that a mapping makes."""
    names = mapping.hf_param
    return list(names.values()) if isinstance(names, dict) else [names]


def find_mapping(registry: Any, name: str, tensor: Any, parent: torch.nn.Module) -> Any:
    """The mapping for the parameter `name` as it is stored, or None. `parent` holds the parameter's module."""
    if _FUSED_DOWN in name:
        return registry.megatron_to_hf_lookup(name) or _unfuse_down_projections(registry, name, tensor, parent)
    mapping = registry.megatron_to_hf_lookup(name)
    if mapping is not None and (rows := gate_then_up(name, tensor, parent)) is not None:
        return Rearranged((mapping, rows))
    return mapping


def gate_then_up(name: str, tensor: Any, parent: torch.nn.Module) -> torch.Tensor | None:
    """If the forward pass reads gate and up in alternating bands: the numbers of all gate rows, then of all up rows."""
    if ".linear_fc1.weight" not in name and ".linear_fc1.bias" not in name:
        return None
    config = getattr(parent, "config", None)
    if not getattr(config, "gated_linear_unit", False):
        return None
    kind = type(parent).__name__
    if kind == "TEFusedMLPWithGroupedLinear":
        raise InputError(
            f"use_grouped_gemm_for_dense_mlp=True is not supported: whether the forward pass reads {name} as "
            "interleaved depends on the GPU and the recipe; turn it off (the provider calls it dense_grouped_gemm)"
        )
    for mark, setting, reader in _INTERLEAVED:
        size = getattr(config, setting, None)
        if not (size and mark in name):
            continue
        if kind != reader:
            raise InputError(f"{setting}={size} is not supported for {name}, which belongs to a {kind}: unset it")
        rows = tensor.shape[0]
        if rows % (2 * size):
            raise InputError(f"{setting}={size} does not cut the {rows} rows of {name} into pairs of bands")
        bands = torch.arange(rows, device="cpu").view(-1, 2, size)
        return torch.cat([bands[:, 0].flatten(), bands[:, 1].flatten()])
    return None


def _unfuse_down_projections(registry: Any, name: str, tensor: Any, attention: Any) -> Any:
    """`mla_down_proj_fusion` joins the input norm and both down projections of latent attention in one module."""
    from megatron.bridge.models.conversion.param_mapping import ReplicatedMapping

    if name.endswith(".layer_norm_weight"):
        layer = name.rpartition(".self_attention.")[0]
        norm = registry.megatron_to_hf_lookup(f"{layer}.input_layernorm.weight")
        return None if norm is None else ReplicatedMapping(name, norm.hf_param)
    query = registry.megatron_to_hf_lookup(name.replace(_FUSED_DOWN, "linear_q_down_proj"))
    latent = registry.megatron_to_hf_lookup(name.replace(_FUSED_DOWN, "linear_kv_down_proj"))
    if query is None or latent is None:
        return None
    config = attention.config
    all_rows = config.q_lora_rank + config.kv_lora_rank + config.qk_pos_emb_head_dim
    rows = torch.arange(tensor.shape[0], device="cpu")
    query_rows = config.q_lora_rank * len(rows) // all_rows  # each tensor-parallel rank has its share of both
    return Rearranged((query, rows[:query_rows]), (latent, rows[query_rows:]))
