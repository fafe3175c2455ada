"""A model that is much larger than a bucket, and syncs of it."""

import pytest
import torch

from fp8sync.adapters.tensors import ShardSink, shards_of
from fp8sync.bridge import Bridge, DivergedError, Receiver, Remote, status_of
from fp8sync.transport import site
from tests.support import oracle

REAL_SITE = site.here
SMALL_BUCKET = 200_000
SHAPES = {"a.q_proj.weight": (1024, 384), "b.down_proj.weight": (384, 1000), "embed.weight": (300, 64)}


def weights(seed, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(seed)
    return {name: oracle.blocky(*shape, generator).to(dtype) for name, shape in SHAPES.items()}


class Rollout(Receiver):
    def __init__(self, dtype=torch.bfloat16):
        self.tensors = oracle.quantize_all(weights(99, dtype))
        super().__init__(ShardSink(shards_of(self.tensors)), "tcp://127.0.0.1:0")


def assert_two_engines_follow(source, tensors, method, options):
    """`source` offers `tensors`, which change before each of two syncs."""
    with Rollout() as one, Rollout() as other:
        engines = [Remote(one.address), Remote(other.address)]
        with Bridge(source, engines, staging_bytes=1 << 20, **options) as bridge:
            for seed in (1, 2):
                tensors.update(weights(seed))
                report = bridge.sync() if method == "sync" else bridge.start_sync().result()
                assert report.verified and not report.failed
                oracle.assert_same(one.tensors, oracle.quantize_all(tensors))
                oracle.assert_same(other.tensors, oracle.quantize_all(tensors))


def assert_refused_until_mended(source, tensors, name, bad, good):
    """With `bad` as the last value of one of `tensors`, the engine is not touched. With `good`, it is synced."""
    dtype = tensors[name].dtype
    with Rollout(dtype) as rollout, Bridge(source, [Remote(rollout.address)], link="tcp") as bridge:
        tensors[name][-1, -1] = bad
        with pytest.raises(DivergedError, match=name):
            bridge.sync()
        assert status_of(Remote(rollout.address)).whole
        oracle.assert_same(rollout.tensors, oracle.quantize_all(weights(99, dtype)))
        tensors[name][-1, -1] = good
        assert bridge.sync().version == 1
