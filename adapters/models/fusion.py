"""Which matrices the engine joins into one parameter, and what vLLM calls the result."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable

from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import FP8, Format, TensorSpec

Group = dict[str, TensorSpec]
"""The matrices of one parameter, by module name."""

FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "w13": ("w1", "w3"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "fused_wqa_wkv": ("wq_a", "wkv"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "qkvr": ("wq_du", "wk_dv", "wv_dv", "wr_du"),
}
"""Each fused layer's parts, in the order of its rows."""
FUSED_INTO = {part: fused for fused, parts in FUSED.items() for part in parts}

# Linear attention joins more than q, k and v. Such a layer is known by its parent, and by having all of the parts.
_LINEAR_ATTENTION = {
    ("self_attn.", "in_proj_qkvbfg_a"): ("q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj", "g_a_proj"),
    ("linear_attn.", "in_proj_qkvz"): ("q_proj", "k_proj", "v_proj", "g_proj"),
}
_DOWN = ("down_proj", "w2", "w2_weight", "output_linear")
_EMBEDDING = re.compile(r"(embed(?!\w*proj)\w*|(^|\.)w[tp]e)$")
_EXPERT = re.compile(r"(.*)\.experts\.(\d+\.\w+|(gate_up|gate|up|down)_proj|w(13|2)_weight)")
_STACK_BESIDE_ROUTER = re.compile(r"(.*)\.((gate|up|down)_proj|(in|out)put_linear)")


def module_of(spec: TensorSpec) -> str:
    return spec.name.removesuffix(".weight")


def experts_of(spec: TensorSpec) -> str | None:
    """The set of routed experts that this matrix, or stack of matrices, belongs to."""
    match = _EXPERT.fullmatch(module_of(spec))
    if not match and len(spec.shape) == 3:
        match = _STACK_BESIDE_ROUTER.fullmatch(module_of(spec))
    return f"{match[1]}.experts" if match and len(spec.shape) > 1 else None


def is_embedding(spec: TensorSpec) -> bool:
    return bool(_EMBEDDING.search(module_of(spec)))


def groups_by_name(specs: Iterable[TensorSpec]) -> dict[str, Group]:
    """The matrices of linear layers and experts, under the name of the layer that they are joined into."""
    matrices = [spec for spec in specs if len(spec.shape) > 1 and not is_embedding(spec)]
    modules = {module_of(spec) for spec in matrices}
    groups: dict[str, Group] = defaultdict(dict)
    for spec in matrices:
        module = module_of(spec)
        if experts := experts_of(spec):
            groups[experts][module] = spec
        elif spec.name.endswith(".weight"):
            groups[_fused_name(module, modules)][module] = spec
    return dict(groups)


def fused_groups(specs: Iterable[TensorSpec]) -> list[Group]:
    """The matrices of linear layers by module name, grouped as the two sides join them into single parameters."""
    return list(groups_by_name(specs).values())


def sharing_a_scale(specs: Iterable[TensorSpec]) -> list[list[str]]:
    """The names of the matrices that vLLM multiplies by at once, such as q, k and v, or one expert's gate and up."""
    by_module = {module_of(spec): spec.name for spec in specs}
    groups = defaultdict(list)
    for module, name in by_module.items():
        groups[_fused_name(module, by_module)].append(name)
    return [names for names in groups.values() if len(names) > 1]


def _fused_name(module: str, modules: Container[str]) -> str:
    last = module.rpartition(".")[2]
    prefix = module.removesuffix(last)
    for (parent, fused), parts in _LINEAR_ATTENTION.items():
        if last in parts and prefix.endswith(parent) and all(prefix + part in modules for part in parts):
            return prefix + fused
    return prefix + FUSED_INTO.get(last, last)


def require_agreement(group: Group) -> None:
    """Raises unless the group's matrices are all in one quantized format, or all unquantized."""
    examples: dict[str, str] = {}  # a module for each format
    for module, spec in group.items():
        examples.setdefault(word_for(spec.format) if spec.format.block else "not", module)
    if len(examples) > 1:
        first, second, *_ = sorted(examples, key=lambda word: word == "not")
        raise InputError(
            f"{examples[first]} is {first} and {examples[second]} is {second}, but they are fused into one parameter: "
            "quantize both alike, or put both on the ignore list"
        )


def word_for(format: Format) -> str:
    """What messages call a quantized format."""
    return "FP8" if format.scheme is FP8.scheme else format.scheme.name


def hidden_size(experts: Group) -> int:
    """The side that all of these experts' matrices have, whichever way round they are stacked."""
    sides = [spec.shape[-2:] for spec in experts.values()]
    down = _down_projection(experts)
    return next((side for side in down.shape[-2:] if all(side in each for each in sides)), down.shape[-2])


def expert_width(experts: Group) -> int:
    """The inputs of each expert's down projection."""
    rows, cols = _down_projection(experts).shape[-2:]
    return cols if rows == hidden_size(experts) else rows


def _down_projection(experts: Group) -> TensorSpec:
    return next((spec for module, spec in experts.items() if module.endswith(_DOWN)), next(iter(experts.values())))


def lacks_a_gate(experts: Group) -> bool:
    """Whether each expert is just an up and a down projection, as Nemotron-H's are."""
    return {module.rpartition(".")[2] for module in experts} == {"up_proj", "down_proj"}


def holds_experts(group: Group) -> bool:
    return experts_of(next(iter(group.values()))) is not None
