"""Where a trainer's model was loaded from, a folder or the Hugging Face hub, and the files that lie there."""

import contextlib
import os
from pathlib import Path

from fp8sync.adapters.checkpoint.folder import CONFIG, side_files, side_paths, weight_files
from fp8sync.adapters.checkpoint.reader import CheckpointSource
from fp8sync.adapters.models import hub
from fp8sync.bridge.errors import InputError

_ADAPTER_CONFIG = "adapter_config.json"  # with it, transformers would load the adapter's base in place of the folder
_SIDE_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.model.v*", "*.tiktoken", "*.py")
_WEIGHTS = ("model*.safetensors",)


class Origin:
    """`name` is a folder or a hub id, and `revision` the hub's commit. Only `fetch` uses the network."""

    def __init__(self, name: str | os.PathLike[str] | None, revision: str | None = None) -> None:
        self.name = os.fspath(name or "")
        self.revision = revision
        self._local = Path(self.name).absolute() if os.path.isdir(self.name) else None
        self._files: dict[str, bytes] = {}
        self._stamp: object = None

    def files(self) -> dict[str, bytes]:
        """Its tokenizer, chat templates and the like, as far as this machine has them."""
        folder = self._local or self.in_the_hubs_cache()
        if folder is None or not folder.is_dir():  # trainers remove old checkpoints, even the one they resumed from
            return self._files
        patterns = ("*",) if self._local else _SIDE_FILES  # a repository may also hold videos or data
        statuses = {path: path.stat() for path in side_paths(folder, patterns)}
        stamp = {path: (status.st_size, status.st_mtime_ns) for path, status in statuses.items()}
        if stamp != self._stamp:  # a tokenizer is megabytes long
            self._files = side_files(folder, patterns)
            self._files.pop(_ADAPTER_CONFIG, None)
            self._stamp = stamp
        return self._files

    def fetch(self) -> None:
        """Complete the hub's cache with the files beside the weights, which loading a model does not download."""
        if self._local is None and (cached := self.in_the_hubs_cache()):
            try:
                _download(self.name, cached.name, _SIDE_FILES)
            except InputError as error:
                raise InputError(f"no tokenizer is at hand, so pass one as tokenizer=: {error}") from error

    def in_the_hubs_cache(self) -> Path | None:
        """The folder of its revision there, if it has one."""
        if not self.name:
            return None
        import huggingface_hub

        with contextlib.suppress(ValueError):  # the name is no hub id
            config = huggingface_hub.try_to_load_from_cache(self.name, CONFIG, revision=self.revision)
            return Path(config).parent if isinstance(config, str) else None
        return None


class _HubCheckpoint(CheckpointSource):
    side_patterns = _SIDE_FILES  # a repository may also hold videos or data


def checkpoint_at(location: str | os.PathLike[str], origin: Origin) -> CheckpointSource:
    """A checkpoint that is named by its hub id is downloaded, at the trainer's own revision."""
    name = os.fspath(location)
    if os.path.exists(name):
        return CheckpointSource(name)
    cached = (name == origin.name and origin.in_the_hubs_cache()) or hub.locate(name).parent
    try:
        weight_files(cached)
    except InputError:  # the cache has the config, and not all the weights
        cached = _download(name, cached.name, _SIDE_FILES + _WEIGHTS)
    return _HubCheckpoint(cached)


def _download(name: str, revision: str, patterns: tuple[str, ...]) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=list(patterns)))
    except Exception as error:  # the types depend on the HTTP library of the hub's client
        raise InputError(f"the hub did not give the files of {name}: {' '.join(str(error).split())}") from error
