"""The files that describe a live transformers model: what it says now, over what it was loaded with."""

import json
from collections.abc import Mapping
from typing import Any

import torch

from fp8sync.adapters.checkpoint.description import TIED, embedding_of, head_of, set_dtype, set_everywhere
from fp8sync.adapters.checkpoint.folder import CONFIG
from fp8sync.adapters.checkpoint.origin import Origin
from fp8sync.bridge.formats import dtype_name
from fp8sync.bridge.layout import Layout

_GENERATION = "generation_config.json"


class ModelFiles:
    """`model` is without its wrappers."""

    def __init__(self, model: torch.nn.Module) -> None:
        config = getattr(model, "config", None)
        self.origin = Origin(getattr(config, "name_or_path", None), getattr(config, "_commit_hash", None))
        self._model: Any = model
        self._config = b""
        self._config_made_from: object = None

    def files(self, config: bytes | None, compute_dtype: torch.dtype | None, layout: Layout) -> Mapping[str, bytes]:
        """`config` is the model's config as it is now, and `layout` what is sent of the model."""
        if config is None:
            return {}
        if self._config_made_from != (config, compute_dtype, layout):
            self._config = self._as_held(config, compute_dtype, layout)
            self._config_made_from = config, compute_dtype, layout
        files = {**self.origin.files(), CONFIG: self._config}
        generation = getattr(self._model, "generation_config", None)
        if hasattr(generation, "to_json_string"):
            files[_GENERATION] = _generation_json(generation)
        return files

    def _as_held(self, config: bytes, compute_dtype: torch.dtype | None, layout: Layout) -> bytes:
        """The config stays as it was through `Module.to`, and when a head is tied or untied by hand or by PEFT."""
        embedding = self._weight_of("get_input_embeddings")
        if embedding is None:
            return config
        settings = json.loads(config)
        set_dtype(settings, dtype_name(compute_dtype or embedding.dtype))
        specs = list({held.spec.name: held.spec for held in layout.held}.values())
        if embedding_of(specs) and head_of(specs):  # tied weights are sent once
            set_everywhere(settings, TIED, False)
        elif embedding is self._weight_of("get_output_embeddings"):
            set_everywhere(settings, TIED, True)
        return json.dumps(settings, indent=2).encode()

    def _weight_of(self, getter: str) -> Any:
        try:
            layer = getattr(self._model, getter)()
            return getattr(layer, "token_adapter", layer).weight  # PEFT's wrapper would compute a copy
        except (AttributeError, NotImplementedError):  # the model has no such layer
            return None


def _generation_json(generation: Any) -> bytes:
    settings = json.loads(generation.to_json_string(use_diff=True))
    settings.pop("compile_config", None)  # transformers does not save it either
    return json.dumps(settings, indent=2).encode()
