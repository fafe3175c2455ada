"""Predicted layouts: the regions that each Megatron rank and each vLLM rank holds."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from typing import ClassVar, Self

from fp8sync.adapters.models.sharding import LAST, Band, Model, Parameter, Weight, cut
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import ALIGNED, Box, Region, TensorSpec, ceil_div, round_up

MAX_RANKS = 1 << 14
MAX_REGIONS = 1 << 23  # over all ranks of one side
_VOCABULARY_MULTIPLE = 64  # vLLM pads to this before it cuts


@dataclass(frozen=True)
class _Sizes:
    """The sizes of tensor, pipeline, expert and data parallelism on one side."""

    side: ClassVar[str]
    tp: int = 1
    pp: int = 1
    ep: int = 1
    dp: int = 1

    @classmethod
    def parse(cls, *texts: str) -> Self:
        """Read sizes from, say, `tp=2,ep=4`. Several texts are merged."""
        keys = [field.name for field in fields(cls)]
        sizes: dict[str, int] = {}
        for item in map(str.strip, ",".join(texts).split(",")):
            if not item:
                continue
            key, _, value = (part.strip().lower() for part in item.partition("="))
            is_size = re.fullmatch(r"[0-9]{1,9}", value) and 0 < int(value) <= MAX_RANKS
            if key not in keys or not is_size:
                raise InputError(
                    f"cannot read {item!r}: the {cls.side} takes {', '.join(keys)}, "
                    f"each from 1 to {MAX_RANKS:,}, as in tp=2,ep=4"
                )
            if sizes.setdefault(key, int(value)) != int(value):
                raise InputError(f"the {cls.side} is given both {key}={sizes[key]} and {key}={value}")
        return cls(**sizes)


@dataclass(frozen=True)
class TrainerSizes(_Sizes):
    """Megatron's sizes. `etp` defaults to `tp`. There are as many replicas as `dp` and `cp` ask for, or `ep` needs."""

    side = "trainer"
    etp: int = 0
    cp: int = 1
    fsdp: int = 0  # in place of all of Megatron's: the number of ranks that share each weight's rows

    def __post_init__(self) -> None:
        if self.fsdp and (max(self.tp, self.pp, self.ep, self.cp) > 1 or self.etp):
            raise InputError("fsdp goes with none of Megatron's sizes, but with dp for its replicas")

    @property
    def expert_tp(self) -> int:
        return self.etp or self.tp

    @property
    def stage_ranks(self) -> int:
        if self.fsdp:
            return self.fsdp * self.dp
        return math.lcm(self.tp * self.dp * self.cp, self.ep * self.expert_tp)


@dataclass(frozen=True)
class RolloutSizes(_Sizes):
    """vLLM's sizes. Without expert parallelism, it cuts each expert across all `tp * dp` ranks."""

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
    """A range of a tensor's rows or columns.

    `offset` is how far into the rank's own parameter the region starts; blocks are counted from there.
    """
    # Only a partial block lets a region have a grid of its own.
    has_own_grid = spec.format.block is not None and spec.format.scheme.has_partial_blocks
    row_phase, col_phase = spec.format.grid_at(start - offset, start - offset) if has_own_grid else ALIGNED
    if along_rows and len(spec.shape) > 1:
        return Region(spec, Box(start, 0, stop, spec.box.cols), (row_phase, 0))
    return Region(spec, Box(0, start, spec.box.rows, stop), (0, col_phase))


def _length(parameter: Parameter, weight: Weight) -> int:
    """The size of `weight` along the dimension that is cut."""
    return weight.spec.shape[-1 if parameter.split == "cols" else 0]


def _require_divisible(parameter: Parameter, tp: int, side: str) -> None:
    for weight in parameter.weights:
        units = weight.heads or math.gcd(_length(parameter, weight), *weight.sections)
        can_replicate = weight.shared_heads and tp % units == 0
        if units % tp and not can_replicate:
            what = "heads" if weight.heads else parameter.split.replace("cols", "columns")
            raise InputError(f"the {side} cannot cut the {units} {what} of {weight.spec.name} across {tp} ranks")


def _vocabulary(spec: TensorSpec, rank: int, rows: int) -> list[Region]:
    """A rank's part of a table of which each rank has `rows` rows. The last ranks may hold only padding."""
    start = rank * rows
    stop = min(spec.shape[0], start + rows)
    return [_region(spec, True, start, stop)] if start < stop else []


def _joined(bands: Iterable[Band]) -> list[Band]:
    """`bands`, with those that continue each other in one weight made into one."""
    joined: list[Band] = []
    for band in bands:
        if joined and joined[-1].weight == band.weight and joined[-1].stop == band.start:
            joined[-1] = joined[-1]._replace(stop=band.stop)
        else:
            joined.append(band)
    return joined


def trainer_regions(parameter: Parameter, rank: int, tp: int) -> list[Region]:
    """What one of Megatron's `tp` tensor-parallel ranks holds of `parameter`."""
    specs = [weight.spec for weight in parameter.weights]
    if parameter.split == "whole":
        return [Region(spec, spec.box, ALIGNED) for spec in specs]
    if parameter.split == "vocabulary":
        (table,) = specs
        return _vocabulary(table, rank, ceil_div(table.shape[0], tp))
    _require_divisible(parameter, tp, "trainer")
    bands = parameter.bands(tp) if parameter.bands else [Band(0, 0, _length(parameter, parameter.weights[0]))]
    regions = []
    offset = 0
    for weight, start, stop in _joined(cut(bands, rank, tp)):
        regions.append(_region(specs[weight], parameter.split == "rows", start, stop, offset))
        offset += stop - start
    return regions


def rollout_regions(parameter: Parameter, rank: int, tp: int) -> list[Region]:
    """What one of vLLM's `tp` tensor-parallel ranks holds of `parameter`."""
    if parameter.split == "whole":
        return [Region(weight.spec, weight.spec.box) for weight in parameter.weights]
    if parameter.split == "vocabulary":
        spec = parameter.weights[0].spec
        padded = round_up(spec.shape[0], _VOCABULARY_MULTIPLE)
        return _vocabulary(spec, rank, ceil_div(padded, tp))
    _require_divisible(parameter, tp, "rollout")
    regions = []
    for weight in parameter.weights:
        # With fewer heads than ranks, several ranks get the same part.
        parts = min(tp, weight.heads or tp)
        own_part = rank * parts // tp
        section_start = 0
        for length in weight.sections or (_length(parameter, weight),):
            part_length = length // parts
            start = section_start + own_part * part_length
            regions.append(_region(weight.spec, parameter.split == "rows", start, start + part_length))
            section_start += length
    return regions


def _owners(count: int, ranks: int) -> list[int]:
    """The rank of each of `count` things; earlier ranks take the remainder."""
    each, remainder = divmod(count, ranks)
    owners = []
    for rank in range(ranks):
        taken = each + 1 if rank < remainder else each
        owners += [rank] * taken
    return owners


def _stages(model: Model, pp: int, tied_twice: bool) -> list[list[Parameter]]:
    """The parameters of each pipeline stage. With `tied_twice`, the last stage also holds a tied embedding."""
    stage_of_layer = _owners(model.layers, pp)
    stages: list[list[Parameter]] = [[] for _ in range(pp)]
    for parameter in model.parameters:
        stage = stage_of_layer[-1] if parameter.layer == LAST else stage_of_layer[parameter.layer]
        stages[stage].append(parameter)
    if model.tied and tied_twice and pp > 1:
        embedding = model.parameters[0]
        stages[-1].append(embedding)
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
    sharing_experts = getattr(sizes, "fsdp", 0) or sizes.ep
    on_a_rank = sum(len(each.weights) / (1 if each.expert is None else sharing_experts) for each in model.parameters)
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
        dense: list[list[Region]] = [[] for _ in range(sizes.tp)]
        for rank, regions in enumerate(dense):
            for parameter in stage:
                if parameter.expert is None:
                    regions += regions_of(parameter, rank, sizes.tp)
        experts: list[list[Region]] = [[] for _ in range(sizes.ep * sizes.expert_tp)]
        for parameter in stage:
            if parameter.expert is not None:
                first = owners[parameter.expert] * sizes.expert_tp
                for rank in range(sizes.expert_tp):
                    experts[first + rank] += regions_of(parameter, rank, sizes.expert_tp)
        # Further ranks of the stage are replicas of these.
        for rank in range(sizes.stage_ranks):
            yield dense[rank % sizes.tp] + experts[rank % len(experts)]
