"""Keeping the kernels' own tensors, such as CUTLASS's strides, through sleep level 2.

vLLM 0.35 does this itself. vLLM 0.24 keeps only the model's buffers, and would compute garbage from right weights.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from fp8sync.adapters.vllm.worker.sleep import WEIGHTS_TAG

# Room for a kernel's workspace. Copying one of 32 MiB back from the host would add about 10 ms to each wake.
MAX_BYTES_LEFT_MAPPED = 64 << 20


def install(refilled: Callable[[], Iterable[torch.Tensor]], are_weights_asleep: Callable[[], bool]) -> None:
    """Have each sleep keep all that was allocated with the weights, except the `refilled` tensors."""
    from vllm.device_allocator import cumem

    allocator = cumem.CuMemAllocator.get_instance()
    # A vLLM whose `sleep` takes this argument keeps the kernels' tensors itself.
    if "discardable" in inspect.signature(type(allocator).sleep).parameters:
        return
    sleep, wake_up = allocator.sleep, allocator.wake_up
    backup = _Backup(allocator, cumem.libcudart)

    def back_up_and_sleep(offload_tags: Any = None) -> None:
        is_level_1 = WEIGHTS_TAG in (offload_tags or ())
        if not is_level_1 and not are_weights_asleep():
            backup.save(skipped={tensor.untyped_storage().data_ptr() for tensor in refilled()})
        sleep(offload_tags)

    def wake_up_and_restore(tags: list[str] | None = None) -> None:
        wake_up(tags)
        if not are_weights_asleep():
            backup.restore()

    allocator.sleep = back_up_and_sleep
    allocator.wake_up = wake_up_and_restore


class _Backup:
    """Keeps tensors from one sleep to the next wake. Each dict's keys are addresses on the GPU."""

    def __init__(self, allocator: Any, libcudart: Any) -> None:
        self._allocations: dict[int, Any] = allocator.pointer_to_data  # vLLM unmaps and maps exactly these
        self._libcudart = libcudart
        self._left_mapped: dict[int, Any] = {}
        self._on_host: dict[int, torch.Tensor] = {}

    def save(self, skipped: set[int]) -> None:
        """An allocation that holds no `skipped` tensor stays mapped, if there is room. Other tensors go to the host."""
        room = MAX_BYTES_LEFT_MAPPED
        for segment in self._segments_of_weights():
            # torch lists every tensor here, whichever object holds it.
            sizes = {block["address"]: block["size"] for block in segment["blocks"] if block["state"] != "inactive"}
            holds_only_kept_tensors = bool(sizes) and skipped.isdisjoint(sizes)
            if holds_only_kept_tensors and segment["total_size"] <= room:
                room -= segment["total_size"]
                # Out of vLLM's dict, it is neither unmapped by the sleep nor mapped again by the wake.
                self._left_mapped[segment["address"]] = self._allocations.pop(segment["address"])
                continue
            for address in sizes.keys() - skipped:
                self._on_host[address] = torch.empty(sizes[address], dtype=torch.uint8, device="cpu")
                self._libcudart.cudaMemcpy(self._on_host[address].data_ptr(), address, sizes[address])

    def restore(self) -> None:
        """Hand the mapped allocations back to vLLM, and copy the other tensors to their old addresses."""
        self._allocations.update(self._left_mapped)
        self._left_mapped.clear()
        for address, copy in self._on_host.items():
            self._libcudart.cudaMemcpy(address, copy.data_ptr(), copy.nbytes)
        if self._on_host:
            self._libcudart.cudaDeviceSynchronize()  # a copy from pageable memory may return before it has landed
        self._on_host.clear()

    def _segments_of_weights(self) -> Iterator[dict[str, Any]]:
        """torch's description of each allocation that was made while the model was loaded."""
        for segment in torch.cuda.memory_snapshot():
            allocation = self._allocations.get(segment["address"])
            if allocation is not None and allocation.tag == WEIGHTS_TAG:
                yield segment
