"""The routes that ship with Megatron-Bridge and vLLM: an export of whole tensors into vLLM's IPC engine."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import torch
from vllm.distributed.weight_transfer import (
    HTTPVLLMWeightSyncClient,
    ParamMeta,
    WeightSource,
    WeightTransferTrainerFactory,
)
from vllm.distributed.weight_transfer.ipc_engine import IPCTrainerInitInfo

Export = Callable[[], Iterator[tuple[str, torch.Tensor]]]
SERVER = {
    "weight_transfer_config": {"backend": "ipc"},
    "scheduler_cls": None,
    "worker_extension_cls": "benchmarks.peers.Worker",
    "environment": {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"},
}


def fp8_export(bridge: Any, model: Any) -> Export:
    def export() -> Iterator[tuple[str, torch.Tensor]]:
        bridge.export_weight_dtype = "fp8"
        return ((name, tensor) for name, tensor in bridge.export_hf_weights(model, show_progress=False))

    return export


def bf16_export(bridge: Any, model: Any) -> Export:
    """Dequantized by the export, and quantized again by Transformer Engine's kernel with amax / 448 scales."""
    from transformer_engine.pytorch.tensor.float8_blockwise_tensor import Float8BlockQuantizer, tex

    quantizer = Float8BlockQuantizer(tex.DType.kFloat8E4M3, rowwise=True, columnwise=False, force_pow_2_scales=False)

    def export() -> Iterator[tuple[str, torch.Tensor]]:
        bridge.export_weight_dtype = "bf16"
        for name, tensor in bridge.export_hf_weights(model, show_progress=False):
            if "_proj." not in name:
                yield name, tensor
                continue
            quantized = quantizer(tensor.contiguous())
            yield name, quantized._rowwise_data.view(torch.float8_e4m3fn)
            yield f"{name}_scale_inv", quantized._rowwise_scale_inv[:, : tensor.shape[1] // 128].contiguous()

    return export


def describe(export: Export) -> list[ParamMeta]:
    return [ParamMeta(name, tensor.dtype, tensor.shape) for name, tensor in export()]


class Exported(WeightSource):
    def __init__(self, export: Export, known: list[ParamMeta]) -> None:
        self._export, self._known = export, known

    @cached_property
    def metadata(self) -> list[ParamMeta]:
        return self._known

    def iter_full(self) -> Iterator[tuple[str, torch.Tensor]]:
        return self._export()


def connect(url: str, source: WeightSource, packed: bool) -> Callable[[], None]:
    """The function that sends one version. The caller pauses and resumes."""
    client, info = HTTPVLLMWeightSyncClient(url), IPCTrainerInitInfo(rank=0, packed=packed)
    return WeightTransferTrainerFactory.trainer_init(info, client=client, source=source).send_weights
