import itertools
import os
import secrets

import msgspec
import pytest
from torch.multiprocessing.reductions import StorageWeakRef

from fp8sync.bridge.layout import Arena
from fp8sync.bridge.payload import buckets
from fp8sync.bridge.plan import planner
from fp8sync.transport import nccl, site
from tests.support import bucketed, ipc_driver
from tests.support.nccl_driver import Communicator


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


@pytest.fixture
def driver(monkeypatch):
    return ipc_driver.install(monkeypatch)


@pytest.fixture
def small_buckets(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", bucketed.SMALL_BUCKET)
    monkeypatch.setattr(planner, "MOST_QUANTIZED_VALUES", 128 * 384)


@pytest.fixture
def a_gpu_and_a_machine_each(monkeypatch):
    numbers, here = itertools.count(), site.here

    def elsewhere(device):
        name = str(next(numbers))
        return msgspec.structs.replace(here(device), host=name, process=name, gpu=name)

    monkeypatch.setattr(site, "here", elsewhere)
    monkeypatch.setattr(nccl, "Communicator", Communicator)
    monkeypatch.setattr(nccl, "new_id", lambda: secrets.token_bytes(128))


@pytest.fixture(params=["at once", "in buckets"])
def bucket_bytes(request, monkeypatch):
    if request.param == "in buckets":
        monkeypatch.setattr(buckets, "BUCKET_BYTES", bucketed.SMALL_BUCKET)
        monkeypatch.setattr(planner, "MOST_QUANTIZED_VALUES", bucketed.SMALL_BUCKET // 2)
    return buckets.BUCKET_BYTES


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.s3)])
def url(request, tmp_path):
    """Of a store that is empty."""
    if request.param == "folder":
        return str(tmp_path / "store")
    return f"{os.environ['FP8SYNC_TEST_BUCKET']}/{secrets.token_hex(8)}"
