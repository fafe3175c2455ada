"""Storing stacks of experts one expert at a time, since only so does vLLM load their scales in every format."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from fp8sync.adapters.models.fusion import Group
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import FP8, Box, Format


class Projection(NamedTuple):
    """One expert's [out, in] matrix, and where its stack has it."""

    name: str
    shape: tuple[int, int]
    box: Box


class Unstacked(NamedTuple):
    projections: Mapping[str, list[Projection]]  # by the name of the stack
    transposed: bool  # the stacks are [experts, in, out]


def loads_whole(experts: str, group: Group, method: str, format: Format) -> bool:
    """Whether vLLM finds the scales of these stacks as they are, in a checkpoint with this `quant_method`."""
    is_blockwise = (method, format.scheme) == ("fp8", FP8.scheme)
    return method == "mxfp4" or (is_blockwise and _granites(experts)[0] not in group)


def loads_as_layers(layers: Iterable[str]) -> bool:
    """Whether vLLM wants this model's stacks whole, and named as linear layers are. ZAYA's loader does."""
    return any(".router_mlp." in name for name in layers)


def _granites(experts: str) -> tuple[str, str]:
    """Granite's stacks lie beside the router."""
    block = experts.removesuffix(".experts")
    return f"{block}.input_linear", f"{block}.output_linear"


def unstack(experts: str, group: Group) -> Unstacked:
    """The projections of the stacks `gate_up_proj` and `down_proj`. Their shapes tell which way round they lie."""
    usual = f"{experts}.gate_up_proj", f"{experts}.down_proj"
    both, down = map(group.get, usual if usual[0] in group else _granites(experts))
    if both is None or down is None or len(group) > 2:
        raise _unknown(experts, group)
    count, rows, cols = down.shape
    transposed = both.shape == (count, cols, 2 * rows)
    if not transposed and both.shape != (count, 2 * cols, rows):
        raise _unknown(experts, group)
    hidden, width = (cols, rows) if transposed else (rows, cols)
    projections: dict[str, list[Projection]] = {both.name: [], down.name: []}
    for expert in range(count):
        for half, part in enumerate(("gate_proj", "up_proj")):
            if transposed:
                box = Box(expert * hidden, half * width, (expert + 1) * hidden, (half + 1) * width)
            else:
                box = Box((2 * expert + half) * width, 0, (2 * expert + half + 1) * width, hidden)
            projections[both.name].append(Projection(f"{experts}.{expert}.{part}.weight", (width, hidden), box))
        box = Box(expert * rows, 0, (expert + 1) * rows, cols)
        projections[down.name].append(Projection(f"{experts}.{expert}.down_proj.weight", (hidden, width), box))
    return Unstacked(projections, transposed)


def _unknown(experts: str, group: Group) -> InputError:
    stacks = " and ".join(f"{module} {list(spec.shape)}" for module, spec in group.items())
    return InputError(f"it is not known how vLLM would load the scales of {stacks}: ignore {experts}, or use fp8-block")
