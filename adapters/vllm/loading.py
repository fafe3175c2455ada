"""The one change to vLLM's loaders: an engine that takes syncs does not load a checkpoint in another format."""

import functools
from typing import Any

from fp8sync.adapters.vllm.settings import BACKEND


@functools.cache
def install() -> None:
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    stock = BaseModelLoader.load_model

    @functools.wraps(stock)
    def load_model(loader: Any, vllm_config: Any, model_config: Any, *arguments: Any, **keywords: Any) -> Any:
        transfer = vllm_config.weight_transfer_config
        if transfer is not None and transfer.backend == BACKEND:
            from fp8sync.adapters.vllm.worker import checkpoint_start

            loader = checkpoint_start.loader_for(loader, vllm_config, model_config)
        return stock(loader, vllm_config, model_config, *arguments, **keywords)

    BaseModelLoader.load_model = load_model
