"""Keeping the kernels' own tensors, such as CUTLASS's strides, through sleep level 2.

vLLM 0.35 does this itself. vLLM 0.24 keeps only the model's buffers, and would compute garbage from right weights.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from fp8sync.adapters.vllm.worker.sleep import WEIGHTS_TAG


def install(refilled: Callable[[], Iterable[torch.Tensor]], are_weights_asleep: Callable[[], bool]) -> None:
    """Have each sleep keep all that was allocated with the weights, except the `refilled` tensors."""
    from vllm.device_allocator import cumem

    allocator = cumem.CuMemAllocator.get_instance()
    # A vLLM whose `sleep` takes this argument keeps the kernels' tensors itself.
    if "discardable" in inspect.signature(type(allocator).sleep).parameters:
        return
    sleep, wake_up = allocator.sleep, allocator.wake_up
    backups: dict[int, torch.Tensor] = {}  # by address on the GPU

    def back_up_and_sleep(offload_tags: Any = None) -> None:
        is_level_1 = WEIGHTS_TAG in (offload_tags or ())
        if not is_level_1 and not are_weights_asleep():
            skipped = {tensor.untyped_storage().data_ptr() for tensor in refilled()}
            for address, size in _live_blocks(allocator):
                if address not in skipped:
                    backups[address] = torch.empty(size, dtype=torch.uint8, device="cpu")
                    cumem.libcudart.cudaMemcpy(backups[address].data_ptr(), address, size)
        sleep(offload_tags)

    def wake_up_and_restore(tags: list[str] | None = None) -> None:
        wake_up(tags)
        if backups and not are_weights_asleep():
            for address, backup in backups.items():
                cumem.libcudart.cudaMemcpy(address, backup.data_ptr(), backup.nbytes)
            cumem.libcudart.cudaDeviceSynchronize()  # a copy from pageable memory may return before it has landed
            backups.clear()

    allocator.sleep = back_up_and_sleep
    allocator.wake_up = wake_up_and_restore


def _live_blocks(allocator: Any) -> Iterator[tuple[int, int]]:
    """The address and size of each tensor among the weights. torch lists them all, whichever object holds them."""
    for segment in torch.cuda.memory_snapshot():
        allocation = allocator.pointer_to_data.get(segment["address"])
        if allocation is not None and allocation.tag == WEIGHTS_TAG:
            for block in segment["blocks"]:
                if block["state"] != "inactive":
                    yield block["address"], block["size"]
