"""verl's extension of a vLLM worker, for an engine that takes syncs."""

from typing import Any

from verl.workers.rollout.vllm_rollout.utils import vLLMColocateWorkerExtension


class Fp8SyncExtension(vLLMColocateWorkerExtension):
    """Leaves vLLM's post-processing of the formats besides blockwise FP8 as it is.

    verl patches that for its own reload, by what the config names. Its patches for NVFP4 fail on vLLM 0.24.
    """

    def __new__(cls, vllm_config: Any, **keywords: Any) -> Any:
        is_blockwise = getattr(vllm_config.quant_config, "weight_block_size", None) is not None
        return super().__new__(cls, vllm_config=vllm_config if is_blockwise else None, **keywords)
