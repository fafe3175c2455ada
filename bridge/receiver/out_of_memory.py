"""Running out of GPU memory before the write is a refusal: the engine serves on."""

import contextlib
from collections.abc import Iterator

import torch

from fp8sync.bridge.errors import RefusedError


@contextlib.contextmanager
def refused_without_memory(purpose: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise RefusedError(
            f"the engine's GPU has no memory left for {purpose}: make its KV cache smaller, "
            "or move other programs off that GPU"
        ) from error
