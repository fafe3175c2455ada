"""The fused quantizers of the formats besides blockwise FP8 against the oracle, on any device that has Triton."""

import contextlib
from unittest import mock

import torch

from fp8sync.adapters.tensors import Shard, ShardSink, ShardSource, layout_of
from fp8sync.bridge import Bridge, Format, Receiver, Remote, TensorSpec
from fp8sync.bridge.formats import dtype_name
from fp8sync.bridge.kernels import values
from fp8sync.bridge.kernels.amax import AmaxFinder, AmaxJob
from fp8sync.bridge.kernels.quantizer import Job, Quantizer
from fp8sync.bridge.payload import buckets
from fp8sync.bridge.plan import planner
from fp8sync.bridge.plan.shared_scales import cell_numbers
from tests.support import oracle, oracle_formats
from tests.support.regions import region


@contextlib.contextmanager
def without_torch():
    """A kernel that fails its own check leaves its work to torch, and a test of it would still pass."""
    refuse = mock.Mock(side_effect=AssertionError("left to torch"))
    with mock.patch.multiple(values, portions=refuse, largest_magnitudes=refuse):
        yield


def _as_transpose(held):
    """The same memory, as the transpose of a tensor."""
    spec = TensorSpec(held.spec.name, held.spec.shape[::-1], held.spec.format.transposed())
    return held._replace(spec=spec, box=spec.box, transposed=True)


class Matrices:
    """`weights` on `device`, room for them in `format`, and the jobs that lead from one to the other."""

    def __init__(self, weights, format, device, transposed=False):
        self.floats, self.quantized = [], []
        for name, weight in weights.items():
            stored = Format(dtype_name(weight.dtype))
            self.floats.append(Shard(region(name, weight.shape, stored), weight.to(device, copy=True)))
            self.quantized.append(Shard.empty(region(name, weight.shape, format), device))
        self._layout = layout = layout_of(self.floats + self.quantized)
        jobs, size = [], 0
        held = [_as_transpose(each) for each in layout.held] if transposed else layout.held
        for source, target in zip(held[: len(weights)], held[len(weights) :], strict=True):
            count = 0 if target.spec.format.shared_plane is None else len(cell_numbers(target.spec, target.box))
            jobs.append(Job(source, target, range(size, size + count) or None))
            size += count
        self._pool = torch.zeros(size, device=device)
        amax_jobs = [AmaxJob(source, target.spec.format, cells) for source, target, cells, *_ in jobs if cells]
        self._finder = AmaxFinder(amax_jobs, layout.device, None)
        self.quantizer = Quantizer(jobs, layout.device, True, None, self._pool)

    def quantize(self):
        """Each weight's planes, on the host."""
        self._finder.run(self._layout.locate(), self._pool, lambda: None)
        self.quantizer.run(self._layout.locate())
        return [[plane.cpu() for plane in shard.planes] for shard in self.quantized]

    def dequantize(self):
        self.quantizer.run(self._layout.locate(), reverse=True)
        return [shard.data.cpu() for shard in self.floats]


def check_quantize(device, format, dtype):
    weights = oracle_formats.awkward_weights(dtype)
    weights["(256, 512)"] = weights["(256, 512)"][:70, :160]
    weights["(130, 992)"] = weights["(130, 992)"][:5]
    # Every BF16 from 2 ** -12 to 4, under each scale that the first column brings about.
    ramp = torch.arange(0x3980, 0x4080, dtype=torch.int16).view(torch.bfloat16).view(-1, 64)
    weights["ramp"] = torch.cat([ramp, -ramp]).index_fill(1, torch.arange(0, 64, 16), 3.0).to(dtype)
    matrices = Matrices(weights, format, device)
    with without_torch():
        results = matrices.quantize()
    assert not matrices.quantizer.infinite()
    for (name, weight), planes in zip(weights.items(), results, strict=True):
        assert all(map(oracle.same_bits, planes, oracle_formats.quantize(format, weight))), name
    return matrices, results


def check_round_trip(device, format, dtype):
    matrices, results = check_quantize(device, format, dtype)
    assert matrices.quantizer._reverse[1] == [], "left to torch"
    for floats, planes in zip(matrices.dequantize(), results, strict=True):
        assert oracle.same_bits(floats, oracle_formats.dequantize(format, planes).to(dtype))


def check_transposed_and_diverged(device, format):
    good = oracle_formats.varied(5, 160, torch.Generator().manual_seed(0))
    weights = {"nan": good.clone(), "good": good, "infinite": good.clone()}
    weights["nan"][4, 159], weights["infinite"][0, 0] = torch.nan, -torch.inf
    matrices = Matrices(weights, format, device, transposed=True)
    with without_torch():
        _, planes, _ = matrices.quantize()
    assert all(map(oracle.same_bits, planes, oracle_formats.quantize(format, good)))
    assert matrices.quantizer.infinite() == ["nan", "infinite"]


def check_bucketed_sync(device, format):
    """Two syncs, in several bands, of tensors that share a scale: one of them strided, and the other a stack."""
    generator = torch.Generator().manual_seed(0)
    wide = torch.empty(160, 96, dtype=torch.bfloat16, device=device)
    weights = {"q": wide[:, 32:], "k": wide.new_empty(16, 64), "stack": wide.new_empty(2 * 16, 64)}
    shapes = {"q": (160, 64), "k": (16, 64), "stack": (2, 16, 64)}
    trainer = [Shard(region(name, shapes[name], Format("bfloat16")), weights[name]) for name in shapes]
    engine = [Shard.empty(region(name, shape, format), device) for name, shape in shapes.items()]
    with (
        mock.patch.object(buckets, "BUCKET_BYTES", 4096),
        mock.patch.object(planner, "MOST_QUANTIZED_VALUES", 1),
        Receiver(ShardSink(engine, fused=[("q", "k")])) as receiver,
        Bridge(ShardSource(trainer), [Remote(receiver.address)]) as bridge,
        without_torch(),
    ):
        for size in (4, 1):  # an amax must be able to fall
            for weight in weights.values():
                weight.copy_(oracle_formats.varied(*weight.shape, generator) * size)
            assert bridge.sync().verified
            amax = max(weights[name].abs().max() for name in "qk")
            by_matrix = [oracle_formats.quantize(format, matrix) for matrix in weights["stack"].chunk(2)]
            expected = [oracle_formats.quantize(format, weights[name], amax) for name in "qk"]
            expected.append([torch.cat(planes) for planes in zip(*by_matrix, strict=True)])
            for shard, planes in zip(engine, expected, strict=True):
                assert all(map(oracle.same_bits, [plane.cpu() for plane in shard.planes], planes)), shard.region
