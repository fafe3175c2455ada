"""`fp8sync check`: whether a model's blocks line up between given parallel sizes."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated

import typer

from fp8sync.adapters.models import hub
from fp8sync.adapters.models.choice import Choice
from fp8sync.adapters.models.config import ModelConfig
from fp8sync.adapters.models.coverage import coverage
from fp8sync.adapters.models.fusion import word_for
from fp8sync.adapters.models.parallel import RolloutSizes, TrainerSizes
from fp8sync.adapters.preview.check import Findings
from fp8sync.adapters.preview.check import check as run_check
from fp8sync.adapters.preview.lookup import sharded_model
from fp8sync.cli import common

_NOT_KNOWN = "How this model is sharded is not known. The verdict assumes, from its layers' names:"


def check(
    model_dir: common.Model,
    trainer: Annotated[
        list[str] | None,
        typer.Option(help="Sizes of tp, pp, ep, etp, dp and cp, as in tp=2,ep=4; or fsdp. Repeatable."),
    ] = None,
    rollout: Annotated[
        list[str] | None, typer.Option(help="Sizes of tp, pp, dp and ep; ep is 1 or tp × dp. Repeatable.")
    ] = None,
    format: common.FormatName = None,
    only: common.Only = None,
    as_json: common.AsJson = False,
) -> None:
    """Tell, from config.json alone, whether quantized weights can go across byte for byte."""
    trainer_sizes = TrainerSizes.parse(*trainer or ())
    rollout_sizes = RolloutSizes.parse(*rollout or ())
    choice = Choice.of(format, only)
    model = ModelConfig.read(hub.locate(model_dir), may_be_foreign=format is not None).choosing(choice)
    verdict = run_check(model, trainer_sizes, rollout_sizes)
    common.tell(coverage(sharded_model(model).specs))
    if as_json:
        common.print_json(
            {
                "exact": verdict.exact,
                "problems": [problem._asdict() for problem in verdict.problems],
                "assumptions": list(verdict.assumptions),
                "max_bytes_per_receiver": max(verdict.bytes_received),
                "max_bytes_per_sender": max(verdict.bytes_sent),
                "bytes_per_receiver": verdict.bytes_received,
                "bytes_per_sender": verdict.bytes_sent,
            }
        )
    else:
        _explain(verdict)
    raise typer.Exit(0 if verdict.exact else 1)


def _explain(verdict: Findings) -> None:
    if not verdict.exact:
        print("Not exact:")
    elif verdict.quantized_to:
        word = " or ".join(map(word_for, verdict.quantized_to))
        print(f"Every {word} layer is quantized in the trainer, and goes across as {word}.")
    else:
        print("Exact: every tensor goes across byte for byte.")
    # A problem that repeats in every layer or expert is told once.
    alike: dict[tuple[str, str], list[str]] = defaultdict(list)
    for tensor, reason in verdict.problems:
        alike[_without_numbers(tensor), _without_numbers(reason)].append(tensor)
    for (_, reason), tensors in alike.items():
        others = f" and {len(tensors) - 1:,} like it" if len(tensors) > 1 else ""
        print(f"  {tensors[0]}{others}\n    {reason}")
    if verdict.assumptions:
        print("The verdict assumes:" if verdict.quantized_to else _NOT_KNOWN)
    for assumption in verdict.assumptions:
        print(f"  {assumption}")
    print(_traffic("trainer", "sends", verdict.bytes_sent))
    print(_traffic("rollout", "receives", verdict.bytes_received))


def _without_numbers(text: str) -> str:
    return re.sub(r"\.\d+\.", ".*.", text)


def _traffic(side: str, verb: str, bytes_by_rank: Sequence[int]) -> str:
    low = common.size(min(bytes_by_rank))
    high = common.size(max(bytes_by_rank))
    amount = low if low == high else f"{low} to {high}"
    who = f"Each of {len(bytes_by_rank):,} {side} ranks" if len(bytes_by_rank) > 1 else f"The {side}"
    return f"{who} {verb} {amount}."
