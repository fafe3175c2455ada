"""Watching SGLang load a scheduler's models. It keeps no record of their tensors as they were built."""

import copy
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from sglang.srt.configs.load_config import LoadFormat
from sglang.srt.model_loader import loader as loaders

from fp8sync.adapters.models.config import MODELOPT_FILE
from fp8sync.adapters.replacing import replaced
from fp8sync.adapters.serving import checkpoint_start
from fp8sync.adapters.serving.settings import KEY
from fp8sync.adapters.sglang.model import SglangModel
from fp8sync.adapters.sglang.settings import MARK, OVERRIDES, engine_settings
from fp8sync.adapters.sglang.sleep import Loose
from fp8sync.bridge.errors import RefusedError

_READ_NO_CHECKPOINT = ("dummy", "sharded_state", "remote", "remote_instance")


class Loaded(NamedTuple):
    model: SglangModel
    config: Any  # SGLang's `ModelConfig`
    on_dummy_weights: bool
    to_convert: Path | None  # the checkpoint that it is to start from, if SGLang cannot load that
    loose: Loose


loaded: list[Loaded] = []  # in this process: the target, then any draft


def loader_for(stock: Callable[..., Any], load_config: Any, model_config: Any) -> Any:
    """SGLang's loader for an engine that takes syncs. It adds the model that it makes to `loaded`."""
    if not loaded:
        _require_no_other_scheme(model_config)
    load_config = copy.copy(load_config)
    extra = load_config.model_loader_extra_config
    load_config.model_loader_extra_config = {key: value for key, value in extra.items() if key != MARK}
    on_dummy_weights = load_config.load_format == LoadFormat.DUMMY
    if to_convert := _checkpoint_to_convert(load_config, model_config):
        load_config.load_format, load_config.model_loader_extra_config = LoadFormat.DUMMY, {}
    loader = stock(load_config, model_config)
    load_model, build, randomize = loader.load_model, loaders._initialize_model, loaders.initialize_dummy_weights
    built: list[SglangModel] = []

    def build_and_record(*arguments: Any, **keywords: Any) -> Any:
        built.append(SglangModel(build(*arguments, **keywords), model_config))
        return built[-1].root

    def randomize_validly(root: Any) -> None:
        randomize(root)
        for name, parameter in root.named_parameters():
            if name.endswith("_global_scale"):  # NVFP4's post-processing raises if those of fused parts differ
                parameter.data.fill_(1)

    def load_and_note(**keywords: Any) -> Any:
        with replaced(loaders, _initialize_model=build_and_record, initialize_dummy_weights=randomize_validly):
            root = load_model(**keywords)
        model = next((each for each in built if each.root is root), None) or SglangModel(root, model_config)
        loose = Loose(root, with_buffers=model_config.is_draft_model)
        loaded.append(Loaded(model, model_config, on_dummy_weights, to_convert, loose))
        return root

    loader.load_model = load_and_note
    return loader


def _require_no_other_scheme(config: Any) -> None:
    """With no `quantization_config`, SGLang turns to a file that no override reaches."""
    if config.quantization and config.model_override_args.get(KEY, {}) is None:
        raise RefusedError(
            f"bf16 was asked for, but SGLang would serve {config.quantization}: "
            f"start it without --quantization, from a folder without {MODELOPT_FILE}"
        )


def _checkpoint_to_convert(load_config: Any, config: Any) -> Path | None:
    """A draft with a checkpoint of its own is left to SGLang."""
    overrides = config.model_override_args
    has_own_checkpoint = any(config.model_path != target.config.model_path for target in loaded[:1])
    is_quantized = config.quantization is not None
    if load_config.load_format in _READ_NO_CHECKPOINT or has_own_checkpoint or not (is_quantized or KEY in overrides):
        return None
    folder = checkpoint_start.download(config.model_path, config.revision, load_config.download_dir)
    return folder if checkpoint_start.needs_conversion(folder, overrides.get(KEY), is_quantized, _respell) else None


def _respell(folder: Path) -> Any:
    return json.loads(engine_settings(folder)[OVERRIDES])[KEY]
