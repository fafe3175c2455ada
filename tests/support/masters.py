"""FP32 master weights that round in telling ways, and syncs of them."""

import torch

from fp8sync.adapters.tensors import Shard, ShardSink, ShardSource, TensorSource, shards_of
from fp8sync.bridge import Bridge, Receiver, Remote
from fp8sync.bridge.formats import Box, Format, Region, TensorSpec, dtype_name
from tests.support import oracle

NAME = "mlp.down_proj.weight"


def masters():
    """FP32 weights that were loaded from BF16 and have taken a step too small for BF16 to show."""
    generator = torch.Generator().manual_seed(0)
    loaded = oracle.blocky(256, 384, generator)
    stepped = loaded.float() * (1 + 1e-5 * torch.randn(loaded.shape, generator=generator).sign())
    assert torch.equal(stepped.bfloat16(), loaded)
    return stepped


def whole(weight, **options):
    return TensorSource({NAME: weight}, **options)


def cut_inside_a_block(weight, **options):
    spec = TensorSpec(NAME, tuple(weight.shape), Format(dtype_name(weight.dtype)))
    boxes = Box(0, 0, 100, 384), Box(100, 0, 256, 384)
    return ShardSource([Shard(Region(spec, box), weight[box.top : box.bottom]) for box in boxes], **options)


def sync_into(served, source):
    with Receiver(ShardSink(shards_of(served))) as receiver, Bridge(source, [Remote(receiver.address)]) as bridge:
        return bridge.sync()


def blank():
    return oracle.quantize_all({NAME: torch.zeros(256, 384)})
