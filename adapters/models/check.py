"""Whether a pair of layouts is byte-exact, from a config alone."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from fp8sync.adapters.models import parallel
from fp8sync.adapters.models.config import ModelConfig
from fp8sync.adapters.models.families import Model, Parameter, describe
from fp8sync.adapters.models.quantization import fused_groups, obstacle, require_agreement
from fp8sync.bridge.catalog import build_catalog
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import ALIGNED, BLOCK, Region
from fp8sync.bridge.planner import Problem, plan

_SIZES_TRIED = range(1, 65)
_Cut = Callable[[Parameter, int, int], list[Region]]


@dataclass(frozen=True)
class Verdict:
    """Bytes include scales and unquantized tensors, and are by rank."""

    problems: list[Problem]
    bytes_sent: list[int]
    bytes_received: list[int]

    @property
    def exact(self) -> bool:
        return not self.problems


def check(config: ModelConfig, trainer: parallel.TrainerSizes, rollout: parallel.RolloutSizes) -> Verdict:
    """Runs the real planner on predicted layouts. Bytes sent are for one engine, with no relay and no colocation."""
    model = describe(config)
    manifests = list(parallel.layouts(model, trainer))
    catalog = build_catalog(manifests)
    sent, received, refused = [0] * len(manifests), [], dict[str, str]()
    for regions in parallel.layouts(model, rollout):
        received.append(sum(region.box.nbytes(region.spec.format, region.grid) for region in regions))
        result = plan(catalog, regions, regrid=True)
        refused |= dict(result.problems)
        for sender, piece, _, _ in result.moves:
            sent[sender] += piece.box.nbytes(piece.spec.format, piece.grid)
    problems = refused | _problems(model, trainer, rollout)
    return Verdict([Problem(*problem) for problem in problems.items()], sent, received)


def _problems(model: Model, trainer: parallel.TrainerSizes, rollout: parallel.RolloutSizes) -> dict[str, str]:
    """A tensor is exact if neither side cuts a block. Layers of one kind are cut alike, so each kind is tried once."""
    problems, known = dict[str, str](), dict[object, dict[int, str]]()
    for parameter in model.parameters:
        specs = [weight.spec for weight in parameter.weights]
        if len({spec.format for spec in specs}) > 1:
            require_agreement({spec.name.removesuffix(".weight"): spec for spec in specs})
        kind = re.sub(r"\d+", "", specs[0].name), specs[0].shape, specs[0].format
        if kind not in known:
            known[kind] = _reasons(parameter, trainer, rollout)
        problems |= {specs[index].name: reason for index, reason in known[kind].items()}
    for group in fused_groups(model.specs):
        require_agreement(group)
        if next(iter(group.values())).format.block and (reason := obstacle(group)):
            reason += ", so it is served in BF16"
            problems |= {
                spec.name: "; ".join(filter(None, (problems.get(spec.name), reason))) for spec in group.values()
            }
    return problems


def _reasons(parameter: Parameter, trainer: parallel.TrainerSizes, rollout: parallel.RolloutSizes) -> dict[int, str]:
    expert = parameter.expert is not None
    sides: list[tuple[str, _Cut, str, int]] = [
        ("trainer", parallel.trainer_regions, "etp" if expert else "tp", trainer.expert_tp if expert else trainer.tp),
        ("rollout", parallel.rollout_regions, "tp", rollout.expert_tp if expert else rollout.tp),
    ]
    reasons: dict[int, list[str]] = {}
    for side, cut, key, size in sides:
        if not (straddling := _straddling(parameter, cut, size)):
            continue
        good = [str(tried) for tried in _SIZES_TRIED if _straddling(parameter, cut, tried) == set()]
        if not good:
            reason = f"the {side} fuses it with its neighbours inside a {BLOCK}x{BLOCK} block at every parallel size; "
            reason += "sync with regrid=True, or train this layer in BF16"
        else:
            reason = f"at {key}={size}, the {side} cuts it inside a {BLOCK}x{BLOCK} block; "
            reason += f"{key} {' or '.join(good)} would work" + ", as would expert parallelism (ep)" * expert
        for index in straddling:
            reasons.setdefault(index, []).append(reason)
    return {index: "; ".join(parts) for index, parts in sorted(reasons.items())}


def _straddling(parameter: Parameter, cut: _Cut, tp: int) -> set[int] | None:
    """The indices of the weights of which some shard starts inside a block. None if `tp` cannot cut it at all."""
    try:
        regions = [region for rank in range(tp) for region in cut(parameter, rank, tp) if region.spec.format.block]
    except InputError:
        return None
    names = {r.spec.name for r in regions if r.grid != ALIGNED or r.box.top % BLOCK or r.box.left % BLOCK}
    return {index for index, weight in enumerate(parameter.weights) if weight.spec.name in names}
