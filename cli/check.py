"""fp8sync check"""

import re
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import typer

from fp8sync.adapters.models.check import Verdict
from fp8sync.adapters.models.check import check as run_check
from fp8sync.adapters.models.config import ModelConfig
from fp8sync.adapters.models.parallel import RolloutSizes, TrainerSizes
from fp8sync.cli import common


def check(
    model_dir: Annotated[Path, typer.Argument(help="A folder with a config.json.")],
    trainer: Annotated[str, typer.Option(help="Sizes of tp, pp, ep, etp, dp and cp, as in tp=2,ep=4.")] = "",
    rollout: Annotated[str, typer.Option(help="Sizes of tp, pp, dp and ep; ep is 1 or tp × dp.")] = "",
    as_json: common.AsJson = False,
) -> None:
    """Tell, from config.json alone, whether blockwise-FP8 parameters can go across byte for byte."""
    verdict = run_check(ModelConfig.read(model_dir), TrainerSizes.parse(trainer), RolloutSizes.parse(rollout))
    if as_json:
        common.print_json(
            {
                "exact": verdict.exact,
                "problems": [problem._asdict() for problem in verdict.problems],
                "max_bytes_per_receiver": max(verdict.bytes_received),
                "max_bytes_per_sender": max(verdict.bytes_sent),
                "bytes_per_receiver": verdict.bytes_received,
                "bytes_per_sender": verdict.bytes_sent,
            }
        )
    else:
        _explain(verdict)
    raise typer.Exit(int(not verdict.exact))


def _explain(verdict: Verdict) -> None:
    print("Exact: every tensor goes across byte for byte." if verdict.exact else "Not exact:")
    alike: dict[tuple[str, str], list[str]] = defaultdict(list)
    for tensor, reason in verdict.problems:
        alike[re.sub(r"\.\d+\.", ".*.", tensor), re.sub(r"\.\d+\.", ".*.", reason)].append(tensor)
    for (_, reason), tensors in alike.items():
        print(f"  {tensors[0]}" + f" and {len(tensors) - 1:,} like it" * (len(tensors) > 1) + f"\n    {reason}")
    for side, verb, sizes in (
        ("trainer", "sends", verdict.bytes_sent),
        ("rollout", "receives", verdict.bytes_received),
    ):
        low, high = common.size(min(sizes)), common.size(max(sizes))
        who = f"Each of {len(sizes):,} {side} ranks" if len(sizes) > 1 else f"The {side}"
        print(f"{who} {verb} {low}" + f" to {high}" * (low != high) + ".")
