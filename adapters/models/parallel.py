"""Predicted layouts: the regions that each Megatron rank and each vLLM rank holds."""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import ClassVar, Self

from fp8sync.adapters.models.families import LAST, Band, Model, Parameter, Weight, cut
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import ALIGNED, BLOCK, Box, Region, TensorSpec

MAX_RANKS = 1 << 14
MAX_REGIONS = 1 << 23  # over all ranks of one side
_VOCABULARY_MULTIPLE = 64  # vLLM pads to this before it cuts


@dataclass(frozen=True)
class _Sizes:
    side: ClassVar[str]
    tp: int = 1
    pp: int = 1
    ep: int = 1
    dp: int = 1

    @classmethod
    def parse(cls, *texts: str) -> Self:
        """From, say, `tp=2,ep=4`. Several texts are merged."""
        keys = [field.name for field in fields(cls)]
        sizes: dict[str, int] = {}
        for item in filter(None, (item.strip() for item in ",".join(texts).split(","))):
            key, _, value = (part.strip().lower() for part in item.partition("="))
            if key not in keys or not re.fullmatch(r"[0-9]{1,9}", value) or not 0 < int(value) <= MAX_RANKS:
                raise InputError(
                    f"cannot read {item!r}: the {cls.side} takes {', '.join(keys)}, "
                    f"each from 1 to {MAX_RANKS:,}, as in tp=2,ep=4"
                )
            if sizes.setdefault(key, int(value)) != int(value):
                raise InputError(f"the {cls.side} is given both {key}={sizes[key]} and {key}={value}")
        return cls(**sizes)


@dataclass(frozen=True)
class TrainerSizes(_Sizes):
    """`etp` defaults to `tp`. There are as many replicas as `dp` and `cp` ask for, or as `ep` needs."""

    side = "trainer"
    etp: int = 0
    cp: int = 1

    @property
    def expert_tp(self) -> int:
        return self.etp or self.tp

    @property
    def stage_ranks(self) -> int:
        return math.lcm(self.tp * self.dp * self.cp, self.ep * self.expert_tp)


@dataclass(frozen=True)
class RolloutSizes(_Sizes):
    """Without expert parallelism, vLLM cuts each expert across all `tp * dp` ranks."""

    side = "rollout"

    def __post_init__(self) -> None:
        if self.ep not in (1, self.stage_ranks):
            raise InputError(f"the rollout's ep must be 1 or tp × dp = {self.stage_ranks}, not {self.ep}")

    @property
    def expert_tp(self) -> int:
        return self.stage_ranks // self.ep

    @property
    def stage_ranks(self) -> int:
        return self.tp * self.dp


Sizes = TrainerSizes | RolloutSizes


def _region(spec: TensorSpec, along_rows: bool, start: int, stop: int, offset: int = 0) -> Region:
    """`offset` is how far into the rank's own parameter the region starts; blocks are counted from there."""
    whole, phase = spec.box, (start - offset) % BLOCK if spec.format.block else 0
    if along_rows and len(spec.shape) > 1:
        return Region(spec, Box(start, 0, stop, whole.cols), (phase, 0))
    return Region(spec, Box(0, start, whole.rows, stop), (0, phase))


def _length(parameter: Parameter, weight: Weight) -> int:
    return weight.spec.shape[-1 if parameter.split == "cols" else 0]


def _require_divisible(parameter: Parameter, tp: int, side: str) -> None:
    for weight in parameter.weights:
        units = weight.heads or math.gcd(_length(parameter, weight), *weight.sections)
        if units % tp and not (weight.shared_heads and tp % units == 0):
            what = "heads" if weight.heads else parameter.split.replace("cols", "columns")
            raise InputError(f"the {side} cannot cut the {units} {what} of {weight.spec.name} across {tp} ranks")


def _vocabulary(spec: TensorSpec, rank: int, rows: int) -> list[Region]:
    start, stop = rank * rows, min(spec.shape[0], (rank + 1) * rows)
    return [_region(spec, True, start, stop)] if start < stop else []


def trainer_regions(parameter: Parameter, rank: int, tp: int) -> list[Region]:
    specs = [weight.spec for weight in parameter.weights]
    if parameter.split == "whole":
        return [Region(spec, spec.box, ALIGNED) for spec in specs]
    if parameter.split == "vocabulary":
        return _vocabulary(specs[0], rank, -(-specs[0].shape[0] // tp))
    _require_divisible(parameter, tp, "trainer")
    bands = parameter.bands(tp) if parameter.bands else [Band(0, 0, _length(parameter, parameter.weights[0]))]
    joined: list[Band] = []
    for band in cut(bands, rank, tp):
        if joined and (joined[-1].weight, joined[-1].stop) == band[:2]:
            band = band._replace(start=joined.pop().start)
        joined.append(band)
    offsets = itertools.accumulate((band.stop - band.start for band in joined), initial=0)
    along_rows = parameter.split == "rows"
    return [_region(specs[b.weight], along_rows, b.start, b.stop, at) for b, at in zip(joined, offsets, strict=False)]


def rollout_regions(parameter: Parameter, rank: int, tp: int) -> list[Region]:
    if parameter.split == "whole":
        return [Region(weight.spec, weight.spec.box) for weight in parameter.weights]
    if parameter.split == "vocabulary":
        spec = parameter.weights[0].spec
        padded = -(-spec.shape[0] // _VOCABULARY_MULTIPLE) * _VOCABULARY_MULTIPLE
        return _vocabulary(spec, rank, -(-padded // tp))
    _require_divisible(parameter, tp, "rollout")
    regions = []
    for weight in parameter.weights:
        parts, start = min(tp, weight.heads or tp), 0
        for length in weight.sections or (_length(parameter, weight),):
            low = start + rank * parts // tp * (length // parts)
            regions.append(_region(weight.spec, parameter.split == "rows", low, low + length // parts))
            start += length
    return regions


def _owners(count: int, ranks: int) -> list[int]:
    """The rank of each of `count` things; earlier ranks take the remainder."""
    return [rank for rank in range(ranks) for _ in range(count // ranks + (rank < count % ranks))]


def _stages(model: Model, pp: int, tied_twice: bool) -> list[list[Parameter]]:
    owners, stages = _owners(model.layers, pp), [list[Parameter]() for _ in range(pp)]
    for parameter in model.parameters:
        stages[owners[LAST if parameter.layer == LAST else parameter.layer]].append(parameter)
    if model.tied and tied_twice and pp > 1:
        stages[-1].append(model.parameters[0])
    return stages


def require_possible(model: Model, sizes: Sizes) -> None:
    """Raises if the model's layers or experts cannot be spread so."""
    side = sizes.side
    if sizes.stage_ranks * sizes.pp > MAX_RANKS:
        raise InputError(f"the {side} would have over {MAX_RANKS:,} ranks")
    if sizes.pp > model.layers:
        raise InputError(f"{model.layers} layers cannot fill {sizes.pp} pipeline stages")
    if sizes.ep > max(model.experts, 1) or (model.experts % sizes.ep and side == "trainer"):
        raise InputError(f"the {side} cannot spread {model.experts} experts over ep={sizes.ep}")


def require_manageable(model: Model, sizes: Sizes) -> None:
    """Raises if the layout would take minutes and gigabytes to work out."""
    on_a_rank = sum(len(each.weights) / (1 if each.expert is None else sizes.ep) for each in model.parameters)
    if (regions := round(on_a_rank * sizes.stage_ranks)) > MAX_REGIONS:
        raise InputError(
            f"the {sizes.side}'s ranks would hold {regions:,} tensors in all, and the limit is {MAX_REGIONS:,}: "
            "use fewer replicas, or a larger ep"
        )


def layouts(model: Model, sizes: Sizes) -> Iterator[list[Region]]:
    """The regions of each rank in turn, stage by stage."""
    require_possible(model, sizes)
    rollout = isinstance(sizes, RolloutSizes)
    regions_of = rollout_regions if rollout else trainer_regions
    owners = _owners(model.experts, sizes.ep)
    for stage in _stages(model, sizes.pp, tied_twice=rollout):
        dense = [[r for p in stage if p.expert is None for r in regions_of(p, t, sizes.tp)] for t in range(sizes.tp)]
        experts: list[list[Region]] = [[] for _ in range(sizes.ep * sizes.expert_tp)]
        for parameter in stage:
            for rank in range(sizes.expert_tp) if parameter.expert is not None else ():
                index = owners[parameter.expert or 0] * sizes.expert_tp + rank
                experts[index] += regions_of(parameter, rank, sizes.expert_tp)
        for rank in range(sizes.stage_ranks):
            yield dense[rank % sizes.tp] + experts[rank % len(experts)]
