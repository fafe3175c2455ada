"""Holding the engine to its list of unquantized layers. It looks some up under names that are on no list."""

import re
from collections.abc import Iterable

import torch

from fp8sync.adapters.models.declared import IGNORE_KEYS, settings_of
from fp8sync.adapters.serving.twins import Target
from fp8sync.bridge.errors import RefusedError, some

_QUANTIZED = (torch.float8_e4m3fn, torch.uint8)
_BRACKETS = re.compile(r"[][]")  # for ModelOpt, some names are written as globs that match just that name


def require_ignored_unquantized(targets: Iterable[Target], quantization: object) -> None:
    """Raise RefusedError if a weight that the quantization_config leaves out by name would be served quantized."""
    settings = settings_of(quantization) if isinstance(quantization, dict) else {}
    listed = {_BRACKETS.sub("", name) for key in IGNORE_KEYS for name in settings.get(key) or ()}
    missed = {
        module: target
        for target in targets
        if target.twin.dtype in _QUANTIZED
        for write in target.writes
        if (module := write.source.name.removesuffix(".weight")) in listed
    }
    if not missed:
        return
    layer = next(iter(missed.values())).module
    own_name = getattr(layer, "prefix", None) or getattr(layer, "layer_name", None)
    advice = f"it looks for the first as {own_name}, so list that too" if own_name else "it has no name for the first"
    raise RefusedError(
        f"the engine quantizes {some(list(missed), 3)}, though its quantization_config leaves them out: "
        f"{advice}. To serve them quantized, take them off the list"
    )
