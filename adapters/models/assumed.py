"""A model outside the table of families: its tensors are known, and their sharding is assumed from their names."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fp8sync.adapters.models.config import ModelConfig
from fp8sync.adapters.models.families import LAST, Band, Model, Parameter, Split, Weight, in_sections
from fp8sync.adapters.models.fusion import (
    experts_of,
    groups_by_name,
    holds_experts,
    is_embedding,
    module_of,
    require_agreement,
)
from fp8sync.adapters.models.obstacles import HEAD, NEVER_QUANTIZED, TOWER, obstacles, oriented, row_parts
from fp8sync.bridge.formats import MXFP4, Format, TensorSpec

_BY_ROWS = re.compile(
    r"(q|k|v|qkv|q_b|kv_b|f_b|g_b|gate|up|gate_up)_proj|in_proj\w*|w[13]|fc1|c_fc|c_attn|input_linear"
    r"|query_key_value|dense_h_to_4h"
)
_BY_COLUMNS = re.compile(r"(o|out|down|c)_proj|w2|fc2|output_linear|dense|dense_4h_to_h")
_ATTENTION = ("q_proj", "k_proj", "v_proj")
_WITH_QUERY_HEADS = ("q_proj", "q_b_proj", "kv_b_proj", "o_proj")
# What Megatron holds as one parameter.
_TRAINER_FUSES = (
    _ATTENTION,
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
)
_FUSED_WITH = {part: parts for parts in _TRAINER_FUSES for part in parts}
_LAYER = re.compile(r"(?:^|\.)(\d+)\.")
_EXPERT = re.compile(r"\.experts\.(\d+)\.")
_SPLIT_WORDS: dict[Split, str] = {
    "rows": "cut by rows",
    "cols": "cut by columns",
    "vocabulary": "cut along the vocabulary",
    "whole": "whole on every rank",
}


class Formats(NamedTuple):
    specs: list[TensorSpec]
    unfit: dict[str, str]  # why each tensor that a trainer would quantize cannot be served so


def planned_formats(specs: Sequence[TensorSpec], config: ModelConfig) -> Formats:
    """The unquantized `specs`, with the format that the config asks for each layer that vLLM can run so."""
    groups = groups_by_name(specs)
    wanted: dict[str, dict[str, Format]] = {}  # by group and module
    for name, group in groups.items():
        is_expert = holds_experts(group)
        formats = {module: config.format_of(module, is_expert=is_expert) for module in group}
        if any(formats.values()):
            wanted[name] = {module: format for module, format in formats.items() if format}
    reasons = obstacles(specs, groups, {name: next(iter(each.values())) for name, each in wanted.items()})
    mxfp4 = oriented(MXFP4, specs)
    planned = {spec.name: spec for spec in specs}
    unfit: dict[str, str] = {}
    for name, by_module in wanted.items():
        for module, format in by_module.items():
            spec = groups[name][module]
            if name not in reasons:
                planned[spec.name] = TensorSpec(spec.name, spec.shape, mxfp4 if format == MXFP4 else format)
            elif _trainer_quantizes(spec):
                unfit[spec.name] = reasons[name]
        require_agreement({module: planned[spec.name] for module, spec in groups[name].items()})
    return Formats(list(planned.values()), unfit)


def _trainer_quantizes(spec: TensorSpec) -> bool:
    is_convolution = len(spec.shape) > 2 and not experts_of(spec)
    return not is_convolution and not NEVER_QUANTIZED.search(module_of(spec))


def assume(specs: Sequence[TensorSpec], config: ModelConfig) -> Model:
    """The language model of `specs`, sharded as is usual for layers of these names."""
    language = [spec for spec in specs if not TOWER.search(spec.name) and not spec.name.startswith("mtp.")]
    formats = planned_formats(language, config)
    parameters = _Sharder(formats.specs, config).parameters()
    parameters.sort(key=lambda parameter: parameter.split != "vocabulary" or parameter.layer == LAST)
    return Model(
        parameters,
        layers=1 + max((parameter.layer for parameter in parameters), default=0),
        experts=1 + max((each.expert for each in parameters if each.expert is not None), default=-1),
        tied=not any(HEAD.search(module_of(spec)) for spec in language),
        assumptions=_assumptions(parameters),
        unfit=formats.unfit,
    )


def stored_name(name: str) -> str:
    """The checkpoint's name for a weight: one expert of a stack is called `stack[expert]` here."""
    return name.partition("[")[0]


def _last(spec: TensorSpec) -> str:
    return module_of(spec).rpartition(".")[2]


def _split(spec: TensorSpec) -> Split:
    if len(spec.shape) < 2 or (len(spec.shape) > 2 and not experts_of(spec)):
        return "whole"
    last = _last(spec)
    if _BY_ROWS.fullmatch(last):
        return "rows"
    if _BY_COLUMNS.fullmatch(last):
        return "cols"
    is_by_token = is_embedding(spec) and not re.search("pos|wpe", last)
    return "vocabulary" if is_by_token or HEAD.search(module_of(spec)) else "whole"


def _layer(spec: TensorSpec) -> int:
    if match := _LAYER.search(spec.name):
        return int(match[1])
    return 0 if is_embedding(spec) and not HEAD.search(module_of(spec)) else LAST


class _Sharder:
    def __init__(self, specs: Sequence[TensorSpec], config: ModelConfig) -> None:
        self._modules = {module_of(spec): spec for spec in specs}
        self._heads = config.count("num_attention_heads", "n_head", "n_heads", default=0, least=0)
        self._hidden = config.get("hidden_size")

    def parameters(self) -> list[Parameter]:
        parameters = []
        for spec in self._modules.values():
            if len(spec.shape) == 3 and experts_of(spec):
                parameters += self._unstack(spec)
                continue
            parts = self._fused_with(spec)
            if spec is parts[0]:
                parameters.append(self._parameter(parts))
        return parameters

    def _sibling(self, spec: TensorSpec, name: str) -> TensorSpec | None:
        return self._modules.get(module_of(spec).removesuffix(_last(spec)) + name)

    def _fused_with(self, spec: TensorSpec) -> list[TensorSpec]:
        siblings = (self._sibling(spec, name) for name in _FUSED_WITH.get(_last(spec), ()))
        return [sibling for sibling in siblings if sibling] or [spec]

    def _parameter(self, specs: list[TensorSpec]) -> Parameter:
        split = _split(specs[0])
        match = _EXPERT.search(specs[0].name)
        expert = int(match[1]) if match else None
        if split != "rows":
            return Parameter((self._weight(specs[0]),), split, _layer(specs[0]), None, expert)
        weights = tuple(self._weight(spec) for spec in specs)
        groups = weights[-1].heads if _last(specs[0]) in _ATTENTION else None
        if groups and all(spec.shape[0] % groups == 0 for spec in specs):
            bands = _by_group(weights, groups)
            return Parameter(weights, split, _layer(specs[0]), lambda tp: bands)
        return Parameter(weights, split, _layer(specs[0]), in_sections(_sections(weights)), expert)

    def _weight(self, spec: TensorSpec) -> Weight:
        split = _split(spec)
        if split not in ("rows", "cols"):
            return Weight(spec)
        length = spec.shape[-1] if split == "cols" else spec.shape[0]
        if _last(spec) in _WITH_QUERY_HEADS and self._heads and length % self._heads == 0:
            return Weight(spec, self._heads)
        if _last(spec) in _ATTENTION and (groups := self._key_value_heads(spec)):
            return Weight(spec, groups, shared_heads=True)
        return Weight(spec, sections=row_parts(spec, self._modules) if split == "rows" else ())

    def _key_value_heads(self, spec: TensorSpec) -> int | None:
        """From the shapes, as it may differ from layer to layer: a value head is as wide as an output head."""
        output = self._sibling(spec, "o_proj") or self._sibling(spec, "out_proj") or self._sibling(spec, "dense")
        values = self._sibling(spec, "v_proj") or spec
        if output is None:
            return None
        groups, rest = divmod(values.shape[0] * self._heads, output.shape[-1])
        is_whole = groups and not rest and self._heads % groups == 0 and spec.shape[0] % groups == 0
        return groups if is_whole else None

    def _unstack(self, stack: TensorSpec) -> list[Parameter]:
        """Each expert as an [out, in] matrix, whichever way round the checkpoint stores it."""
        count, rows, cols = stack.shape
        split = _split(stack)
        format = stack.format.transposed() if stack.format.columnwise else stack.format
        if stack.format.columnwise or (rows if split == "rows" else cols) == self._hidden:
            rows, cols = cols, rows
        has_gate = _last(stack) in ("gate_up_proj", "input_linear")
        sections = (rows // 2, rows // 2) if has_gate else ()
        parameters = []
        for expert in range(count):
            weights = (Weight(TensorSpec(f"{stack.name}[{expert}]", (rows, cols), format), sections=sections),)
            bands = in_sections(_sections(weights)) if split == "rows" else None
            parameters.append(Parameter(weights, split, _layer(stack), bands, expert))
        return parameters


def _sections(weights: Sequence[Weight]) -> list[list[Band]]:
    """One section for each projection, also where a weight stacks several."""
    sections = []
    for index, weight in enumerate(weights):
        start = 0
        for height in weight.sections or weight.spec.shape[:1]:
            sections.append([Band(index, start, start + height)])
            start += height
    return sections


def _by_group(weights: Sequence[Weight], groups: int) -> list[Band]:
    """Megatron's order: the queries, key and value of each key-value head in turn."""
    heights = [weight.spec.shape[0] // groups for weight in weights]
    return [
        Band(index, group * height, (group + 1) * height)
        for group in range(groups)
        for index, height in enumerate(heights)
    ]


def _assumptions(parameters: Sequence[Parameter]) -> list[str]:
    kinds: dict[Split, dict[str, None]] = defaultdict(dict)
    for parameter in parameters:
        for weight in parameter.weights:
            if len(weight.spec.shape) > 1:
                parts = [part for part in stored_name(module_of(weight.spec)).split(".") if part != "weight"]
                kinds[parameter.split][".".join([part for part in parts if not part.isdecimal()][-2:])] = None
    return [
        *(f"{words}: {', '.join(kinds[split])}" for split, words in _SPLIT_WORDS.items() if kinds[split]),
        "biases, norms and other vectors are whole on every rank",
        "the trainer fuses as Megatron does: q, k and v by key-value head, gate with up, and linear attention's inputs",
        "the trainer holds in BF16 what is always served so, such as routers and sparse attention's indexer.wk",
    ]
