"""What a colocated RL step does around its sync: the engine sleeps, and the trainer's weights move."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from fp8sync.adapters.megatron.storage import stored
from tests.support.stack.engines import Server

_STORAGES_AT_ONCE = 4096  # bounds the GPU memory that the waiting copies take


def _bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def offload_and_reload(model: Sequence[torch.nn.Module]) -> None:
    """Free the memory of a trainer's weights, and bring them back in new allocations, as any offload does.

    They wait on the GPU instead of the host, which saves only time that is not measured.
    """
    parameters = (getattr(each, "_local_tensor", each) for chunk in model for each in chunk.parameters())
    storages = [stored(parameter).untyped_storage() for parameter in parameters]
    storages = list({storage.data_ptr(): storage for storage in storages}.values())  # parameters may share one
    for start in range(0, len(storages), _STORAGES_AT_ONCE):
        _move(storages[start : start + _STORAGES_AT_ONCE])
    torch.cuda.empty_cache()


def _move(storages: list[torch.UntypedStorage]) -> None:
    copies = [_bytes_of(storage).clone() for storage in storages]
    for storage in storages:
        storage.resize_(0)
    torch.cuda.empty_cache()
    for storage, copy in zip(storages, copies, strict=True):
        storage.resize_(len(copy))
        _bytes_of(storage).copy_(copy)


@contextlib.contextmanager
def colocated_step(server: Server, model: Sequence[torch.nn.Module]) -> Iterator[None]:
    """Inside, the engine's weights are awake but lost, and it runs nothing. Its KV cache wakes afterwards."""
    server.post("/sleep?level=2")
    offload_and_reload(model)
    server.post("/wake_up?tags=weights")
    try:
        yield
    finally:
        server.post("/wake_up?tags=kv_cache")
