"""A model outside the table of families: its tensors are known, and their sharding is assumed from their names."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fp8sync.adapters.models.config import ModelConfig
from fp8sync.adapters.models.fusion import (
    experts_of,
    groups_by_name,
    holds_experts,
    module_of,
    require_agreement,
)
from fp8sync.adapters.models.obstacles import HEAD, NEVER_QUANTIZED, TOWER, obstacles, oriented
from fp8sync.adapters.models.sharding import LAST, Model, Parameter, Sharder, Split
from fp8sync.bridge.formats import MXFP4, Format, TensorSpec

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
    parameters = Sharder(formats.specs, config).parameters()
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


def _assumptions(parameters: Sequence[Parameter]) -> list[str]:
    kinds: dict[Split, dict[str, None]] = defaultdict(dict)
    for parameter in parameters:
        for weight in parameter.weights:
            if len(weight.spec.shape) > 1:
                parts = [part for part in stored_name(module_of(weight.spec)).split(".") if part != "weight"]
                kinds[parameter.split][".".join([part for part in parts if not part.isdecimal()][-2:])] = None
    return [
        *(f"{words}: {', '.join(kinds[split])}" for split, words in _SPLIT_WORDS.items() if kinds[split]),
        "biases go with their rows; norms and other vectors are whole on every rank",
        "the trainer fuses as Megatron does: q, k and v by key-value head, gate with up, and linear attention's inputs",
        "the trainer holds in BF16 what is always served so, such as routers and sparse attention's indexer.wk",
    ]
