"""Whether a pair of layouts is byte-exact, from a config alone."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fp8sync.adapters.models import parallel
from fp8sync.adapters.models.advice import Side
from fp8sync.adapters.models.assumed import stored_name
from fp8sync.adapters.models.config import ModelConfig
from fp8sync.adapters.models.families import Model
from fp8sync.adapters.models.fusion import fused_groups, require_agreement
from fp8sync.adapters.models.lookup import sharded_model
from fp8sync.adapters.models.obstacles import obstacle
from fp8sync.bridge.plan.catalog import build_catalog
from fp8sync.bridge.plan.planner import Problem, plan


@dataclass(frozen=True)
class Verdict:
    """Bytes include scales and unquantized tensors, and are by rank. The verdict rests on the `assumptions`."""

    problems: list[Problem]
    bytes_sent: list[int]
    bytes_received: list[int]
    assumptions: Sequence[str] = ()

    @property
    def exact(self) -> bool:
        return not self.problems


def check(config: ModelConfig, trainer: parallel.TrainerSizes, rollout: parallel.RolloutSizes) -> Verdict:
    """Runs the real planner on predicted layouts. Bytes sent are for one engine, with no relay and no colocation."""
    model = sharded_model(config)
    for sizes in (trainer, rollout):
        parallel.require_possible(model, sizes)
        parallel.require_manageable(model, sizes)
    manifests = list(parallel.layouts(model, trainer))
    catalog = build_catalog(manifests)
    sent = [0] * len(manifests)
    received = []
    reasons: dict[str, str] = {}
    for regions in parallel.layouts(model, rollout):
        received.append(sum(region.box.nbytes(region.spec.format, region.grid) for region in regions))
        result = plan(catalog, regions, regrid=True)
        reasons |= {stored_name(tensor): reason for tensor, reason in result.problems}
        for sender, piece, _, _ in result.moves:
            sent[sender] += piece.box.nbytes(piece.spec.format, piece.grid)
    reasons |= _reasons(model, trainer, rollout)
    return Verdict([Problem(*problem) for problem in reasons.items()], sent, received, model.assumptions)


def _reasons(model: Model, trainer: parallel.TrainerSizes, rollout: parallel.RolloutSizes) -> dict[str, str]:
    """A tensor is exact if both sides hold it in one format, and neither cuts a block."""
    found = (
        *Side(model, trainer).problems().items(),
        *Side(model, rollout).problems().items(),
        *((tensor, f"{reason}, so it is served in BF16") for tensor, reason in _unfit(model)),
        *_mixed(model),
    )
    reasons: dict[str, dict[str, None]] = defaultdict(dict)
    for tensor, reason in found:
        reasons[stored_name(tensor)][reason] = None
    return {tensor: "; ".join(parts) for tensor, parts in reasons.items()}


def _unfit(model: Model) -> Iterator[tuple[str, str]]:
    """The tensors that are FP8 in the trainer, and that vLLM cannot run so."""
    if model.unfit is not None:
        yield from model.unfit.items()
        return
    for group in fused_groups(model.specs):
        require_agreement(group)
        if next(iter(group.values())).format.block and (reason := obstacle(group)):
            yield from ((spec.name, reason) for spec in group.values())


def _mixed(model: Model) -> Iterator[tuple[str, str]]:
    """The tensors that the engine holds in BF16, and that share one of the trainer's parameters with FP8."""
    for parameter in model.parameters:
        quantized = [weight.spec.name for weight in parameter.weights if weight.spec.format.block]
        for weight in parameter.weights if quantized else ():
            if not weight.spec.format.block:
                reason = f"it is served in BF16, but the trainer holds it in one parameter with the FP8 {quantized[0]}"
                yield weight.spec.name, f"{reason}, so one of the two is converted on the way"
