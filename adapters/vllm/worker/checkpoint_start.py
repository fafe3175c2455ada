"""Having vLLM start from a checkpoint that is not in the engine's format, by a sync."""

import copy
import functools
import secrets
from pathlib import Path
from typing import Any

import torch
from vllm.config import CUDAGraphMode, LoadConfig
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from fp8sync.adapters.serving import checkpoint_start
from fp8sync.adapters.serving.settings import KEY
from fp8sync.adapters.vllm.settings import engine_settings
from fp8sync.adapters.vllm.worker.sink import VllmSink
from fp8sync.bridge.errors import RefusedError

_READ_NO_CHECKPOINT = (
    "dummy",
    *("sharded_state", "runai_streamer_sharded", "tensorizer"),  # what an engine has saved
    *("ipc_cache", "model_share", "modelexpress"),  # what one shares
)


def loader_for(loader: Any, vllm_config: Any, model_config: Any) -> Any:
    """vLLM's `loader`, unless the checkpoint is left to `fill`. A draft with a checkpoint of its own is loaded."""
    if model_config.model == vllm_config.model_config.model and _checkpoint_to_convert(vllm_config):
        return DummyModelLoader(LoadConfig(load_format="dummy", device=loader.load_config.device))
    return loader


def fill(model: Any, vllm_config: Any, device: torch.device, worker: Any) -> None:
    """Sync such a checkpoint into this worker's model. An error keeps the engine from starting."""
    folder = _checkpoint_to_convert(vllm_config)
    if folder is None:
        return
    sink = _StartingSink(model, _as_started(vllm_config), device, worker.model_runner)
    checkpoint_start.fill(folder, sink, vllm_config.parallel_config.rank)
    worker.reload_weights = functools.partial(_reload_other_weights, worker.reload_weights, folder)


def _reload_other_weights(stock: Any, folder: Path, *arguments: Any, **keywords: Any) -> Any:
    """Given no weights, vLLM's `reload_weights` would read the checkpoint after all."""
    if not (any(arguments) or keywords.get("weights_iterator") or keywords.get("weights_path")):
        raise RefusedError(f"vLLM cannot reload {folder}, which is not in the engine's format: use `fp8sync send`")
    return stock(*arguments, **keywords)


class _StartingSink(checkpoint_start.Starting, VllmSink):
    """One worker alone, before it has a scheduler."""


def _as_started(config: Any) -> Any:
    """vLLM's config, but true to this moment: on dummy weights, with no CUDA graph, no sleep and no scheduler."""
    dummy = _changed(config.load_config, load_format="dummy")
    speculative = config.speculative_config
    if speculative is not None:
        draft = speculative.draft_model_config
        shares_checkpoint = draft is not None and draft.model == config.model_config.model
        own = getattr(speculative, "draft_load_config", None) or config.load_config
        speculative = _changed(speculative, draft_load_config=dummy if shares_checkpoint else own)
    return _changed(
        config,
        load_config=dummy,
        speculative_config=speculative,
        compilation_config=_changed(config.compilation_config, cudagraph_mode=CUDAGraphMode.NONE),
        model_config=_changed(config.model_config, enable_sleep_mode=False),
        instance_id=secrets.token_hex(8),
    )


def _changed(config: Any, **changes: Any) -> Any:
    """A shallow copy. `dataclasses.replace` would have vLLM work out its settings again."""
    changed = copy.copy(config)
    vars(changed).update(changes)
    return changed


def _checkpoint_to_convert(config: Any) -> Path | None:
    """The model's folder, if the engine is to start from it and vLLM cannot load it as it is."""
    model = config.model_config
    overrides = model.hf_overrides if isinstance(model.hf_overrides, dict) else {}
    if config.load_config.load_format in _READ_NO_CHECKPOINT or not (config.quant_config or KEY in overrides):
        return None
    folder = checkpoint_start.download(model.model, model.revision, config.load_config.download_dir)
    is_quantized = config.quant_config is not None
    return folder if checkpoint_start.needs_conversion(folder, overrides.get(KEY), is_quantized, _respell) else None


def _respell(folder: Path) -> Any:
    return engine_settings(folder)["hf_overrides"][KEY]
