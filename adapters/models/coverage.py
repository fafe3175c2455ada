"""Saying in one line how much of a model is quantized, and why if that is little."""

import math
from collections.abc import Collection, Sequence

from fp8sync.adapters.models.obstacles import obstacles, unquantized_by_kind
from fp8sync.adapters.models.quantization import stored_layers
from fp8sync.adapters.models.spellings import ServedLayers
from fp8sync.bridge.errors import some
from fp8sync.bridge.formats import FP8, FP8_CHANNEL, TensorSpec

NOTHING = "0% of the model's weights are quantized"
_WORTH_TELLING = 0.1  # of the model, in layers that another format could take


def coverage(specs: Sequence[TensorSpec], layers: ServedLayers | None = None) -> str:
    """For the model with these `layers`, by default those that `specs` are stored in."""
    layers = layers or stored_layers(specs)
    total = max(1, sum(math.prod(spec.shape) for spec in specs))

    def share(names: Collection[str]) -> float:
        return sum(math.prod(spec.shape) for name in names for spec in layers.groups[name].values()) / total

    formats = list(dict.fromkeys(layers.formats.values())) or [FP8]
    words = " and ".join(dict.fromkeys(format.scheme.name for format in formats))
    line = (
        f"{share(layers.formats):.0%} of the model's weights are quantized, to {words}" if layers.formats else NOTHING
    )

    never = unquantized_by_kind(specs)
    left = [
        name for name, group in layers.groups.items() if name not in layers.formats and never.keys().isdisjoint(group)
    ]
    unfit = obstacles(specs, layers.groups, dict.fromkeys(left, formats[0]))
    if share(unfit) < _WORTH_TELLING:
        return line
    kinds = list(dict.fromkeys(module.rpartition(".")[2] for name in unfit for module in layers.groups[name]))
    line += f". vLLM cannot run {some(kinds)} so: {next(iter(unfit.values()))}"
    gained = unfit.keys() - obstacles(specs, layers.groups, dict.fromkeys(unfit, FP8_CHANNEL)).keys()
    if gained:
        line += f". The format fp8-channel would take {share([*layers.formats, *gained]):.0%}"
    return line
