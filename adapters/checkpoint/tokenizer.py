"""Which tokenizer goes into an export."""

import logging
import os
import re
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from fp8sync.adapters.checkpoint.folder import TEMPLATES, side_files
from fp8sync.adapters.checkpoint.origin import Origin
from fp8sync.bridge.errors import InputError

log = logging.getLogger("fp8sync")

_VOCABULARY = re.compile(r"tokenizer\.json|tekken\.json|vocab\.\w+|.*\.(model|tiktoken)(\.v\w+)?")
_SETTINGS = re.compile(r"tokenizer_config\.json|merges\.txt|(added_tokens|special_tokens_map)\.json")
_TEMPLATE = re.compile(rf"chat_template\.\w+|{TEMPLATES}/.*")


def overlaid(older: Mapping[str, bytes], newer: Mapping[str, bytes]) -> dict[str, bytes]:
    """The files of both. A tokenizer is replaced whole, since a file of the old one could overrule the new one."""
    if _has_tokenizer(newer):
        older = {name: content for name, content in older.items() if not _is_of_a_tokenizer(name)}
    return {**older, **newer}


def with_tokenizer(files: Mapping[str, bytes], tokenizer: Any, origin: Origin) -> dict[str, bytes]:
    """`files` with `tokenizer` if that is given, else with their own, else with that of the model on the hub."""
    if tokenizer is not None:
        return overlaid(files, _files_of(tokenizer))
    if not _has_tokenizer(files):
        origin.fetch()
        files = {name: content for name, content in origin.files().items() if _is_of_a_processor(name)} | dict(files)
    if not _has_tokenizer(files):
        log.warning("the export has no tokenizer, since the source has none: pass tokenizer=, or give vLLM --tokenizer")
    return dict(files)


def _files_of(tokenizer: Any) -> dict[str, bytes]:
    if isinstance(tokenizer, str | os.PathLike):
        found = side_files(Path(tokenizer)) if os.path.isdir(tokenizer) else {}
        files = {name: content for name, content in found.items() if _is_of_a_processor(name)}
        if not _has_tokenizer(files):
            raise InputError(f"{tokenizer} is not a folder that holds a tokenizer")
        return files
    if not hasattr(tokenizer, "save_pretrained"):
        raise InputError(f"tokenizer= takes a tokenizer, a processor or a folder, not {type(tokenizer).__name__}")
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return side_files(Path(folder))


def _has_tokenizer(names: Collection[str]) -> bool:
    return any(map(_VOCABULARY.fullmatch, names))


def _is_of_a_tokenizer(name: str) -> bool:
    return any(pattern.fullmatch(name) for pattern in (_VOCABULARY, _SETTINGS, _TEMPLATE))


def _is_of_a_processor(name: str) -> bool:
    """A processor is a tokenizer, the settings for images and sound, and any code of their own."""
    return _is_of_a_tokenizer(name) or name.endswith(("processor_config.json", ".py"))
