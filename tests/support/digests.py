"""Checks of the digest, on any device."""

import random

import numpy as np
import torch

from fp8sync.bridge import Format, Place, TensorSpec, kernels
from fp8sync.bridge.kernels.tiles import Tiles
from fp8sync.bridge.layout import Held

TILE = 1 << 17
TYPES = ["float8_e4m3fn", "bfloat16", "float16", "float32", "float64", "uint8", "int8", "int16", "int32", "int64"]


def digester(data, device="cpu"):
    """A function that digests the bytes `data`, and others of their size, as one piece of one row."""
    spec = TensorSpec("x", (len(data),), Format("uint8"))
    tiles = Tiles([Held(spec, spec.box, Place(0, 0, len(data)))], torch.device(device))
    buffer = torch.empty(len(data), dtype=torch.uint8, device=device)
    table = tiles.bind(np.array([buffer.data_ptr()]))

    def digest(content):
        buffer.copy_(torch.from_numpy(content))
        return int(kernels.digest(tiles, table).sums[0])

    return digest


def stated(data):
    """docs/contributing/protocol.md, in Python's integers."""

    def r(n):
        z = (n + 1) * 0x9E3779B97F4A7C15 % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31 | 1

    total = 0
    for at in range(0, len(data), 8):
        tile, i = divmod(at // 8, TILE // 8)
        v = (int.from_bytes(data[at : at + 8], "little") + r(i % 512) * r(512 + i // 512)) % 2**64
        total += v * (v >> 32) * r(544 + tile)
    return total % 2**64


def check_the_stated_digest(device, sizes=(21, 4096 + 48, 4096 + 1024 + 5, TILE + 4096, TILE + 3)):
    for size in sizes:
        data = np.random.default_rng(size).integers(256, size=size, dtype=np.uint8)
        assert digester(data, device)(data) == stated(data.tobytes()), size


def contents(dtype, count, seed):
    """Tensors as models hold them: weights, constants, zeros, powers of two, and a short period. As bit patterns."""
    generator = torch.Generator().manual_seed(seed)
    size = 1 if dtype.is_floating_point else 40
    normal = torch.randn(count, generator=generator) * size
    powers = 2.0 ** torch.randint(0, 5, (count,), generator=generator)
    constants = [torch.full((count,), value) for value in (0.0, 1.0, 2.0, 2.0**-6 if size == 1 else 64.0)]
    tensors = [normal, normal + size * 0.01, powers, torch.arange(count) % 4, *constants]
    return [each.to(dtype).view(torch.uint8).numpy().view(f"u{dtype.itemsize}") for each in tensors]


def a_run(chance, count):
    """Most often of a power-of-two length and at a multiple of it, where sums cancel most easily."""
    length = 1 << chance.randrange(count.bit_length() - 1)
    if chance.random() < 0.7:
        return chance.randrange(count // length) * length, length
    length = chance.randint(1, length)
    return chance.randrange(count - length), length


def corrupt(kind, good, others, chance):
    bad = good.copy()
    start, length = a_run(chance, len(good))
    where = slice(start, start + length, chance.choice([1, 1, 1, 2, 4, 8, 512]))
    top = good.dtype.type(1 << (8 * good.itemsize - 1))
    if kind == "constant":
        bad[where] = chance.choice([*(other[0] for other in others), top, ~good.dtype.type(0)])
    elif kind == "negated":
        bad[where] = bad[where] ^ top if chance.random() < 0.8 else -bad[where]
    elif kind == "one bit":
        bad[where] ^= top >> good.dtype.type(chance.randrange(8 * good.itemsize))
    elif kind == "negated as by a Hadamard matrix":
        signs = np.zeros(1, bool)
        while len(signs) < length:
            signs = np.concatenate([signs, signs ^ (chance.random() < 0.9)])
        bad[start : start + length][signs[:length]] ^= top
    elif kind == "stale":
        bad[where] = chance.choice(others)[where]
    elif kind == "shifted":
        bad[where] = np.roll(bad[where], chance.choice([1, -1, 2, 4, 8, length // 2]))
    else:
        assert kind == "swapped"
        other = (start + chance.randrange(1, len(good) // length) * length) % (len(good) - length + 1)
        bad[start : start + length], bad[other : other + length] = good[other:][:length], good[start:][:length]
    return bad


def check_corruptions(device, name, trials):
    dtype = getattr(torch, name)
    chance = random.Random(name)
    kinds = ["constant", "negated", "one bit", "negated as by a Hadamard matrix", "stale", "shifted", "swapped"]
    tried, missed = dict.fromkeys(kinds, 0), []
    for size in (1024, 4 * TILE):
        tensors = contents(dtype, size // dtype.itemsize, size)
        digest = digester(tensors[0].view(np.uint8), device)
        for number, good in enumerate(tensors):
            expected = digest(good.view(np.uint8))
            for kind in kinds * trials:
                bad = corrupt(kind, good, tensors, chance)
                if not np.array_equal(bad, good):
                    tried[kind] += 1
                    if digest(bad.view(np.uint8)) == expected:
                        missed.append((kind, size, number, np.flatnonzero(bad != good)[[0, -1]].tolist()))
    assert not missed
    assert min(tried.values()) > 3 * trials
