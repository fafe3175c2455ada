"""Finding a model's `config.json`: on the disk, or on the Hugging Face hub."""

import contextlib
import re
from pathlib import Path

from fp8sync.adapters.models.config import MODELOPT_FILE
from fp8sync.bridge.errors import InputError

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def locate(model: str) -> Path:
    """`model` itself if it exists. For a hub id, the `config.json` in the hub's cache; no weights are fetched."""
    path = Path(model)
    if path.exists():
        return path
    if not _HUB_ID.fullmatch(model) or path.parent.is_dir():  # a slip inside a folder that exists is not a hub id
        raise InputError(f"{model} does not exist: give a folder with a config.json, or a hub id as OWNER/NAME")
    import huggingface_hub.errors

    try:
        config = Path(huggingface_hub.hf_hub_download(model, "config.json"))
        with contextlib.suppress(huggingface_hub.errors.EntryNotFoundError):
            huggingface_hub.hf_hub_download(model, MODELOPT_FILE)  # it lands beside the config
        return config
    except Exception as error:  # the types depend on the HTTP library of the hub's client
        reason = " ".join(str(error).split())
        raise InputError(f"{model} is not a folder, and the hub gave no config.json for it: {reason}") from error
