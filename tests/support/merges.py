"""Syncs in which the kernels merge low-rank updates, against plain matrix products. Any device with Triton will do."""

from unittest import mock

import pytest
import torch

from fp8sync.adapters.tensors import Shard, ShardSink
from fp8sync.bridge import Bridge, DivergedError, Format, Receiver, Remote, Source, TensorSpec
from fp8sync.bridge.formats import BF16, dtype_name
from fp8sync.bridge.kernels.quantizer import Quantizer
from fp8sync.bridge.layout import Feed, Held, Layout, Merge, Place, Plane
from fp8sync.bridge.low_rank import Factor, LowRank
from fp8sync.bridge.payload import buckets
from fp8sync.bridge.plan import planner
from tests.support import oracle, oracle_formats
from tests.support.regions import region

SCALING = 0.7
# Rows, columns and rank. The first is cut into two pieces.
SHAPES = {"random": (256, 160, 32), "zero": (70, 96, 4), "extreme": (128, 128, 19)}


def _never(wanted, buffers):
    raise AssertionError("a merge was left to the feed")


class Adapted(Source):
    """Each weight has three buffers: its base, and its left and right factor."""

    def __init__(self, device, factors):
        generator = torch.Generator().manual_seed(0)
        self.tensors, held, merges = [], [], {}
        size = factors.itemsize
        for index, (name, (rows, cols, rank)) in enumerate(SHAPES.items(), 3 * len(SHAPES)):
            gain = {"random": 0.1, "zero": 0, "extreme": 2.0**50}[name]
            base = (torch.randn(rows, cols, generator=generator) * gain**2 * 5).bfloat16()
            pair = [
                (torch.randn(shape, generator=generator) * gain).to(factors) for shape in ((rows, rank), (rank, cols))
            ]
            first = len(self.tensors)
            self.tensors += [each.to(device) for each in (base, *pair)]
            left = Factor(first + 1, pair[0].nbytes, 0, 0, rank * size, size)
            right = Factor(first + 2, pair[1].nbytes, 0, 0, size, cols * size)
            spec = TensorSpec(name, (rows, cols), BF16)
            held.append(Held(spec, spec.box, Place(index, 0, 2 * cols)))
            update = LowRank(left, right, rank, dtype_name(factors), SCALING)
            merges[index] = Merge(Plane(Place(first, 0, 2 * cols), rows, cols, "bfloat16"), update, spec.box, rows)
        feed = Feed(merges.keys(), _never, can_repeat=True, merges=merges)
        self._layout = Layout(held, lambda: self.tensors, self.tensors[0].device, feed=feed)

    def layout(self):
        return self._layout

    def merged(self):
        """On the CPU."""
        for number, name in enumerate(SHAPES):
            base, left, right = (each.cpu().float() for each in self.tensors[3 * number :][:3])
            yield name, (base + SCALING * (left @ right)).bfloat16()


def _due(format, weight):
    if format == "bfloat16":
        return [weight]
    return oracle.quantize(weight) if format == "fp8-block" else oracle_formats.quantize(format, weight)


def check_syncs(device, format, factors=torch.float32, **options):
    source = Adapted(device, factors)
    held_as = Format(format) if format == "bfloat16" else format
    engine = {name: Shard.empty(region(name, shape[:2], held_as), device) for name, shape in SHAPES.items()}

    def assert_served(weights):
        for name, weight in weights.items():
            assert all(map(oracle.same_bits, [each.cpu() for each in engine[name].planes], _due(format, weight))), name

    refuse = mock.Mock(side_effect=AssertionError("left to torch"))
    with (
        mock.patch.object(buckets, "BUCKET_BYTES", 30_000),
        mock.patch.object(planner, "MOST_QUANTIZED_VALUES", 128 * 160),
        Receiver(ShardSink(list(engine.values()))) as receiver,
        Bridge(source, [Remote(receiver.address)], **options) as bridge,
        mock.patch.multiple(Quantizer, _run_in_torch=refuse, _decode_in_torch=refuse),
    ):
        for _ in range(2):
            source.tensors[1].neg_()
            assert bridge.sync().verified
            assert_served(served := dict(source.merged()))
        source.tensors[-1] *= 2.0**40  # both factors are finite, and their product is not
        with pytest.raises(DivergedError, match="extreme"):
            bridge.sync()
        assert_served(served)
