"""Bringing offloaded weights to the GPU on a stream of their own, so that the host link is never idle."""

import functools
from collections import deque

import torch

BAND_BYTES = 64 << 20  # what is best fetched at a time
_AHEAD = 2  # copies that may be under way


class Fetcher:
    """Fetches while the kernels work on what came before. Call `start` in each sync.

    The driver copies pageable memory on one thread, so that goes through pinned memory, on all of torch's threads.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._under_way: deque[torch.cuda.Event] = deque()
        self._must_wait = True

    @functools.cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._device)

    def start(self) -> None:
        """The offload itself may still be under way, on the current stream."""
        self._must_wait = True

    def fetch(self, matrix: torch.Tensor) -> torch.Tensor:
        """The result is ready for work on the current stream."""
        if self._device.type != "cuda" or not matrix.is_cpu:
            return matrix.to(self._device)
        current = torch.cuda.current_stream(self._device)
        if self._must_wait:
            current.synchronize()
            self._must_wait = False
        with torch.cuda.stream(self._stream):
            fetched = torch.empty(matrix.shape, dtype=matrix.dtype, device=self._device)
            rows = max(1, BAND_BYTES // max(1, matrix[:1].nbytes))
            for source, target in zip(matrix.split(rows), fetched.split(rows), strict=True):
                pinned = source if source.is_pinned() else torch.empty_like(source, pin_memory=True).copy_(source)
                while len(self._under_way) >= _AHEAD:
                    self._under_way.popleft().synchronize()
                target.copy_(pinned, non_blocking=True)
                self._under_way.append(self._stream.record_event())
        current.wait_stream(self._stream)
        fetched.record_stream(current)
        return fetched
