"""Having an engine that takes syncs choose Marlin on Hopper, unless its user names a kernel.

There vLLM prefers Humming and FlashInfer for MXFP8, NVFP4 and MXFP4. A sync cannot read their memory back, and Humming
shapes its MXFP4 tensors by the weights' values, so they cannot be refilled at all. vLLM's flags for kernels do not fit:
they would also hold on other GPUs, and for layers that Marlin cannot run.
"""

import functools
from collections.abc import Callable
from typing import Any

from fp8sync.adapters.versions import OLD_VLLM, VLLM
from fp8sync.adapters.vllm.settings import BACKEND


def prepare_for(config: Any) -> None:
    """Call it before the model is made. Engines that take no syncs choose as they would without fp8sync."""
    if _takes_syncs(config):
        _put_marlin_first()


def _takes_syncs(config: Any) -> bool:
    return getattr(getattr(config, "weight_transfer_config", None), "backend", None) == BACKEND


@functools.cache
@VLLM.blamed()
def _put_marlin_first() -> None:
    if OLD_VLLM.is_installed():  # in the spellings that fp8sync gives it, it takes Marlin by itself
        return
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.layers.fused_moe.oracle import mxfp4
    from vllm.model_executor.layers.quantization.quark.schemes import QuarkOCP_MX
    from vllm.model_executor.layers.quantization.utils.humming import priority

    def behind_marlin(backends: list[Any]) -> list[Any]:
        hoppers = mxfp4.Mxfp4MoeBackend.FLASHINFER_CUTLASS_MXFP4_BF16
        if hoppers in backends:
            backends.remove(hoppers)
            backends.insert(backends.index(mxfp4.Mxfp4MoeBackend.BATCHED_MARLIN) + 1, hoppers)
        return backends

    linear.prefers_humming = priority.prefers_humming = _amended(priority.prefers_humming, lambda _: False)
    mxfp4._get_priority_backends_for_gpt_oss = _amended(mxfp4._get_priority_backends_for_gpt_oss, behind_marlin)
    QuarkOCP_MX.create_weights = _noting_sizes(QuarkOCP_MX.create_weights)


def _noting_sizes(create_weights: Callable[..., None]) -> Callable[..., None]:
    """`create_weights`, which also gives the layer the two sizes that Marlin reads from it.

    Replicated layers lack them, and Quark's MXFP4 does not add them.
    """

    @functools.wraps(create_weights)
    def create_and_note(
        scheme: Any, layer: Any, output_partition_sizes: list[int], input_size_per_partition: int, **keywords: Any
    ) -> None:
        create_weights(scheme, layer, output_partition_sizes, input_size_per_partition, **keywords)
        layer.output_size_per_partition = sum(output_partition_sizes)
        layer.input_size_per_partition = input_size_per_partition

    return create_and_note


def _amended(function: Callable[..., Any], amend: Callable[[Any], Any]) -> Callable[..., Any]:
    """`function`, with its result amended for an engine that takes syncs. A process may hold others too."""
    from vllm.config import get_current_vllm_config_or_none

    @functools.wraps(function)
    def amended(*arguments: Any, **keywords: Any) -> Any:
        result = function(*arguments, **keywords)
        return amend(result) if _takes_syncs(get_current_vllm_config_or_none()) else result

    return amended
