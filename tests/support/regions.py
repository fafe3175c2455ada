"""Small regions and weights, and comparing lists of regions."""

import torch

from fp8sync.bridge import (
    Box,
    Format,
    Region,
    TensorSpec,
)
from tests.support import oracle_formats


def weight(seed, rows=64, cols=96):
    return oracle_formats.varied(rows, cols, torch.Generator().manual_seed(seed))


def region(name, shape, format, box=None):
    spec = TensorSpec(name, tuple(shape), Format.named(format) if isinstance(format, str) else format)
    return Region(spec, Box(*box) if box else spec.box)


def assert_same_regions(predicted, learned):
    """However either list cuts them up."""
    assert {(r.spec.name, r.spec.shape, r.spec.format.block, r.grid) for r in predicted} == {
        (r.spec.name, r.spec.shape, r.spec.format.block, r.grid) for r in learned
    }
    for spec in {region.spec for region in predicted}:
        masks = torch.zeros(2, spec.box.rows, spec.box.cols, dtype=torch.int8)
        for mask, regions in zip(masks, (predicted, learned), strict=True):
            for region in (region for region in regions if region.spec.name == spec.name):
                mask[region.box.within(spec.box)] += 1
        assert torch.equal(*masks), spec.name
