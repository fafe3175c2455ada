"""Random layouts against slicing whole tensors: first the plan alone, then whole syncs between threads."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8sync.adapters.tensors import Shard
from fp8sync.bridge.formats import BF16, FP8, Box, Region, TensorSpec, cover_once
from fp8sync.bridge.plan.catalog import build_catalog
from fp8sync.bridge.plan.planner import Way, plan
from tests.support import oracle
from tests.support.layouts import (
    assert_same_shard,
    check_random_sync,
    poisoned,
    random_layout,
    random_specs,
    sync_between,
)


@given(st.randoms(use_true_random=False), st.integers(1, 6), st.integers(1, 4))
def test_every_element_comes_once_from_a_rank_that_holds_it(chance, senders, receivers):
    specs = random_specs(chance)
    trainer = random_layout(chance, specs, senders)
    catalog = build_catalog(trainer)
    catalog.validate(senders)
    for regions in random_layout(chance, specs, receivers):
        result = plan(catalog, regions, near=chance.sample(range(senders), chance.randint(0, senders)))
        counts = [torch.zeros(region.spec.shape, dtype=torch.int8) for region in regions]
        for sender, piece, target, way in result.moves:
            assert way is Way.EXACT and piece.spec == regions[target].spec
            assert any(own.spec == piece.spec and own.box.overlap(piece.box) == piece.box for own in trainer[sender])
            counts[target][piece.box.within(piece.spec.box)] += 1
        for region, count in zip(regions, counts, strict=True):
            count[region.box.within(region.spec.box)] -= 1
            assert not count.any()


STARTS = st.integers(0, 2)
LENGTHS = st.integers(1, 3)


@given(st.lists(st.tuples(STARTS, STARTS, LENGTHS, LENGTHS), max_size=5))
@settings(max_examples=400)
def test_cover_once_agrees_with_counting(corners):
    boxes = [Box(top, left, top + rows, left + cols) for top, left, rows, cols in corners]
    counts = torch.zeros(5, 5)
    for box in boxes:
        counts[box.top : box.bottom, box.left : box.right] += 1
    counts[:2, :3] -= 1
    assert cover_once(boxes, Box(0, 0, 2, 3)) == (not counts.any())


def test_a_gap_an_overlap_and_another_shape_are_problems():
    spec = TensorSpec("w", (256, 128), FP8)
    top = Region(spec, Box(0, 0, 128, 128))
    whole = Region(spec, spec.box)
    other = TensorSpec("w", (128, 256), FP8)
    for manifests, reason in (
        ([[top]], "exactly once"),
        ([[top], [whole]], "exactly once"),
        ([[Region(other, other.box)]], "[128, 256] in the trainer"),
        ([[Region(TensorSpec("v", (1,), BF16), Box(0, 0, 1, 1))]], "no such tensor"),
    ):
        ((tensor, why),) = plan(build_catalog(manifests), [whole]).problems
        assert tensor == "w" and reason in why


@pytest.mark.parametrize("replicas", [2, 3, 8, 16])
def test_replicas_share_the_sending_evenly(replicas):
    specs = [TensorSpec("embedding", (151936, 256), BF16), *(TensorSpec(f"w{i}", (1024, 256), FP8) for i in range(5))]
    regions = [Region(spec, spec.box) for spec in specs]
    sent = [0] * replicas
    for move in plan(build_catalog([regions] * replicas), regions).moves:
        sent[move.sender] += move.piece.box.nbytes(move.piece.spec.format)
    assert sum(sent) == sum(spec.nbytes for spec in specs)
    assert max(sent) <= 1.2 * sum(sent) / replicas


@pytest.mark.parametrize("link", ["local", "shm", "tcp"])
@pytest.mark.parametrize("seed", range(12))
def test_random_pairs_of_layouts(seed, link):
    check_random_sync(seed, link, staged=seed % 3 == 0)


def test_replicas_cut_a_region_between_the_blocks_of_its_own_grid():
    """Its blocks start at rows 448, 576 and so on. A cut at a multiple of 128 would split one between two senders."""
    region = Region(TensorSpec("w", (896, 256), FP8), Box(448, 0, 896, 256), grid=(64, 0))
    values = oracle.blocky(448, 256, torch.Generator().manual_seed(0))
    source = Shard(region, *oracle.quantize(values, pow2=False))
    target = poisoned(region)
    report = sync_between([[source], [source]], [[[target]]], link="tcp")
    assert report.exact
    assert_same_shard(target, source)
    assert all(report.bytes_by_rank), "both replicas must send, or nothing was cut"
    assert report.bytes_sent == source.data.nbytes + source.scale.nbytes
