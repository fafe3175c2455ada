"""Quantizing a fixed list of regions on every sync."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch

from fp8sync.bridge.formats import BLOCK
from fp8sync.bridge.kernels import blockwise
from fp8sync.bridge.layout import Held, Memory

_CPU_ELEMENTS = 1 << 18  # quantized at a time, so that the passes over them stay in cache


class Quantizer:
    """Each job is a floating-point region that starts at a block's corner, and the FP8 region to fill from it."""

    def __init__(self, jobs: Sequence[tuple[Held, Held]], device: torch.device, pow2: bool) -> None:
        self._jobs, self._device, self._pow2 = jobs, device, pow2
        self._addresses = np.zeros(0, np.int64)
        self._launches: list[tuple[torch.Tensor, torch.Tensor, str, bool, bool]] = []

    def run(self, memory: Memory, pulse: Callable[[], None] = lambda: None, *, reverse: bool = False) -> None:
        """With `reverse`, dequantize instead."""
        if self._device.type != "cuda":
            for source, target in self._jobs:
                self._on_cpu(source, target, memory, reverse)
                pulse()
            return
        from fp8sync.bridge.kernels import gpu_quantize

        if not np.array_equal(self._addresses, memory.addresses):
            self._addresses = memory.addresses
            self._bind(memory.addresses.tolist())
        for arguments in self._launches:
            gpu_quantize.launch(*arguments, reverse)

    def _on_cpu(self, source: Held, target: Held, memory: Memory, reverse: bool) -> None:
        values, data, scales = (plane.view(memory.buffers) for plane in source.planes() + target.planes())
        bands = max(1, _CPU_ELEMENTS // (BLOCK * source.box.cols))
        parts = values.split(bands * BLOCK), data.split(bands * BLOCK), scales.split(bands)
        for part, part_data, part_scales in zip(*parts, strict=True):
            if reverse:
                part[:] = blockwise.dequantize(part_data, part_scales)
            else:
                part_data[:], part_scales[:] = blockwise.quantize(part, self._pow2)

    def _bind(self, addresses: list[int]) -> None:
        groups = defaultdict(list)
        for source, target in self._jobs:
            places = [plane.place for plane in source.planes() + target.planes()]
            row = [n for place in places for n in (addresses[place.buffer] + place.offset, place.stride)]
            aligned = not any(n % 16 for n in (*row[:4], source.box.cols))
            groups[source.spec.format.dtype, aligned].append([*row, source.box.rows, source.box.cols])
        self._launches = []
        for (dtype, aligned), rows in groups.items():
            jobs = np.array(rows, np.int64)
            counts = -(-jobs[:, 6] // BLOCK) * -(-jobs[:, 7] // BLOCK)
            table = torch.from_numpy(np.column_stack([jobs, np.cumsum(counts) - counts]))
            owners = torch.from_numpy(np.repeat(np.arange(len(jobs), dtype=np.int32), counts))
            self._launches.append((table.to(self._device), owners.to(self._device), dtype, self._pow2, aligned))
