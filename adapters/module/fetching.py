"""Bringing offloaded weights to the GPU without waiting for them, so that the host link is never idle."""

import itertools
from collections.abc import Iterator

import torch

BAND_BYTES = 32 << 20  # what is best fetched at a time
_STAGES = 3


class Fetcher:
    """Queues copies on the current stream.

    The driver copies pageable memory on one thread, so that goes through a few pinned buffers, on all of torch's.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stages: Iterator[tuple[torch.Tensor, torch.cuda.Event]] | None = None

    def fetch(self, matrix: torch.Tensor) -> torch.Tensor:
        if self._device.type != "cuda" or not matrix.is_cpu:
            return matrix.to(self._device)
        if matrix.is_pinned() or not matrix.is_contiguous():
            return matrix.to(self._device, non_blocking=True)
        fetched = torch.empty_like(matrix, device=self._device)
        sources, targets = (each.view(-1).view(torch.uint8).split(BAND_BYTES) for each in (matrix, fetched))
        for source, target in zip(sources, targets, strict=True):
            stage, is_read = self._next_stage()
            is_read.synchronize()
            target.copy_(stage[: len(source)].copy_(source), non_blocking=True)
            is_read.record()
        return fetched

    def _next_stage(self) -> tuple[torch.Tensor, torch.cuda.Event]:
        if self._stages is None:
            buffers = (
                torch.empty(BAND_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True) for _ in range(_STAGES)
            )
            self._stages = itertools.cycle([(buffer, torch.cuda.Event()) for buffer in buffers])
        return next(self._stages)
