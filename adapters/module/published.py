"""The names and shapes of the checkpoint that a transformers model was loaded from, and the way back to them.

transformers saves by running its loading rules backwards. Renaming loses information, and so does joining parts of
unequal size, so for some architectures that gives other tensors than were loaded.
"""

import copy
import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from fp8sync.adapters.checkpoint.folder import weight_files
from fp8sync.adapters.checkpoint.origin import Origin
from fp8sync.bridge.errors import InputError

Shapes = Mapping[str, tuple[int, ...]]
Tensors = dict[str, torch.Tensor]
Revert = Callable[[list[Any], Tensors], Tensors]
"""Runs some of transformers' loading rules backwards."""


# Trainers remove old checkpoints, even the one that they resumed from, and a model's names must outlast that.
_read_before: "weakref.WeakKeyDictionary[torch.nn.Module, Shapes]" = weakref.WeakKeyDictionary()


def published_shapes(model: Any) -> Shapes:
    """The tensors in the safetensors files that `model` came from. Empty unless those are on this machine."""
    if model not in _read_before:
        name, revision = model.config.name_or_path, getattr(model.config, "_commit_hash", None)
        folder = Path(name) if os.path.isdir(name) else Origin(name, revision).in_the_hubs_cache()
        _read_before[model] = _shapes_in(folder) if folder else {}
    return _read_before[model]


def _shapes_in(folder: Path) -> Shapes:
    shapes: dict[str, tuple[int, ...]] = {}
    try:
        for path in weight_files(folder).paths:
            with safe_open(path, "pt") as file:
                shapes |= {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    except (InputError, OSError, SafetensorError):
        return {}
    return shapes


def are_published(saved: Shapes, published: Shapes, prefix: str) -> bool:
    """Whether the checkpoint has each of the `saved` tensors. Loaders take a name with or without `prefix`."""
    return all(
        any(published.get(spelling) == shape for spelling in _spellings(name, prefix)) for name, shape in saved.items()
    )


def _spellings(name: str, prefix: str) -> tuple[str, str]:
    """`name`, and the same with the base model's prefix removed or added."""
    return name, name.removeprefix(f"{prefix}.") if name.startswith(f"{prefix}.") else f"{prefix}.{name}"


class WayBack:
    """A conversion from a model's tensors to the `published` ones, found by running the loading `rules` forwards.

    transformers first renames a checkpoint's tensors, and then joins, splits or transposes some. Only the second step
    is run backwards. A tensor that the checkpoint lacks, such as a new head, is named as transformers would save it.
    """

    def __init__(self, published: Shapes, rules: Sequence[Any], prefix: str, revert: Revert) -> None:
        self._prefix = prefix
        self._revert = revert
        self._published = published
        self._converters = [rule for rule in rules if hasattr(rule, "operations")]
        self._renamings = [rule for rule in rules if not hasattr(rule, "operations")]
        self._origins: dict[str, str] = {}  # the published names, by what the first step makes of them
        renamings = copy.deepcopy(self._renamings)  # some remember what they have seen
        for origin in sorted(published):
            name = origin
            for rule in renamings:
                name, _ = rule.rename_source_key(name)
            self._origins.setdefault(name, origin)
        self._joins = self._find_joins()

    def _find_joins(self) -> dict[str, tuple[int, list[str]]]:
        """For each tensor that is a plain concatenation: the dimension, and its parts' published names in order."""
        parts: dict[str, list[tuple[int, str]]] = defaultdict(list)
        dimensions = {}
        for name, origin in self._origins.items():
            for rule in self._converters:
                joined, pattern = rule.rename_source_key(name)
                if pattern is None:
                    continue
                if [type(each).__name__ for each in rule.operations] == ["Concatenate"] and "*" not in pattern:
                    parts[joined].append((rule.source_patterns.index(pattern), origin))
                    dimensions[joined] = rule.operations[0].dim
                break
        return {name: (dimensions[name], [origin for _, origin in sorted(each)]) for name, each in parts.items()}

    def __call__(self, tensors: Tensors) -> Tensors:
        saved: Tensors = {}
        others = {}
        for name, tensor in tensors.items():
            if parts := self._split(name, tensor):
                saved |= parts
            else:
                others[name] = tensor
        converted = self._revert(self._converters, others)
        unpublished = {}
        for name, tensor in converted.items():
            if (origin := self._origin_of(name, converted)) is None:
                unpublished[name] = tensor
            else:
                _add(saved, origin, tensor)
        for name, tensor in self._revert(self._renamings, unpublished).items():
            _add(saved, name, tensor)
        return saved

    def _split(self, name: str, tensor: torch.Tensor) -> Tensors:
        """The parts that `tensor` was joined from, if it was and still has their size."""
        for spelling in _spellings(name, self._prefix):
            if spelling in self._joins:
                dimension, origins = self._joins[spelling]
                sizes = [self._published[origin][dimension] for origin in origins]
                if sum(sizes) == tensor.shape[dimension]:
                    return dict(zip(origins, tensor.split(sizes, dimension), strict=True))
        return {}

    def _origin_of(self, name: str, neighbours: Iterable[str]) -> str | None:
        _, respelled = _spellings(name, self._prefix)
        spellings = [name] if respelled in neighbours else [name, respelled]
        renamed = (self._origins[each] for each in spellings if each in self._origins)
        # transformers leaves a name as it is where renaming leads to none of the model's.
        return next(renamed, name if name in self._published else None)


def _add(saved: Tensors, name: str, tensor: torch.Tensor) -> None:
    if saved.setdefault(name, tensor) is not tensor:
        raise InputError(f"two tensors would be saved as {name}")
