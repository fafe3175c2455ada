"""Which tensors one side cuts inside a block, and which parallel sizes would cut none."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from fp8sync.adapters.models import parallel
from fp8sync.adapters.models.sharding import Model, Parameter
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import ALIGNED, Format

_SIZES_TRIED = range(1, 65)
_Kind = tuple[object, ...]


class Side:
    """The trainer's or the rollout's cuts. Layers of one kind are cut alike, so each kind is tried once."""

    def __init__(self, model: Model, sizes: parallel.Sizes) -> None:
        self._model = model
        self._sizes = sizes
        self._kinds = [_kind(parameter) for parameter in model.parameters]
        self._examples = dict(zip(self._kinds, model.parameters, strict=True))
        self._tried: dict[tuple[_Kind, int], set[int] | None] = {}

    def problems(self) -> dict[str, str]:
        """The reason for each tensor of which some shard starts inside a block."""
        cut = {kind: self._straddling(kind, self._ranks(kind, self._sizes)) for kind in self._examples}
        reasons = {kind: self._reason(kind) for kind, weights in cut.items() if weights}
        return {
            parameter.weights[index].spec.name: reasons[kind]
            for kind, parameter in zip(self._kinds, self._model.parameters, strict=True)
            for index in sorted(cut[kind] or ())
        }

    def _reason(self, kind: _Kind) -> str:
        side = self._sizes.side
        format = next(weight.spec.format for weight in self._examples[kind].weights if weight.spec.format.block)
        block = "a {}x{} block".format(*format.unit)
        way_out = _way_out(format)
        if not self._is_curable(kind):
            return f"the {side} fuses it with its neighbours inside {block} at every parallel size; {way_out}"
        is_expert = self._examples[kind].expert is not None
        if not is_expert:
            key = "tp"
        elif side == "trainer":
            key = "etp"
        else:
            key = "tp" if self._sizes.dp == 1 else "tp × dp"
        advice = self._trainer_advice(is_expert) if side == "trainer" else self._rollout_advice(is_expert)
        advice = advice or f"no size suits every layer: {way_out}"
        return f"at {key}={self._ranks(kind, self._sizes)}, the {side} cuts it inside {block}; {advice}"

    def _trainer_advice(self, is_expert: bool) -> str | None:
        if is_expert and (sizes := [size for size in _SIZES_TRIED if self._passes(etp=size)]):
            return f"etp {_either(sizes)} would work, and expert parallelism (ep) can spread the experts instead"
        if sizes := [size for size in _SIZES_TRIED if self._passes(tp=size)]:
            return f"tp {_either(sizes)} would work"
        if sizes := [size for size in _SIZES_TRIED if self._passes(tp=size, etp=1)]:
            return f"with etp=1, tp {_either(sizes)} would work"
        return None

    def _rollout_advice(self, is_expert: bool) -> str | None:
        def with_whole_experts(tp: int) -> bool:
            return self._passes(tp=tp, ep=tp * self._sizes.dp)

        spreads_experts = self._sizes.ep > 1
        sizes = [size for size in _SIZES_TRIED if self._passes(tp=size, ep=1)] if not spreads_experts else []
        if sizes and is_expert and with_whole_experts(self._sizes.tp):
            return f"tp {_either(sizes)} would work, as would expert parallelism (ep)"
        if sizes:
            return f"tp {_either(sizes)} would work"
        if sizes := [size for size in _SIZES_TRIED if with_whole_experts(size)]:
            return f"with expert parallelism (ep), tp {_either(sizes)} would work"
        return None

    def _passes(self, **changes: Any) -> bool:
        """Whether the side can be laid out with these sizes, and then cuts no block that any size leaves whole."""
        try:
            sizes = replace(self._sizes, **changes)
            parallel.require_possible(self._model, sizes)
        except InputError:
            return False
        for kind in self._examples:
            cut = self._straddling(kind, self._ranks(kind, sizes))
            if cut is None or (cut and self._is_curable(kind)):
                return False
        return True

    def _is_curable(self, kind: _Kind) -> bool:
        return any(self._straddling(kind, size) == set() for size in _SIZES_TRIED)

    def _ranks(self, kind: _Kind, sizes: parallel.Sizes) -> int:
        return sizes.tp if self._examples[kind].expert is None else sizes.expert_tp

    def _straddling(self, kind: _Kind, ranks: int) -> set[int] | None:
        """The indices of the weights of which some shard starts inside a block. None if `ranks` cannot share it."""
        if (kind, ranks) not in self._tried:
            self._tried[kind, ranks] = self._try(self._examples[kind], ranks)
        return self._tried[kind, ranks]

    def _try(self, parameter: Parameter, ranks: int) -> set[int] | None:
        cut = parallel.trainer_regions if self._sizes.side == "trainer" else parallel.rollout_regions
        try:
            regions = [region for rank in range(ranks) for region in cut(parameter, rank, ranks)]
        except InputError:
            return None
        names = {
            region.spec.name
            for region in regions
            if region.grid != ALIGNED or region.spec.format.grid_at(region.box.top, region.box.left) != ALIGNED
        }
        return {index for index, weight in enumerate(parameter.weights) if weight.spec.name in names}


def _way_out(format: Format) -> str:
    if format.scheme.has_partial_blocks:
        return "sync with regrid=True, or train this layer in BF16"
    return "put this layer on the ignore list"


def _kind(parameter: Parameter) -> _Kind:
    name = re.sub(r"[.\[]\d+", "", parameter.weights[0].spec.name)
    return name, *((weight.spec.shape, weight.spec.format, weight.heads) for weight in parameter.weights)


def _either(sizes: Iterable[int]) -> str:
    return " or ".join(map(str, sizes))
