"""The short form of the fault campaign, and fuzzing of all that a peer can send."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from fp8sync.adapters.tensors import TensorSource
from fp8sync.bridge import PeerError, RefusedError
from fp8sync.bridge.formats import BF16, FP8, Box, Format, Recipe, TensorSpec
from fp8sync.bridge.payload.route import Route
from fp8sync.bridge.plan.catalog import MAX_TENSORS, Catalog, Entry
from fp8sync.bridge.protocol.messages import Piece
from tests.support import oracle


def module(*arguments):
    done = subprocess.run(
        [sys.executable, "-m", *arguments], capture_output=True, text=True, cwd=Path(__file__).parents[2]
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_no_fault_hangs_mixes_versions_or_spoils_the_next_sync():
    output = module("tests.campaign", "--faults=40", "--seed=1", "--workers=3")
    assert "WRONG" not in output and sum(json.loads(output)["outcomes"].values()) == 40, output


def test_mutated_messages_give_only_typed_errors_under_a_memory_cap():
    outcomes = json.loads(module("tests.fuzz"))
    assert set(outcomes) <= {"committed", "PeerError", "RefusedError", "InputError", "VerificationError", "no error"}, (
        outcomes
    )
    assert min(outcomes[kind] for kind in ("committed", "PeerError", "RefusedError")) >= 10


@pytest.mark.parametrize(
    ("specs", "match"),
    [
        ([TensorSpec("w", (1 << 21, 1 << 21), BF16)], "bytes; the limit"),
        ([TensorSpec("w" * 2000, (1,), BF16)], "characters in a name; the limit"),
        ([TensorSpec("w", (1,), BF16)] * (MAX_TENSORS + 1), "tensors; the limit"),
        ([TensorSpec("w", (1, 1), FP8), TensorSpec("w_scale_inv", (1,), BF16)], "under one name"),
    ],
    ids=["bytes", "name", "count", "twice"],
)
def test_an_offer_over_a_limit_is_refused(specs, match):
    with pytest.raises(RefusedError, match=match):
        Catalog([Entry(spec, []) for spec in specs], []).validate(1)


@pytest.mark.parametrize(
    "piece",
    [
        Piece("secret", Box(0, 0, 1, 1), False),
        Piece("embed.weight", Box(0, 0, 1002, 96), False),
        Piece("embed.weight", Box(-1, 0, 5, 96), False),
        Piece("embed.weight", Box(5, 0, 4, 96), False),
        Piece("a.q_proj.weight", Box(0, 0, 128, 128), True),
        Piece("embed.weight", Box(0, 0, 1, 96), True, format=Format("int32")),
    ],
)
def test_a_receiver_gets_nothing_that_was_not_offered(piece):
    with pytest.raises(PeerError, match="not offered"):
        Route([piece], TensorSource(oracle.small_model(0)).layout(), Recipe(), 1 << 20)
