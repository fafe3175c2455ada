"""Starting from a checkpoint that is not in the engine's format, such as one in BF16.

vLLM would take its bytes for quantized ones. So the model is made on dummy weights, and each worker then syncs the
checkpoint into its own part, before vLLM runs anything on it.
"""

import copy
import functools
import logging
import secrets
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from msgspec.structs import replace
from vllm.config import CUDAGraphMode, LoadConfig
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from fp8sync.adapters.checkpoint import CheckpointSource
from fp8sync.adapters.checkpoint.folder import CONFIG
from fp8sync.adapters.models.config import ModelConfig, read_json
from fp8sync.adapters.vllm.settings import engine_settings
from fp8sync.adapters.vllm.worker.sink import VllmSink
from fp8sync.bridge import Bridge, Receiver, Remote
from fp8sync.bridge.errors import InputError, RefusedError, SyncError
from fp8sync.bridge.protocol import messages as m
from fp8sync.transport.address import LOOPBACK, Network

log = logging.getLogger("fp8sync")
_KEY = "quantization_config"
_READ_NO_CHECKPOINT = (
    "dummy",
    *("sharded_state", "runai_streamer_sharded", "tensorizer"),  # what an engine has saved
    *("ipc_cache", "model_share", "modelexpress"),  # what one shares
)
_TIMEOUT = 600  # a disk that all workers read at once may be slow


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
    log.info("fp8sync: quantizing %s", folder)
    if device.type == "cuda":  # the receiver has a stream of its own
        torch.cuda.synchronize(device)
    network = Network(host=LOOPBACK, secret=secrets.token_hex(32))
    try:
        source = CheckpointSource(folder)
        sink = _StartingSink(model, _as_started(vllm_config), device, worker.model_runner)
        with Receiver(sink, network=network) as receiver:
            engine = Remote(receiver.address)
            engine.name = f"worker {vllm_config.parallel_config.rank}"
            with Bridge(source, [engine], network=network, timeout=_TIMEOUT) as bridge:
                bridge.sync()
    except SyncError as error:
        raise RefusedError(f"the engine cannot start from {folder}, which is not in its format: {error}") from error
    worker.reload_weights = functools.partial(_reload_other_weights, worker.reload_weights, folder)


def _reload_other_weights(stock: Any, folder: Path, *arguments: Any, **keywords: Any) -> Any:
    """Given no weights, vLLM's `reload_weights` would read the checkpoint after all."""
    if not (any(arguments) or keywords.get("weights_iterator") or keywords.get("weights_path")):
        raise RefusedError(f"vLLM cannot reload {folder}, which is not in the engine's format: use `fp8sync send`")
    return stock(*arguments, **keywords)


class _StartingSink(VllmSink):
    """One worker alone, before it has a scheduler."""

    def meet(self, trainer: m.TrainerInfo) -> list[str]:
        """The engine's config is the checkpoint's, with the changes that its user has asked for."""
        return []

    def claims(self) -> m.Claims:
        """The other workers read the other parts of each tensor."""
        return replace(super().claims(), partial={})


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
    if config.load_config.load_format in _READ_NO_CHECKPOINT or not (config.quant_config or _KEY in overrides):
        return None
    folder = _download(model.model, model.revision, config.load_config.download_dir)
    own = read_json(folder / CONFIG).get(_KEY) if (folder / CONFIG).is_file() else None
    asked = overrides.get(_KEY)
    if config.quant_config is None:  # the engine is to be unquantized
        return folder if own else None
    if asked and asked != own and not _is_respelling(asked, folder):
        return folder
    return folder if (asked or own) and _is_unquantized(folder) else None


def _is_respelling(asked: Any, folder: Path) -> bool:
    """Whether it is what `engine_settings` makes of a quantized checkpoint's own config."""
    try:
        return bool(ModelConfig.read(folder).declared) and asked == engine_settings(folder)["hf_overrides"][_KEY]
    except InputError:  # the sync names the cause
        return False


def _is_unquantized(folder: Path) -> bool:
    try:
        return not any(spec.format.block for spec in CheckpointSource(folder).specs)
    except InputError:  # files or a scheme that only vLLM reads
        return False


@functools.cache
def _download(model: str, revision: str | None, cache: str | None) -> Path:
    """A folder as it is. For a hub id, the files that transformers would load."""
    if Path(model).is_dir():
        return Path(model)
    wanted = ["*.json", "*.safetensors"]
    others = ["*/*", "consolidated*"]
    return Path(
        huggingface_hub.snapshot_download(
            model, revision=revision, cache_dir=cache, allow_patterns=wanted, ignore_patterns=others
        )
    )
