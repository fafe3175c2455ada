"""Why a layer cannot be served in a quantized format: for what it is, or for its shape.

Only names and shapes are known here, so these rules are a table. tests/stack holds it against vLLM's own models.
"""

import re
from collections.abc import Mapping, Sequence

from fp8sync.adapters.models.fusion import (
    FUSED,
    Group,
    expert_width,
    experts_of,
    hidden_size,
    holds_experts,
    lacks_a_gate,
    module_of,
)
from fp8sync.bridge.formats import BLOCK, FP8, MXFP4, MXFP8, NVFP4, Format, TensorSpec, fits, round_up

ROUTER = re.compile(r"(^|\.)(gate|(\w+_)?router|shared_expert_gate)(\.|$)")
TOWER = re.compile(r"visual|vision|audio|projector|(^|\.)(connector|aligner|mlp1|resampler\w*|merger)\.")
HEAD = re.compile(r"(^|\.)(lm_head|embed_out|shared_head\.head)$|^(head|output|score|classifier|decoder)$")

NEVER_QUANTIZED = re.compile(
    "|".join(
        (
            ROUTER.pattern,
            TOWER.pattern,
            HEAD.pattern,
            r"embed|^lm_head\.",
            r"eh_proj$|^mtp\.fc$",  # the input of multi-token prediction
            r"in_proj_(ba|a|b)$|\.(a|b|f_b|g_b|x|dt)_proj$",  # the gates of linear attention and of state-space layers
            r"indexer\.(wk|weights_proj)$|\.compressor\.",  # sparse attention
            r"hyper_connection",  # Qwen4-Exp's mixers of residual streams
        )
    )
)
# The loaders cut or reorder these by sizes that their shapes do not tell, such as the size of a head.
_PACKED = re.compile(r"(^|\.)(query_key_value|wqkv|in_proj)$")
_STACKED_QKV = ("qkv_proj", "c_attn", "Wqkv", "W_pack", "in_proj_qkv")
_STACKED_GATE_AND_UP = ("gate_up_proj", "input_linear")
_ATTENTION_OUTPUTS = ("o_proj", "c_proj", "out_proj", "Wo")
_LAST_PARTS = tuple(parts[-1] for parts in FUSED.values())
_ROW_MULTIPLE = 16  # of a matrix whose last block is ragged
_MARLIN_TILE = 64  # Marlin's tiles are this long on one side, and twice as long on the other
# vLLM pads the hidden states of MXFP4 experts to a multiple of this, and then fails in many models' routers.
MXFP4_HIDDEN = 256


def unquantized_by_kind(specs: Sequence[TensorSpec]) -> dict[str, str]:
    """The modules that stay unquantized whatever their sizes, each with the reason."""
    rules = [(NEVER_QUANTIZED, "vLLM keeps this layer unquantized"), *_model_rules(specs)]
    reasons = {}
    for spec in specs:
        module = module_of(spec)
        if len(spec.shape) < 2:
            continue
        if reason := next((reason for pattern, reason in rules if pattern.search(module)), None):
            reasons[module] = reason
        elif len(spec.shape) > 2 and not experts_of(spec):
            reasons[module] = "vLLM keeps convolutions unquantized"
        elif _PACKED.search(module) and not spec.format.block:
            reasons[module] = "its parts may end inside a block"
    return reasons


def _model_rules(specs: Sequence[TensorSpec]) -> list[tuple[re.Pattern[str], str]]:
    """The rules for models that share their layers' names with others, each known by a tensor of its own."""
    rules = []
    if any(spec.name.endswith(".hc_attn_fn") for spec in specs):  # GLM-5.3-Flash
        rules.append((re.compile(r"\.self_attn\."), "vLLM runs this model's attention in BF16"))
    if any(spec.name.endswith("c_attn.weight") and spec.shape[-1] == 3 * spec.shape[0] for spec in specs):  # GPT-2
        rules.append((re.compile(r"\.(c_attn|c_fc|c_proj)$"), "it is stored transposed, and its scales would not be"))
    if any(spec.name.endswith(".attn.wq_du.weight") for spec in specs):  # Inkling
        rules.append((re.compile(r"\.(w13_dn|experts\.w13_weight)$"), "its gate and up rows take turns in each block"))
    return rules


def is_gpt_oss(specs: Sequence[TensorSpec]) -> bool:
    return any(spec.name.endswith("experts.gate_up_proj_bias") for spec in specs)


def obstacle(group: Group, neighbours: Mapping[str, TensorSpec] | None = None, format: Format = FP8) -> str | None:
    """Why vLLM cannot run these layers in `format` even on one rank. `neighbours` are the model's, by module."""
    for module, spec in group.items():
        if NEVER_QUANTIZED.search(module):
            return "vLLM keeps this layer unquantized"
        if format.scheme is FP8.scheme:
            reason = _blockwise_misfit(spec, len(group) == 1 or module.endswith(_LAST_PARTS), neighbours or {})
        else:
            reason = misfit(module, spec.shape, format)
        if reason:
            return reason
    if not holds_experts(group) or any(f"{module}_bias" in (neighbours or {}) for module in group):
        return None  # the latter are GPT-OSS's, which vLLM pads
    return _experts_misfit(group, format)


def _experts_misfit(experts: Group, format: Format) -> str | None:
    """Why Marlin, which runs these formats on Hopper, cannot tile the experts. It does not pad their hidden size."""
    if format.scheme not in (MXFP8.scheme, NVFP4.scheme, MXFP4.scheme):
        return None
    if format.scheme is MXFP4.scheme and lacks_a_gate(experts):
        return "vLLM's Marlin has no mxfp4 experts without a gate"
    hidden = hidden_size(experts)
    width = expert_width(experts)
    if format.scheme is NVFP4.scheme:
        padded_width = round_up(width, 2 * _MARLIN_TILE)
    elif format.scheme is MXFP8.scheme or hidden % MXFP4_HIDDEN == 0:
        padded_width = round_up(width, _MARLIN_TILE)
    else:
        padded_width = width
    if hidden % _MARLIN_TILE or padded_width % _MARLIN_TILE or (hidden * padded_width) % (2 * _MARLIN_TILE**2):
        sizes = f"with a hidden size of {hidden} and a width of {width}"
        return f"vLLM's {format.scheme.name} kernel has tiles of 64x128, and cannot run experts {sizes}"
    return None


def misfit_on_old_vllm(group: Group, format: Format) -> str | None:
    """Why a vLLM before 0.35 cannot run these layers in `format`, though later ones can."""
    if format.scheme is not MXFP4.scheme or format.columnwise or not holds_experts(group):
        return None
    if expert_width(group) % _MARLIN_TILE:
        return f"this vLLM needs the width of mxfp4 experts to be a multiple of {_MARLIN_TILE}"
    return None


def misfit(module: str, shape: tuple[int, ...], format: Format) -> str | None:
    """Why a weight cannot be stored in `format` at all. A stack may have its inputs along either side."""
    turned = (*shape[:-2], shape[-1], shape[-2])
    if fits(shape, format) and (len(shape) == 2 or fits(turned, format)):
        return None
    return f"{format.scheme.name} needs inputs in multiples of {max(format.unit)}, and {module} is {list(shape)}"


def _blockwise_misfit(spec: TensorSpec, ends_parameter: bool, neighbours: Mapping[str, TensorSpec]) -> str | None:
    module = module_of(spec)
    rows, cols = spec.shape[-2:]
    if cols % BLOCK:
        return f"vLLM's block-FP8 kernels need inputs in multiples of {BLOCK}, and {module} has {cols}"
    may_be_ragged = ends_parameter and not experts_of(spec)
    if rows % (_ROW_MULTIPLE if may_be_ragged else BLOCK):
        return f"vLLM needs the {rows} rows of {module} to be a multiple of {BLOCK}"
    parts = row_parts(spec, neighbours)
    if len(parts) > 1 and any(part % BLOCK for part in parts):
        return f"the parts of {module} have {' + '.join(map(str, parts))} rows, and so end inside a block"
    return None


def row_parts(spec: TensorSpec, neighbours: Mapping[str, TensorSpec]) -> tuple[int, ...]:
    """The heights of the projections that the checkpoint stacks in this one matrix."""
    parent, _, last = module_of(spec).rpartition(".")
    rows = spec.shape[-2]
    if len(spec.shape) == 2 and last in _STACKED_GATE_AND_UP:
        return rows // 2, rows // 2
    if last in _STACKED_QKV:
        for name in _ATTENTION_OUTPUTS:
            if (output := neighbours.get(f"{parent}.{name}")) and output.shape[-1] < rows:
                wide = output.shape[-1]  # one part is as wide as the layer's output; the other two are alike
                narrow = (rows - wide) // 2
                return (narrow, narrow, wide) if last == "in_proj_qkv" else (wide, narrow, narrow)
    return (rows,)


def obstacles(
    specs: Sequence[TensorSpec], groups: Mapping[str, Group], formats: Mapping[str, Format]
) -> dict[str, str]:
    """For each of the model's `groups` that vLLM cannot serve in its entry of `formats`, the reason."""
    by_kind = unquantized_by_kind(specs)
    neighbours = {module_of(spec): spec for spec in specs}
    has_its_own_loader = is_gpt_oss(specs)
    reasons = {}
    for name, format in formats.items():
        group = groups[name]
        reason = next((by_kind[module] for module in group if module in by_kind), None)
        if has_its_own_loader and holds_experts(group) != (format.scheme is MXFP4.scheme):
            reason = reason or "vLLM takes this model's experts only in mxfp4, and its other layers not in that"
        if reason := reason or obstacle(group, neighbours, format):
            reasons[name] = reason
    return reasons


def oriented(format: Format, specs: Sequence[TensorSpec]) -> Format:
    """`format` as this model's experts are stored in it. GPT-OSS's stacks are [experts, in, out]."""
    return format.transposed() if format == MXFP4 and is_gpt_oss(specs) else format
