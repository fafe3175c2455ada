"""Weights that the sender must cast, and the check of its kernel on any device."""

import itertools

import torch

from fp8sync.adapters.stream import StreamSource
from fp8sync.adapters.tensors import Shard, ShardSource
from fp8sync.bridge.formats import DTYPES, FLOATS, Format, Region, TensorSpec, dtype_name
from fp8sync.bridge.kernels.quantizer import Quantizer
from tests.support import oracle

SMALL_BUCKET = 100_000
SHAPES = {"embed.weight": (1100, 200), "norm.weight": (77,), "long.bias": (70_001,), "gain": (), "conv": (6, 1, 4)}
PAIRS = list(itertools.permutations(FLOATS, 2))


def weights(seed, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator).to(dtype) for name, shape in SHAPES.items()}


def streamed(tensors):
    return StreamSource(tensors.items)


def cast_with_kernel(matrices, dtype, device):
    shards = []
    for number, matrix in enumerate(matrices):
        source, target = (
            TensorSpec(f"{number}{t}", matrix.shape, Format(t)) for t in (dtype_name(matrix.dtype), dtype)
        )
        shards += [Shard(Region(source, source.box), matrix), Shard.empty(Region(target, target.box), matrix.device)]
    layout = ShardSource(shards).layout()
    Quantizer(list(zip(layout.held[::2], layout.held[1::2], strict=True)), layout.device, True).run(layout.locate())
    return [shard.data.cpu() for shard in shards[1::2]]


def check_kernel(device):
    """Ragged and strided matrices, with ties, subnormals, and values that overflow."""
    generator = torch.Generator().manual_seed(0)
    edges = [0.0, -0.0, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11, 1e-40, 3e-8, 65520, -3.4e38, -torch.inf]
    for have, want in PAIRS:
        wide = torch.randn(70, 160, generator=generator) * 2.0 ** torch.randint(-30, 20, (70, 1), generator=generator)
        wide[0, : len(edges)] = torch.tensor(edges)
        wide = wide.to(DTYPES[have]).to(device)
        matrices = [wide, wide[:3, 1:132], wide[:2, :48]]
        for matrix, got in zip(matrices, cast_with_kernel(matrices, want, device), strict=True):
            assert oracle.same_bits(got, matrix.cpu().to(DTYPES[want])), (have, want, matrix.shape)
