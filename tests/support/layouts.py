"""Random layouts of random tensors, and syncs between them."""

import contextlib
import itertools
import math
import random

import torch

from fp8sync.adapters.tensors import Shard, ShardSink, ShardSource
from fp8sync.bridge import Bridge, Receiver, Remote
from fp8sync.bridge.formats import BF16, FP8, Box, Region, TensorSpec
from tests.support import oracle
from tests.support.rigs import on_ranks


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
