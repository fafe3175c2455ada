"""How Megatron and vLLM cut a model's tensors among their ranks. It follows from names and shapes."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Literal, NamedTuple

from fp8sync.adapters.models.config import ModelConfig
from fp8sync.adapters.models.fusion import (
    experts_of,
    is_embedding,
    module_of,
)
from fp8sync.adapters.models.obstacles import HEAD, row_parts
from fp8sync.bridge.formats import TensorSpec

Split = Literal["rows", "cols", "vocabulary", "whole"]
LAST = -1  # as a layer: after the last one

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


class Weight(NamedTuple):
    """A tensor, and how vLLM cuts it: each section into equal parts that keep its `heads` whole."""

    spec: TensorSpec
    heads: int | None = None
    shared_heads: bool = False  # with more ranks than heads, each head goes to several
    sections: tuple[int, ...] = ()


class Band(NamedTuple):
    """A range of one weight's rows, or of its columns if the parameter is split by those."""

    weight: int  # an index into Parameter.weights
    start: int
    stop: int


@dataclass(frozen=True, slots=True)
class Parameter:
    """One of Megatron's parameters, and the weights that are fused in it.

    `bands(tp)` lists the rows of all tensor-parallel shards, end to end, if they are not simply one weight's.
    """

    weights: tuple[Weight, ...]
    split: Split
    layer: int
    bands: Callable[[int], list[Band]] | None = None
    expert: int | None = None


class Model(NamedTuple):
    """A model's parameters, of which the first is the embedding. `assumptions` are for one outside the table."""

    parameters: list[Parameter]
    layers: int
    experts: int
    tied: bool
    assumptions: Sequence[str] = ()
    unfit: Mapping[str, str] = MappingProxyType({})  # why each of these is in BF16, and not in the format asked for

    @property
    def specs(self) -> list[TensorSpec]:
        return [weight.spec for parameter in self.parameters for weight in parameter.weights]


def in_sections(sections: list[list[Band]]) -> Callable[[int], list[Band]]:
    """The `bands` of a parameter of which each shard holds its part of every section in turn."""

    def bands(tp: int) -> list[Band]:
        return [band for rank in range(tp) for section in sections for band in cut(section, rank, tp)]

    return bands


def cut(bands: list[Band], rank: int, ranks: int) -> Iterator[Band]:
    """One of `ranks` equal parts of `bands`, which lie end to end."""
    size = sum(band.stop - band.start for band in bands) // ranks
    part_start = rank * size
    position = 0  # of the band, among all of them
    for weight, start, stop in bands:
        shift = start - position  # from such positions to the weight's own rows
        low = max(start, part_start + shift)
        high = min(stop, part_start + size + shift)
        if low < high:
            yield Band(weight, low, high)
        position += stop - start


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


class Sharder:
    """Cuts `specs` as is usual for layers of these names. `own` has the parameters that are cut otherwise."""

    def __init__(self, specs: Sequence[TensorSpec], config: ModelConfig, own: Sequence[Parameter] = ()) -> None:
        self._modules = {module_of(spec): spec for spec in specs}
        self._heads = config.count("num_attention_heads", "n_head", "n_heads", default=0, least=0)
        self._hidden = config.get("hidden_size")
        self._own = {weight.spec.name: parameter for parameter in own for weight in parameter.weights}

    def parameters(self) -> list[Parameter]:
        parameters = []
        biases: set[str] = set()  # those that have gone with their weights
        for spec in self._modules.values():
            if len(spec.shape) == 3 and experts_of(spec):
                parameters += self._unstack(spec)
                continue
            own = self._own.get(spec.name)
            parts = [weight.spec for weight in own.weights] if own else self._fused_with(spec)
            if spec is not parts[0] or spec.name in biases:
                continue
            parameters.append(own or self._parameter(parts))
            if of_biases := self._biases_of(parameters[-1]):
                parameters.append(of_biases)
                biases.update(weight.spec.name for weight in of_biases.weights)
        return parameters

    def _biases_of(self, parameter: Parameter) -> Parameter | None:
        """A bias has an element for each row, so only a cut between rows cuts it."""
        weights = []
        for weight in parameter.weights:
            bias = self._modules.get(f"{module_of(weight.spec)}.bias")
            if parameter.split != "rows" or bias is None or bias.shape != weight.spec.shape[:1]:
                return None
            weights.append(weight._replace(spec=bias))
        return replace(parameter, weights=tuple(weights))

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
