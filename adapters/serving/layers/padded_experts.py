"""Accounting for the zeros in experts that the engine makes wider than the model's."""

import math
from typing import Any

from fp8sync.adapters.rectangles import View
from fp8sync.adapters.serving.layers.regions import WeightRegions
from fp8sync.adapters.serving.twins import Fill, Target


def note_padding(module: Any, weights: list[WeightRegions], biases: list[Target]) -> None:
    """Their loader leaves the rest at zero. Note that as fills.

    Nothing is noted unless each expert gets all of its projections, at the model's size. Accounting then names the gap.
    """
    config = getattr(module, "moe_config", None)
    if config is None or len(weights) != 2:
        return
    unpadded = config.hidden_dim_unpadded, config.intermediate_size_per_partition_unpadded
    first, second = sorted(weights, key=lambda regions: regions.target.key)  # w13, then w2
    if second.weight.spec.shape[-2:] == unpadded:
        return
    sizes = [_values_by_expert(regions) for regions in (first, second)]
    parts = 2 if config.is_act_and_mul else 1
    size = sizes[1][0]
    has_all = size and set(sizes[0]) == {parts * size} and set(sizes[1]) == {size}
    due = sorted([config.hidden_dim_unpadded, config.intermediate_size])
    if not has_all or any(sorted(held.spec.shape[-2:]) != due for held in second.held):
        return
    experts = first.weight.matrices
    rows = {"w13_bias": parts * size // config.hidden_dim_unpadded, "w2_bias": config.hidden_dim_unpadded}
    whole = [bias for bias in biases if sum(write.written.size for write in bias.writes) == experts * rows[bias.key]]
    # As on all tensor-parallel ranks but the first.
    zeroed = [bias for bias in biases if bias.fills and not bias.writes]
    for target in (first.target, second.target, *whole, *zeroed):
        target.fills.append(Fill(View((math.prod(target.twin.shape),), (1,), 0), 0))


def _values_by_expert(regions: WeightRegions) -> list[int]:
    counts = [0] * regions.weight.matrices
    for box in regions.boxes:
        counts[box.top // regions.weight.spec.shape[-2]] += box.rows * box.cols
    return counts
