"""A model in a vLLM worker, as `serving` needs to see it."""

import contextlib
import logging
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from vllm.model_executor.model_loader.reload import layerwise, meta, sanitize
from vllm.utils.torch_utils import set_default_torch_dtype

from fp8sync.adapters.serving.model import Built, Kernel
from fp8sync.adapters.vllm.worker.kernels import kernel_of

_UNRECORDED = ("bias", "e_score_correction_bias")  # loaded, though vLLM keeps no meta copy of them


class VllmModel:
    """An `EngineModel`."""

    routing_keys: Collection[str] = {
        *meta.SKIP_TENSORS,
        "e_score_correction_bias",
        "hash_indices_table",
        "routing_sink",
    } - {"bias"}

    def __init__(self, root: Any, dtype: torch.dtype) -> None:
        self.root = root
        self.dtype = dtype
        self._names = {module: name for name, module in root.named_modules()}
        self._is_gpt_oss = any(type(module).__name__.startswith("GptOss") for module in self._names)

    def as_built(self, module: Any) -> Built:
        """vLLM keeps meta copies from construction, with the classes and attributes that post-processing strips."""
        recorded = layerwise.get_layerwise_info(module).restore_metadata
        built = Built({}, {})
        for records, store, found in zip(recorded, (module._parameters, module._buffers), built, strict=True):
            unrecorded = {key: store.get(key) for key in _UNRECORDED if key not in records}
            if (bias := unrecorded.get("bias")) is not None:
                unrecorded["bias"] = _unpadded_bias(module, bias)
            found |= {key: _loadable(each, module) for key, each in (records | unrecorded).items() if each is not None}
        return built

    def load(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        with _without_dtype_warnings():
            self.root.load_weights(weights)

    def post_process(self, module: Any) -> None:
        vars(module).pop("_already_called_process_weights_after_loading", None)
        with set_default_torch_dtype(self.dtype):  # as under vLLM's loader
            module.quant_method.process_weights_after_loading(module)

    def kernel_of(self, module: Any) -> Kernel | None:
        return kernel_of(self._names[module], module, is_gpt_oss=self._is_gpt_oss)


def _loadable(record: torch.Tensor, module: Any) -> torch.Tensor:
    tensor: Any = sanitize.restore_layer_refs(meta.to_meta_tensor(record), module)
    # vLLM 0.24's reload leaves its own loader on the record, and outside a reload that one does nothing.
    while getattr(getattr(tensor, "weight_loader", None), "__name__", None) == "online_process_loader":
        tensor.weight_loader = tensor.weight_loader.__wrapped__
    return tensor


def _unpadded_bias(module: Any, bias: torch.Tensor) -> torch.Tensor:
    """A meta copy of a layer's bias as it was loaded. Marlin pads the live one."""
    record: torch.Tensor = meta.to_meta_tensor(bias)
    length = getattr(module, "output_size_per_partition", None)
    if length and bias.dim() == 1 and len(bias) > length:
        record.data = torch.empty(length, dtype=bias.dtype, device="meta")
    if length and not hasattr(record, "weight_loader"):  # before vLLM 0.31, Marlin leaves a bare parameter
        vars(record).update(weight_loader=module.weight_loader, output_dim=0)
    return record


@contextlib.contextmanager
def _without_dtype_warnings() -> Iterator[None]:
    """vLLM warns of each traced tensor whose type is not its parameter's. The plan converts those, and reports it."""

    def is_kept(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith("Attempted to load weight %s with dtype")

    logger = logging.getLogger("vllm.model_executor.models.utils")
    logger.addFilter(is_kept)
    try:
        yield
    finally:
        logger.removeFilter(is_kept)
