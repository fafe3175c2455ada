"""Whether a pair of layouts is byte-exact, from a config alone."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fp8sync.adapters.models import parallel
from fp8sync.adapters.models.assumed import stored_name
from fp8sync.adapters.models.config import ModelConfig
from fp8sync.adapters.models.families import TRAINED_IN
from fp8sync.adapters.models.fusion import fused_groups, require_agreement, word_for
from fp8sync.adapters.models.obstacles import obstacle
from fp8sync.adapters.models.sharding import Model
from fp8sync.adapters.module.exchange import boxes_of_rows
from fp8sync.adapters.preview.advice import Side
from fp8sync.adapters.preview.lookup import sharded_model
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import BF16, Format, Region, TensorSpec, ceil_div
from fp8sync.bridge.plan.catalog import build_catalog
from fp8sync.bridge.plan.planner import Problem, plan

_FSDP_TYPES = "the parameters are BF16; as FP32 masters, those that stay unquantized take twice their bytes"
_ONE_SCALE = "the parameters are BF16; quantized ones are refused where shards or fused parts differ in a shared scale"


@dataclass(frozen=True)
class Findings:
    """Bytes include scales and unquantized tensors, and are by rank. The verdict rests on the `assumptions`."""

    problems: list[Problem]
    bytes_sent: list[int]
    bytes_received: list[int]
    assumptions: Sequence[str] = ()
    quantized_to: Sequence[Format] = ()  # the formats, if the trainer's parameters are taken to be unquantized

    @property
    def exact(self) -> bool:
        return not self.problems


def check(config: ModelConfig, trainer: parallel.TrainerSizes, rollout: parallel.RolloutSizes) -> Findings:
    """Runs the real planner on predicted layouts. Bytes sent are for one engine, with no relay and no colocation."""
    model = sharded_model(config)
    if config.choice.only_experts and not model.experts:
        raise InputError("only the experts are to be quantized, but this model has no routed experts")
    for sizes in (trainer, rollout):
        parallel.require_possible(model, sizes)
        parallel.require_manageable(model, sizes)
    manifests = list(_fsdp_layouts(model, trainer) if trainer.fsdp else parallel.layouts(model, trainer))
    manifests = [_in_whole_blocks(regions) for regions in manifests]
    catalog = build_catalog(manifests)
    sent = [0] * len(manifests)
    received = []
    reasons: dict[str, str] = {}
    offered = {entry.spec.name: entry.spec for entry in catalog.entries}
    for regions in parallel.layouts(model, rollout):
        if trainer.fsdp:
            regions = [Region(offered[region.spec.name], region.box, region.grid) for region in regions]
        received.append(sum(region.box.nbytes(region.spec.format, region.grid) for region in regions))
        result = plan(catalog, regions, regrid=True)
        reasons |= {stored_name(tensor): reason for tensor, reason in result.problems}
        for sender, piece, _, _ in result.moves:
            sent[sender] += piece.box.nbytes(piece.spec.format, piece.grid)
    reasons |= _reasons(model, trainer, rollout)
    problems = [Problem(*problem) for problem in reasons.items()]
    formats = list(dict.fromkeys(spec.format for spec in offered.values() if spec.format.block))
    if config.declared and not (formats or problems or model.unfit or config.declared.is_blockwise):
        raise InputError(f"the quantization_config of {config.where} quantizes no layer")
    is_quantized_by_us = bool(trainer.fsdp) or not set(formats) <= set(TRAINED_IN)
    assumptions = [*model.assumptions, _FSDP_TYPES] if trainer.fsdp else list(model.assumptions)
    if not trainer.fsdp and any(format.shared_plane is not None for format in formats):
        assumptions.append(_ONE_SCALE)
    return Findings(problems, sent, received, assumptions, formats if is_quantized_by_us else ())


def _in_whole_blocks(regions: list[Region]) -> list[Region]:
    """No trainer can offer a cut through a block that cannot be partial. To count its bytes, the cut is moved."""
    moved = []
    for region in regions:
        if region.splits_a_block:
            _, width = region.spec.format.unit
            box = region.box
            region = Region(region.spec, box._replace(left=box.left // width * width, right=box.right // width * width))
        moved.append(region)
    return moved


def _fsdp_layouts(model: Model, sizes: parallel.TrainerSizes) -> Iterator[list[Region]]:
    """What each FSDP2 rank sends, once the cut bands are put together, in the formats that it goes in."""
    unfit = dict(_unfit(model))
    shards: list[list[Region]] = [[] for _ in range(sizes.fsdp)]
    for parameter in model.parameters:
        for weight in parameter.weights:
            spec = TensorSpec(weight.spec.name, weight.spec.shape, BF16) if weight.spec.name in unfit else weight.spec
            if parameter.expert is not None:  # transformers stacks the experts, and FSDP2 cuts between them
                shards[parameter.expert // ceil_div(model.experts, sizes.fsdp)].append(Region(spec, spec.box))
                continue
            for regions, box in zip(shards, boxes_of_rows(spec.shape, sizes.fsdp), strict=True):
                regions.append(Region(spec, box))
    for rank in range(sizes.stage_ranks):
        yield shards[rank % sizes.fsdp]


def _reasons(model: Model, trainer: parallel.TrainerSizes, rollout: parallel.RolloutSizes) -> dict[str, str]:
    """A tensor is exact if both sides hold it in one format, and neither cuts a block."""
    found = list(Side(model, rollout).problems().items())
    if not trainer.fsdp:  # FSDP's parameters are unquantized, so they have no blocks to cut or to lose
        found = [*Side(model, trainer).problems().items(), *found]
        found += [(tensor, f"{reason}, so it is served in BF16") for tensor, reason in _unfit(model)]
        found += _mixed(model)
    reasons: dict[str, dict[str, None]] = defaultdict(dict)
    for tensor, reason in found:
        reasons[stored_name(tensor)][reason] = None
    return {tensor: "; ".join(parts) for tensor, parts in reasons.items()}


def _unfit(model: Model) -> Iterator[tuple[str, str]]:
    """The tensors for which a format is asked that vLLM cannot run them in."""
    yield from model.unfit.items()
    if model.assumptions:  # outside the table, all such tensors are on that list
        return
    for group in fused_groups(model.specs):
        require_agreement(group)
        format = next(iter(group.values())).format
        if format.block and (reason := obstacle(group, format=format)):
            yield from ((spec.name, reason) for spec in group.values())


def _mixed(model: Model) -> Iterator[tuple[str, str]]:
    """The tensors that the engine holds in BF16, and that share one of the trainer's parameters with others."""
    for parameter in model.parameters:
        quantized = [weight.spec for weight in parameter.weights if weight.spec.format in TRAINED_IN]
        for weight in parameter.weights if quantized else ():
            if not weight.spec.format.block:
                other = f"{word_for(quantized[0].format)} {quantized[0].name}"
                reason = f"it is served in BF16, but the trainer holds it in one parameter with the {other}"
                yield weight.spec.name, f"{reason}, so one of the two is converted on the way"
