"""Random layouts against slicing whole tensors: first the plan alone, then whole syncs between threads."""

import contextlib
import itertools
import math
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8sync.adapters.tensors import Shard, ShardSink, ShardSource
from fp8sync.bridge import Bridge, Receiver, Remote
from fp8sync.bridge.formats import BF16, FP8, Box, Region, TensorSpec, cover_once
from fp8sync.bridge.plan.catalog import build_catalog
from fp8sync.bridge.plan.planner import Way, plan
from tests import oracle
from tests.rigs import on_ranks


def random_grid(chance, spec, unit):
    """Boxes that tile the tensor, with up to two cuts each way at multiples of `unit`."""

    def ranges(length):
        places = range(unit, length, unit)
        cuts = chance.sample(places, min(len(places), chance.randrange(3)))
        return list(itertools.pairwise([0, *sorted(cuts), length]))

    boxes = []
    for top, bottom in ranges(spec.box.rows):
        boxes += [Box(top, left, bottom, right) for left, right in ranges(spec.box.cols)]
    return boxes


def random_layout(chance, specs, ranks, unit=128):
    """Each tensor cut up, and each part given to one rank or several."""
    layout = [[] for _ in range(ranks)]
    for spec in specs:
        for box in random_grid(chance, spec, unit if spec.format.block else 7):
            for rank in chance.sample(range(ranks), chance.randint(1, ranks)):
                layout[rank].append(Region(spec, box))
    return layout


def random_specs(chance, count=4):
    sizes = [(chance.randint(1, 700), chance.randint(1, 700)) for _ in range(count)]
    return [TensorSpec(f"t{index}", size, chance.choice([FP8, BF16])) for index, size in enumerate(sizes)]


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


def sliced(tensors, region):
    """A shard by slicing. It is a strided view of the whole tensor."""
    top, left, bottom, right = region.box
    data = tensors[region.spec.name][top:bottom, left:right]
    if region.spec.format.block is None:
        return Shard(region, data)
    scales = tensors[region.spec.name + "_scale_inv"]
    return Shard(region, data, scales[top // 128 : math.ceil(bottom / 128), left // 128 : math.ceil(right / 128)])


def tensors_in(shard):
    return shard.planes


def assert_same_shard(got, expected):
    for tensor, reference in zip(tensors_in(got), tensors_in(expected), strict=True):
        assert oracle.same_bits(tensor, reference)


def poisoned(region):
    """A shard full of NaN, in which any element that a sync misses shows."""
    shard = Shard.empty(region, torch.device("cpu"))
    for tensor in tensors_in(shard):
        tensor.view(torch.uint8).fill_(0xFF)
    return shard


def sync_between(trainer, engines, **options):
    """Sync twice, and return the last report.

    `trainer` has the shards of each rank, and `engines` those of each rank of each engine.
    """
    with contextlib.ExitStack() as stack:
        receivers = [[stack.enter_context(Receiver(ShardSink(shards))) for shards in engine] for engine in engines]
        remotes = [Remote(*(receiver.address for receiver in engine)) for engine in receivers]

        def work(group):
            with Bridge(ShardSource(trainer[group.rank() if group else 0], group=group), remotes, **options) as bridge:
                bridge.sync()
                return bridge.sync()

        reports = on_ranks(len(trainer), work)
    for report in reports:
        if isinstance(report, Exception):
            raise report
    assert not reports[0].failed
    assert all(report.engines == reports[0].engines for report in reports)
    return reports[0]


def random_values(specs, seed):
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for spec in specs:
        tensors[spec.name] = oracle.blocky(*spec.shape, generator)
        if spec.format.block:
            tensors[spec.name], tensors[spec.name + "_scale_inv"] = oracle.quantize(tensors[spec.name], pow2=False)
    return tensors


def check_random_sync(seed, link, replicas=1, **options):
    """Sync between random layouts. Each shard must equal its slice of the whole, and no byte may come twice."""
    chance = random.Random(seed)
    specs = random_specs(chance)
    tensors = random_values(specs, seed)
    trainer_layout = random_layout(chance, specs, chance.randint(1, 4))
    trainer = [[sliced(tensors, region) for region in rank] for rank in trainer_layout]
    layouts = [random_layout(chance, specs, chance.randint(1, 3)) for _ in range(chance.randint(1, 2))]
    engines = [[[poisoned(region) for region in rank] for rank in layout] for layout in layouts * replicas]
    report = sync_between(trainer, engines, link=link, staging_bytes=1 << 20, **options)
    for engine, engine_report in zip(engines, report.engines, strict=True):
        shards = [shard for rank in engine for shard in rank]
        for shard in shards:
            assert_same_shard(shard, sliced(tensors, shard.region))
        assert engine_report.bytes_received == sum(tensor.nbytes for shard in shards for tensor in tensors_in(shard))
    return report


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
