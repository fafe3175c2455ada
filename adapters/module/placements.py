"""Which elements of a DTensor a rank holds."""

import itertools
from typing import Any

import numpy as np
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from fp8sync.bridge.formats import ceil_div

SUPPORTED = (Shard, _StridedShard, Replicate)


def cuts_of(tensor: DTensor) -> dict[int, Any]:
    """The placements that leave a rank less than all of `tensor`, by the axis of the mesh."""
    placed = enumerate(tensor.placements)
    return {axis: each for axis, each in placed if not each.is_replicate() and tensor.device_mesh.size(axis) > 1}


def held_runs(tensor: DTensor) -> list[list[range]]:
    """For each dimension, the runs of the whole tensor's indices that follow each other in this rank's shard.

    A strided shard takes its chunk from each of `split_factor` parts. FSDP2 has such shards over tensor or expert
    parallelism, and transformers' tensor parallelism has them for a fused gate and up.
    """
    mesh = tensor.device_mesh
    indices = [np.arange(size) for size in tensor.shape]
    for axis, cut in cuts_of(tensor).items():
        count = getattr(cut, "split_factor", 1)
        parts = [_chunk(indices[cut.dim], count, number) for number in range(count)]
        indices[cut.dim] = np.concatenate([_chunk(part, mesh.size(axis), mesh.get_local_rank(axis)) for part in parts])
    return [_runs(each) for each in indices]


def _chunk(indices: np.ndarray, count: int, number: int) -> np.ndarray:
    """As `torch.chunk` divides: the last chunks may be short or empty."""
    size = ceil_div(len(indices), count)
    return indices[number * size : (number + 1) * size]


def _runs(indices: np.ndarray) -> list[range]:
    breaks = [0, *(np.flatnonzero(np.diff(indices) != 1) + 1), len(indices)]
    return [range(indices[start], indices[stop - 1] + 1) for start, stop in itertools.pairwise(breaks) if stop > start]
