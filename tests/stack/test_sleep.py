"""Sleep, with vLLM's real allocator. Host memory plays the GPU's, and unmapping overwrites it."""

import ctypes
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from fp8sync.adapters.versions import OLD_VLLM
from tests.support.stack.processes import alone

pytestmark = pytest.mark.oldest_versions

BLOCK = 512
LOST = 0xEE


def _allocator(**memories_by_tag):
    sys.modules["vllm.cumem_allocator"] = None  # it needs the driver
    from vllm.device_allocator import cumem

    def unmap(handle):
        _, size, address, _ = handle
        ctypes.memset(address, LOST, size)

    cumem.cumem_available = True
    cumem.PIN_MEMORY = False
    cumem.libcudart = SimpleNamespace(cudaMemcpy=ctypes.memmove, cudaDeviceSynchronize=lambda: None)
    allocator = cumem.CuMemAllocator.get_instance()
    cumem.create_and_map = allocator._create_and_map = mock.Mock()  # vLLM 0.24 has functions, and 0.35 methods
    cumem.unmap_and_release = allocator._unmap_and_release = unmap
    for tag, memories in memories_by_tag.items():
        for memory in memories:
            handle = (0, memory.nbytes, memory.data_ptr(), 0)
            allocator.pointer_to_data[memory.data_ptr()] = cumem.AllocationData(handle, tag)
    return allocator


def _sleep_and_wake():
    from fp8sync.adapters.vllm.worker import sleep

    weights = torch.zeros(BLOCK, dtype=torch.uint8)
    allocator = _allocator(weights=[weights])
    is_asleep = sleep.watch(can_sleep=True)
    states = [is_asleep()]
    for tags in (["kv_cache"], ["weights"], None):
        allocator.sleep(offload_tags=())
        states.append(is_asleep())
        allocator.wake_up(tags)
        states.append(is_asleep())
    return states


def test_sleeping_weights_are_noticed():
    assert alone(_sleep_and_wake) == [False, True, True, True, False, True, False]


def _segment(memory, states):
    """As torch's snapshot describes it."""
    start = memory.data_ptr()
    blocks = [{"address": start + index * BLOCK, "size": BLOCK, "state": state} for index, state in enumerate(states)]
    return {"address": start, "total_size": memory.nbytes, "blocks": blocks}


def _sleep_with_a_backup():
    from fp8sync.adapters.vllm.worker import sleep, sleep_backup

    weights = torch.zeros(3, BLOCK, dtype=torch.uint8)
    cache = torch.zeros(1, BLOCK, dtype=torch.uint8)
    parameter, strides, freed = (torch.from_numpy(block) for block in weights.numpy())  # a storage for each
    live = "active_allocated"
    torch.cuda.memory_snapshot = lambda: [_segment(weights, [live, live, "inactive"]), _segment(cache, [live])]
    allocator = _allocator(weights=[weights], kv_cache=[cache])
    sleep_backup.install(lambda: [parameter], sleep.watch(can_sleep=True))

    def contents():
        return [tensor.unique().item() for tensor in (parameter, strides, freed, cache)]

    for value in (1, 2):  # each sleep keeps what is there then
        weights.fill_(value)
        cache.fill_(value)
        allocator.sleep(offload_tags=())
        allocator.wake_up(["kv_cache"])
        assert contents() == [LOST] * 4, "memory that is still unmapped was written"
        allocator.sleep(offload_tags=())  # there is nothing to read now
        allocator.wake_up(["weights"])
        assert contents() == [LOST, value, LOST, LOST]
    weights.fill_(3)
    allocator.sleep(offload_tags=("weights",))
    allocator.wake_up()
    assert contents() == [3, 3, 3, LOST]


def _install_changes_nothing():
    from fp8sync.adapters.vllm.worker import sleep_backup

    allocator = _allocator()
    before = allocator.sleep, allocator.wake_up
    sleep_backup.install(list, lambda: False)
    assert (allocator.sleep, allocator.wake_up) == before


def _sleep_with_room_for_one_workspace():
    """The first stays mapped, and the second is copied."""
    from fp8sync.adapters.vllm.worker import sleep, sleep_backup

    sleep_backup.MAX_BYTES_LEFT_MAPPED = BLOCK
    memories = [torch.zeros(BLOCK, dtype=torch.uint8) for _ in range(4)]
    unused, parameter, first, second = memories
    segments = [_segment(memory, ["inactive" if memory is unused else "active_allocated"]) for memory in memories]
    torch.cuda.memory_snapshot = lambda: segments
    allocator = _allocator(weights=memories)
    sleep_backup.install(lambda: [parameter], sleep.watch(can_sleep=True))

    def contents():
        return [memory.unique().item() for memory in memories]

    def mapped_again():
        handles = [call.args[0] for call in allocator._create_and_map.mock_calls]
        allocator._create_and_map.reset_mock()
        return sorted(address for _, _, address, _ in handles)

    for value in (1, 2):
        for memory in memories:
            memory.fill_(value)
        allocator.sleep(offload_tags=())
        assert contents() == [LOST, LOST, value, LOST]
        allocator.wake_up(["weights"])
        assert contents() == [LOST, LOST, value, value]
        assert mapped_again() == sorted(memory.data_ptr() for memory in (unused, parameter, second))
    allocator.sleep(offload_tags=("weights",))
    assert contents() == [LOST] * 4, "the allocator has lost track of an allocation"
    allocator.wake_up()
    assert first.unique().item() == 2


@pytest.mark.parametrize("scene", [_sleep_with_a_backup, _sleep_with_room_for_one_workspace])
def test_level_2_keeps_a_kernels_tensors_unless_vllm_does_that_itself(scene):
    alone(scene if OLD_VLLM.is_installed() else _install_changes_nothing)
