"""Megatron's DDP wrapper: which set-ups can be read, and finishing the gather that an optimizer step leaves open."""

from collections.abc import Sequence
from typing import Any

import torch

from fp8sync.adapters.megatron.naming import Slot
from fp8sync.adapters.megatron.storage import check_present, freed, is_freed, stored
from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import MXFP8, NVFP4, Format


class ParameterGather:
    """Makes the parameters of this rank's model chunks whole before they are read.

    `quantized` has the formats of the quantized parameters that are trained.
    """

    def __init__(self, chunks: Sequence[Any], slots: Sequence[Slot], quantized: set[Format]) -> None:
        self._overlapping = []
        self._unwrapped = []
        for chunk in chunks:
            config = getattr(chunk, "ddp_config", None)
            if config is None:
                self._unwrapped.append(chunk)
                continue
            _check_ddp_config(config, quantized)
            if getattr(config, "overlap_param_gather", False):
                self._overlapping.append(chunk)
        self._one_per_storage = _one_per_storage(slots) if self._overlapping else []
        # DDP takes all trainable parameters of a chunk, so the first tells.
        self._witnesses = [_first_trainable(chunk) for chunk in self._unwrapped]
        self._check_not_wrapped()

    def check(self) -> None:
        """Raises if this rank could not take part in `finish`."""
        self._check_not_wrapped()
        for slot in self._one_per_storage:
            check_present(slot.name, slot.tensor)
        for chunk in self._overlapping:
            _check_buffers(chunk)

    def finish(self) -> bool:
        """Collective. Until the gather, a step has changed all scales but only this rank's slice of the bytes.

        Returns whether there was a gather to finish.
        """
        for chunk in self._overlapping:
            chunk.start_param_sync(force_sync=True)
        return bool(self._overlapping)

    def _check_not_wrapped(self) -> None:
        for store, key in filter(None, self._witnesses):
            if hasattr(store[key], "main_grad"):
                raise InputError(
                    "the model's parameters belong to a DistributedDataParallel that the source was not given, so it "
                    "cannot finish that wrapper's parameter gather: make the MegatronSource from the wrapped chunks"
                )


def _check_ddp_config(config: Any, quantized: set[Format]) -> None:
    if getattr(config, "use_megatron_fsdp", False):
        raise InputError("Megatron-FSDP is not supported: its local tensors are not tensor-parallel shards")
    for kind in {"fp4" if format == NVFP4 else "fp8" for format in quantized}:
        if config.use_distributed_optimizer and not getattr(config, f"{kind}_param_gather", False):
            raise InputError(
                f"with {kind}_param=True and {kind}_param_gather=False the optimizer never changes the "
                f"{kind.upper()} weights: set {kind}_param_gather=True in DistributedDataParallelConfig"
            )
    if quantized and config.reuse_grad_buf_for_mxfp8_param_ag:
        if MXFP8 not in quantized:
            raise InputError("reuse_grad_buf_for_mxfp8_param_ag is for MXFP8: turn it off for other formats")
        if config.overlap_param_gather:
            raise InputError(
                "with reuse_grad_buf_for_mxfp8_param_ag and overlap_param_gather, finishing the gather could fill the "
                "weights from a buffer that holds gradients or zeros: turn off one of the two"
            )


def _check_buffers(chunk: Any) -> None:
    """Refuse if the memory that the gather writes has been offloaded."""
    for buffer in _ddp_buffers(chunk):
        if buffer.param_data is not None and is_freed(buffer.param_data):
            raise freed("the DistributedDataParallel parameter buffer")
        # Without the distributed optimizer, parameters are gathered by way of the gradients' memory.
        if not chunk.ddp_config.use_distributed_optimizer and is_freed(buffer.grad_data):
            raise InputError(
                "the gradient buffers have been freed, and this optimizer gathers parameters through them: "
                "sync before offloading them, or turn off overlap_param_gather"
            )


def _ddp_buffers(chunk: Any) -> list[Any]:
    attributes = vars(chunk)  # on any other module, `buffers` is a method
    return [*attributes.get("buffers", ()), *attributes.get("expert_parallel_buffers", ())]


def _one_per_storage(slots: Sequence[Slot]) -> list[Slot]:
    """Under DDP, thousands of parameters share a few allocations."""
    return list({stored(slot.tensor).untyped_storage().data_ptr(): slot for slot in slots}.values())


def _first_trainable(chunk: torch.nn.Module) -> tuple[dict[str, Any], str] | None:
    for module in chunk.modules():
        for key, parameter in module._parameters.items():
            if parameter is not None and parameter.requires_grad:
                return module._parameters, key
    return None
