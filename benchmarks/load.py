"""Streaming clients that keep a server busy, and note when each token comes."""

import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from tests.support.stack.engines import Server
from tests.support.stack.processes import GPU

REQUESTS = 32 if GPU else 3
PROMPT_TOKENS = 3000 if GPU else 40
ANSWER_TOKENS = 1000  # more than a measurement needs: the clients hang up after it
_PATIENCE_SECONDS = 90


class Clients:
    """They stream for the length of a `with` block."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._arrivals: list[list[float]] = [[] for _ in range(REQUESTS)]
        self._stop = threading.Event()
        self._pool = ThreadPoolExecutor(REQUESTS)

    def __enter__(self) -> Self:
        self._streams = [self._pool.submit(self._stream, index) for index in range(REQUESTS)]
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._pool.shutdown()

    def _stream(self, index: int) -> None:
        prompt = random.Random(index).choices(range(10, 900), k=PROMPT_TOKENS)
        for _ in self._server.start_generating(prompt, ANSWER_TOKENS):
            self._arrivals[index].append(time.perf_counter())
            if self._stop.is_set():
                return
        raise RuntimeError(f"request {index} ended after {len(self._arrivals[index])} tokens, while it was measured")

    def wait_for_tokens(self, count: int) -> None:
        """Wait until each request has had that many more."""
        goals = [len(times) + count for times in self._arrivals]
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while any(len(times) < goal for times, goal in zip(self._arrivals, goals, strict=True)):
            for stream in self._streams:
                if stream.done():
                    stream.result()  # raises its error
            if time.monotonic() > deadline:
                raise TimeoutError(f"not every request had {count} more tokens in {_PATIENCE_SECONDS} s")
            time.sleep(0.02)

    def longest_gap(self, since: float) -> float:
        """The longest time between two tokens of any request, of those that ended after `since`."""
        pairs = (pair for times in self._arrivals for pair in itertools.pairwise(times.copy()))
        return max(later - earlier for earlier, later in pairs if later > since)
