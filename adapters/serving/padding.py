"""The constants that the engine's loaders write beside the weights. A dummy start and sleep level 2 both lose them."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch

from fp8sync.bridge import kernels
from fp8sync.bridge.formats import DTYPES
from fp8sync.bridge.kernels.tiles import TILE_BYTES, Table, Tiles
from fp8sync.bridge.layout import Held


class Padding:
    """Regions that no tensor of the trainer covers, each with its value. One copy writes all of one value."""

    def __init__(self, constants: Sequence[tuple[Held, float]], device: torch.device) -> None:
        groups: dict[tuple[str, float], list[Held]] = defaultdict(list)
        for region, value in constants:
            groups[region.spec.format.dtype, value].append(region)
        self._patterns: list[torch.Tensor] = []  # keeps alive what the tables point to
        self._copies: list[tuple[Table, Tiles]] = []
        for (name, value), regions in groups.items():
            dtype = DTYPES[name]
            pattern = torch.full((TILE_BYTES // dtype.itemsize,), value, dtype=dtype, device=device)
            tiles = Tiles(regions, device)
            source = tiles.packed.array.copy()
            source[:, 0] = pattern.data_ptr()  # every tile reads the same bytes
            self._patterns.append(pattern)
            self._copies.append((Table(source, device), tiles))

    def write(self, addresses: np.ndarray) -> None:
        """Fill the regions, whose buffers lie at `addresses`."""
        for source, tiles in self._copies:
            kernels.copy(source, tiles.bind(addresses))
