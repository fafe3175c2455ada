"""Starting from a checkpoint that is not in the engine's format, such as one in BF16.

The engine would take its bytes for quantized ones. So the model is made on dummy weights, and each worker then syncs
the checkpoint into its own part, before anything is served.
"""

import functools
import logging
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from msgspec.structs import replace

from fp8sync.adapters.checkpoint import CheckpointSource
from fp8sync.adapters.checkpoint.folder import CONFIG
from fp8sync.adapters.models.config import ModelConfig, read_json
from fp8sync.adapters.serving.sink import EngineSink
from fp8sync.bridge import Bridge, Receiver, Remote
from fp8sync.bridge.errors import InputError, RefusedError, SyncError
from fp8sync.bridge.protocol import messages as m
from fp8sync.transport.address import LOOPBACK, Network

log = logging.getLogger("fp8sync")

_TIMEOUT = 600  # a disk that all workers read at once may be slow


class Starting(EngineSink):
    """The sink of one worker alone. It comes first among the bases of an engine's own."""

    def meet(self, trainer: m.TrainerInfo) -> list[str]:
        """The engine's config is the checkpoint's, with the changes that its user has asked for."""
        return []

    def claims(self) -> m.Claims:
        """The other workers read the other parts of each tensor."""
        return replace(super().claims(), partial={})


def fill(folder: Path, sink: Starting, rank: int) -> None:
    """Sync the checkpoint into one worker's model. An error keeps the engine from starting."""
    log.info("fp8sync: quantizing %s", folder)
    if sink.device.type == "cuda":  # the receiver has a stream of its own
        torch.cuda.synchronize(sink.device)
    network = Network(host=LOOPBACK, secret=secrets.token_hex(32))
    try:
        source = CheckpointSource(folder)
        with Receiver(sink, network=network) as receiver:
            engine = Remote(receiver.address)
            engine.name = f"worker {rank}"
            with Bridge(source, [engine], network=network, timeout=_TIMEOUT) as bridge:
                bridge.sync()
    except SyncError as error:
        raise RefusedError(f"the engine cannot start from {folder}, which is not in its format: {error}") from error


def needs_conversion(folder: Path, asked: Any, is_quantized: bool, respell: Callable[[Path], Any]) -> bool:
    """Whether an engine with the `quantization_config` override `asked` cannot load this checkpoint as it is.

    `respell` gives the config that `engine_settings` makes of a quantized checkpoint's own.
    """
    has_config = (folder / CONFIG).is_file()
    if not is_quantized:
        return has_config and _declares_a_scheme(folder)
    own = read_json(folder / CONFIG).get("quantization_config") if has_config else None
    if asked and asked != own and not _is_respelling(asked, folder, respell):
        return True
    return bool(asked or own) and _is_unquantized(folder)


def _declares_a_scheme(folder: Path) -> bool:
    """In any of the places where releases do, such as `text_config`."""
    config = ModelConfig.read(folder, may_be_foreign=True)
    return bool(config.declared) or config.is_foreign


def _is_respelling(asked: Any, folder: Path, respell: Callable[[Path], Any]) -> bool:
    try:
        return bool(ModelConfig.read(folder).declared) and asked == respell(folder)
    except InputError:  # the sync names the cause
        return False


def _is_unquantized(folder: Path) -> bool:
    try:
        return not any(spec.format.block for spec in CheckpointSource(folder).specs)
    except InputError:  # files or a scheme that only the engine reads
        return False


@functools.cache
def download(model: str, revision: str | None, cache: str | None) -> Path:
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
