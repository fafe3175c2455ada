"""Rectangles at awkward offsets and strides, for testing the kernels on any device."""

import functools
import random

import numpy as np
import torch

from fp8sync.adapters.tensors import Shard, TensorSource, layout_of
from fp8sync.bridge import kernels
from fp8sync.bridge.formats import FP8, Box, Format, Region, TensorSpec, dtype_name
from fp8sync.bridge.kernels.quantizer import Quantizer
from fp8sync.bridge.kernels.tiles import Tiles
from fp8sync.bridge.layout import Held, Place
from tests.support import oracle

SIZES = [(1, 1), (1, 7), (3, 24), (16, 16), (5, 48), (700, 256), (300, 1000), (2, 300_000), (1, 131_072), (9000, 16)]


def scatter(seed, device, aligned):
    """The rectangles of SIZES in one buffer of random bytes: that buffer, its tiles, their table, and views of them."""
    chance, held, at = random.Random(seed), [], 0
    for index, (rows, cols) in enumerate(SIZES):
        unit = 16 if aligned else 1
        offset, stride = -(-at // 16) * 16 + chance.randrange(4) * unit, cols + chance.randrange(3) * unit
        held.append(
            Held(TensorSpec(str(index), (rows, cols), Format("uint8")), Box(0, 0, rows, cols), Place(0, offset, stride))
        )
        at = offset + rows * stride
    buffer = torch.randint(256, (at + 16,), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed)).to(device)
    tiles = Tiles(held, buffer.device)

    def views(of=buffer):
        return [of.as_strided((h.box.rows, h.box.cols), (h.data.stride, 1), h.data.offset) for h in held]

    return buffer, tiles, tiles.bind(np.array([buffer.data_ptr()])), views


def check_copy(device, seed, aligned):
    """Returns the digests, which do not depend on where the bytes lie."""
    _, tiles, source, source_views = scatter(seed, device, True)
    buffer, _, target, target_views = scatter(seed + 100, device, aligned)
    expected = buffer.clone()
    for view, values in zip(target_views(expected), source_views(), strict=True):
        view.copy_(values)
    for span in tiles.buckets(300_000):
        position, size = tiles.extent(span)
        frame = torch.empty(size, dtype=torch.uint8, device=device)
        kernels.copy(source, tiles.packed, span, target_base=frame.data_ptr() - position)
        kernels.copy(tiles.packed, target, span, source_base=frame.data_ptr() - position)
    assert torch.equal(buffer, expected)
    sums = kernels.digest(tiles, source).sums
    in_parts = kernels.Digester(tiles, target, False, lambda: None)
    for span in tiles.buckets(300_000):
        in_parts.advance(span.stop)
    assert np.array_equal(sums, in_parts.finish().sums)
    return sums


def invalid_among(tensors):
    """The names of the tensors that the digest's check flags."""
    layout = TensorSource(tensors).layout()
    tiles = Tiles(layout.held, layout.device)
    flagged = kernels.digest(tiles, tiles.bind(layout.locate().addresses), check=True).invalid
    return {layout.held[index].spec.name for index in flagged}


def check_invalid_values(device):
    """Every FP8 byte, and the edges of each float type, in tiles that take either path."""
    tensors, bad = {}, set()
    for width in (128, 13):
        for byte in range(256):
            data = torch.zeros(2, width, dtype=torch.uint8)
            data[1, byte % width] = byte
            tensors[f"{width}.{byte}"], tensors[f"{width}.{byte}_scale_inv"] = (
                data.view(torch.float8_e4m3fn),
                torch.ones(1, 1),
            )
        bad |= {f"{width}.127", f"{width}.255"}
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        for value in (0.0, 1e-40, torch.finfo(dtype).max, -1.0, torch.inf, -torch.inf, torch.nan, -torch.nan):
            name = f"{dtype}.{value}.{len(tensors)}"
            tensors[name] = torch.tensor([1.0, 2.0, value], dtype=dtype)
            tensors[f"{name}.w"] = torch.zeros(1, 384, dtype=torch.float8_e4m3fn)
            tensors[f"{name}.w_scale_inv"] = tensors[name][None].clone()
            bad |= set() if abs(value) < torch.inf else {name}
            bad |= set() if 0 <= value < torch.inf else {f"{name}.w"}
    assert invalid_among({name: tensor.to(device) for name, tensor in tensors.items()}) == bad


def awkward_weights(dtype):
    generator, largest = torch.Generator().manual_seed(0), torch.finfo(dtype).max
    weights = {
        f"random {shape}": torch.randn(shape, generator=generator)
        for shape in ((256, 512), (576, 200), (16, 16), (130, 1000))
    }
    weights["zero"], weights["one element"] = torch.zeros(2, 256, 256)
    weights["one element"][200, 3] = -0.37
    exponents = torch.arange(-140, 127, 3).repeat_interleave(128)[:, None]
    weights["every magnitude"] = (torch.rand(len(exponents), 128, generator=generator) * 2.0**exponents).clamp(
        max=largest
    )
    weights["extreme"] = torch.randn(512, 128, generator=generator)
    weights["extreme"][::128, 5] = torch.tensor([largest, torch.inf, -torch.inf, torch.nan])
    weights["ties"] = torch.arange(-448 * 16, 448 * 16).view(112, 128) / 16
    return {name: weight.to(dtype) for name, weight in weights.items()}


def _quantizer(weights, device, pow2):
    """Each weight's shard followed by its FP8 one, and the function that converts between them."""
    shards = []
    for name, weight in weights.items():
        plain, fp8 = (
            TensorSpec(name, tuple(weight.shape), format) for format in (Format(dtype_name(weight.dtype)), FP8)
        )
        shards += [
            Shard(Region(plain, plain.box), weight.to(device, copy=True)),
            Shard.empty(Region(fp8, fp8.box), device),
        ]
    layout = layout_of(shards)
    quantizer = Quantizer(list(zip(layout.held[::2], layout.held[1::2], strict=True)), layout.device, pow2)
    return shards, functools.partial(quantizer.run, layout.locate())


def quantize_with_kernel(weights, device, pow2):
    shards, run = _quantizer(weights, device, pow2)
    run()
    return {shard.region.spec.name: (shard.data.cpu(), shard.scale.cpu()) for shard in shards[1::2]}


def check_dequantize(device, dtype, pow2):
    weights = {name: weight for name, weight in awkward_weights(dtype).items() if weight.isfinite().all()}
    quantized = [oracle.quantize(weight, pow2) for weight in weights.values()]
    shards, run = _quantizer({name: torch.full_like(w, torch.nan) for name, w in weights.items()}, device, pow2)
    for shard, (data, scales) in zip(shards[1::2], quantized, strict=True):
        shard.data.copy_(data), shard.scale.copy_(scales)
    run(reverse=True)
    oracle.assert_same(
        {shard.region.spec.name: shard.data.cpu() for shard in shards[::2]},
        {name: oracle.dequantize(*pair).to(dtype) for name, pair in zip(weights, quantized, strict=True)},
    )
