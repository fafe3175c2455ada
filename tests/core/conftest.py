import pytest
from torch.multiprocessing.reductions import StorageWeakRef

from fp8sync.bridge.layout import Arena


@pytest.fixture
def arenas(monkeypatch):
    """The size and the storage of each buffer that a route allocates."""
    made, allocate = [], Arena.allocate

    def recorded(arena, device):
        buffer = allocate(arena, device)
        made.append((arena.size, StorageWeakRef(buffer.untyped_storage())))
        return buffer

    monkeypatch.setattr(Arena, "allocate", recorded)
    return made
