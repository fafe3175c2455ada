"""Megatron settings that change what a parameter means, and that Megatron-Bridge's mappings know nothing about.

Those that only move rows are undone in `rearranged.py`. The others are refused here.
"""

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fp8sync.bridge.errors import InputError


class Refusal(NamedTuple):
    """A setting that cannot be synced while `applies(config)`."""

    setting: str
    applies: Callable[[Any], bool]
    reason: str
    way_out: str = "turn it off"


def _always(config: Any) -> bool:
    return True


_ONLY_THE_LOADER = "Megatron-Bridge interleaves gate and up when it loads a checkpoint, but the forward pass does not"

REFUSALS = (
    Refusal("moe_single_grouped_weight", _always, "all experts of a layer are one parameter"),
    Refusal("moe_single_grouped_bias", _always, "the biases of all experts of a layer are one parameter"),
    Refusal(
        "tensor_parallel_num_weight_shards",
        lambda config: config.tensor_parallel_num_weight_shards > config.tensor_model_parallel_size,
        "a rank stores only a part of its tensor-parallel shard",
        "make it equal to tensor_model_parallel_size",
    ),
    Refusal(
        "expert_tensor_parallel_num_weight_shards",
        lambda config: config.expert_tensor_parallel_num_weight_shards > (config.expert_tensor_parallel_size or 1),
        "a rank stores only a part of its shard of each expert",
        "make it equal to expert_tensor_parallel_size",
    ),
    Refusal(
        "moe_mlp_glu_interleave_size",
        lambda config: bool(config.num_moe_experts) and not config.moe_grouped_gemm,
        _ONLY_THE_LOADER,
        "unset it, or set moe_grouped_gemm=True",
    ),
    Refusal(
        "moe_mlp_glu_interleave_size",
        lambda config: os.environ.get("USE_ACT_FUSION_FOR_DENSE") == "1",
        "with USE_ACT_FUSION_FOR_DENSE=1, the order of a dense layer's rows depends on how it was loaded",
        "unset that variable",
    ),
    Refusal(
        "moe_shared_expert_glu_interleave_size",
        lambda config: not config.use_grouped_gemm_for_shared_expert,
        _ONLY_THE_LOADER,
        "unset it, or set use_grouped_gemm_for_shared_expert=True",
    ),
)

FIXED_BY_THE_MODEL = {
    "layernorm_zero_centered_gamma": "a norm's weight is off by one",
    "normalization": "the norms are of another kind",
    "layernorm_epsilon": "the norms give other values",
    "gated_linear_unit": "the first matrix of an MLP has other parts",
    "attention_output_gate": "the query matrix has other parts",
    "rotary_interleaved": "the rows of queries and keys pair up in another order",
    "dsa_indexer_rope_interleaved": "the rows of the indexer pair up in another order",
    "apply_residual_connection_post_layernorm": "the norms also scale the residual",
    "qk_l2_norm": "queries and keys are scaled in another way",
    "use_mup": "embeddings and logits are scaled in another way",
    "rotary_base": "queries and keys are rotated by other angles",
    "rotary_percent": "another part of each head is rotated",
    "activation_func": "an MLP has another activation",
    "moe_router_topk": "a token goes to another number of experts",
    "moe_router_score_function": "the experts are weighted in another way",
}
"""Settings that must keep the value which Megatron-Bridge derives from the Hugging Face config, and what else holds."""

_YARN = (
    "rotary_scaling_factor",
    "original_max_position_embeddings",
    "beta_fast",
    "beta_slow",
    "mscale",
    "mscale_all_dim",
)
ROPE_SCALING = (
    "rope_scaling",
    "rope_scaling_factor",
    "seq_len_interpolation_factor",
    "rope_type",
    *_YARN,  # as latent attention spells them
    *(f"yarn_{setting}" for setting in (*_YARN, "correction_range_round_to_int")),
)
"""More settings that must keep their derived values. In these None is a value too, and not every provider has each."""


class Effect(NamedTuple):
    """Settings that are compared by what they make the model do, since several values can mean the same."""

    settings: tuple[str, ...]
    of: Callable[[Any], object]  # equal for configs in which these settings do the same
    consequence: str


def _windows(config: Any) -> object:
    """The attention window, and the numbers of the layers that have it."""
    from megatron.core.transformer.utils import is_layer_window_attention

    window, skipped = config.window_size, config.window_attn_skip_freq
    count = len(skipped) if isinstance(skipped, list) else config.num_layers
    layers = [number for number in range(1, count + 1) if is_layer_window_attention(window, skipped, number)]
    return (_comparable(window), layers) if layers else None


def _expert_groups(config: Any) -> object:
    """The number of groups, and of those that a token's experts come from. None if they may come from all."""
    groups, chosen = config.moe_router_num_groups, config.moe_router_group_topk
    return (groups, chosen) if config.num_moe_experts and chosen and chosen != groups else None


def _routing_scale(config: Any) -> float:
    """What the experts' outputs are multiplied by."""
    factor = config.moe_router_topk_scaling_factor
    return factor if config.num_moe_experts and factor else 1.0


def _softmax_comes_first(config: Any) -> bool:
    """Whether the router takes its softmax over all experts, before it chooses some."""
    uses_softmax = bool(config.num_moe_experts) and config.moe_router_score_function == "softmax"
    return uses_softmax and bool(config.moe_router_pre_softmax)


EFFECTS = (
    Effect(("window_size", "window_attn_skip_freq"), _windows, "a token attends to other tokens"),
    Effect(("moe_router_num_groups", "moe_router_group_topk"), _expert_groups, "a token goes to other experts"),
    Effect(("moe_router_pre_softmax",), _softmax_comes_first, "the experts are weighted in another way"),
    Effect(("moe_router_topk_scaling_factor",), _routing_scale, "the experts' outputs have another scale"),
    Effect(
        ("activation_func_clamp_value", "glu_linear_offset"),
        lambda config: (config.activation_func_clamp_value, config.glu_linear_offset),
        "an MLP has another activation",
    ),
)


def check_settings(config: Any, derived: Any) -> None:
    """Refuse a trainer's `config` that cannot be synced. `derived` is the provider as Megatron-Bridge makes it."""
    for setting, applies, reason, way_out in REFUSALS:
        value = getattr(config, setting, None)
        if value and applies(config):
            raise InputError(f"{setting}={value} is not supported: {reason}; {way_out}")
    for setting, consequence in FIXED_BY_THE_MODEL.items():
        value = _comparable(getattr(config, setting, None))
        expected = _comparable(getattr(derived, setting, None))
        if None not in (value, expected) and value != expected:
            raise _another_model(f"{setting}={value}", str(expected), consequence)
    for setting in ROPE_SCALING:
        if hasattr(config, setting) and hasattr(derived, setting):
            value, expected = getattr(config, setting), getattr(derived, setting)
            if value != expected:
                raise _another_model(
                    f"{setting}={value}", str(expected), "queries and keys are rotated by other angles"
                )
    for settings, effect_of, consequence in EFFECTS:
        if effect_of(config) != effect_of(derived):
            raise _another_model(_listed(config, settings), _listed(derived, settings), consequence)


def _listed(config: Any, settings: tuple[str, ...]) -> str:
    return " and ".join(f"{setting}={getattr(config, setting)}" for setting in settings)


def _another_model(actual: str, expected: str, consequence: str) -> InputError:
    return InputError(
        f"the trainer has {actual}, but its Hugging Face config means {expected}, so in an engine {consequence}: "
        "change the trainer to that, or make the AutoBridge from a config that describes the trainer"
    )


def _comparable(value: Any) -> Any:
    """Return a setting's value in a form that stays equal when the config is copied or saved.

    A function becomes its name and any keywords that it was given, and a list becomes a tuple.
    """
    if isinstance(value, functools.partial):
        name = _comparable(value.func)
        return f"{name} with {dict(sorted(value.keywords.items()))}" if value.keywords else name
    if callable(value):
        # A callable object, such as a torch module, has only its class's name.
        return getattr(value, "__name__", type(value).__name__)
    if isinstance(value, list):
        return tuple(value)
    return value


def require_own_class(hf_config: Any) -> None:
    """Refuse a config that names another family's class. Megatron-Bridge would use that family's tensor names."""
    import transformers

    kind = type(hf_config)
    if getattr(transformers, kind.__name__, None) is not kind:  # its code, and its class, come with the checkpoint
        return
    for name in getattr(hf_config, "architectures", None) or ():
        expected = getattr(getattr(transformers, name, None), "config_class", None)
        if expected is None:
            continue
        # A text half may go with the whole model's class, and the other way round.
        fitting = (expected, *expected.sub_configs.values())
        if not isinstance(hf_config, fitting) and not isinstance(hf_config.get_text_config(), expected):
            raise InputError(
                f"the config of this {hf_config.model_type} model names {name}, which is {expected.model_type}'s "
                "class, so Megatron-Bridge's names are not its checkpoint's: sync it from transformers"
            )


def compute_dtype_of(config: Any) -> torch.dtype | None:
    """The type in which the forward pass multiplies, if it is one that weights can be rounded to."""
    if config.enable_autocast:
        dtype = config.autocast_dtype or config.params_dtype
    elif config.fp16:
        dtype = torch.float16
    elif config.bf16:
        dtype = torch.bfloat16
    else:
        dtype = config.params_dtype
    return dtype if dtype in (torch.bfloat16, torch.float16, torch.float32) else None
