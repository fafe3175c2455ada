"""Reading a model's tensors again without `state_dict`, in loops that stay in C, for as long as nothing has changed."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.nn import Module

from fp8sync.adapters.module.state import Weight, is_plain

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter, DTensor)


def _each(name: str, objects: Iterable[Any]) -> list[Any]:
    return list(map(attrgetter(name), objects))


def _flat(view: str, dicts: Iterable[Any]) -> list[Any]:
    return list(chain.from_iterable(map(methodcaller(view), dicts)))


class Recalled:
    """Where `model` keeps the tensors of a `state` that was read in full. It keeps none of them.

    It remembers all that reading the state depends on: the tree of modules, their hooks, and their tensors' names,
    forms and ties. The tensors themselves are taken anew from the modules each time.
    """

    def __init__(self, model: Module, state: Mapping[str, Weight]) -> None:
        self._modules = list(model.modules())
        tensors = self._tensors()
        position = {id(tensor): number for number, tensor in enumerate(tensors)}
        self.is_possible = (
            is_plain(model)
            and all(map(_saves_what_it_holds, self._modules))
            and all(type(weight) in _PLAIN_TYPES and id(weight) in position for weight in state.values())
        )
        if self.is_possible:
            self._positions = [position[id(weight)] for weight in state.values()]
            self._sharded = [number for number, weight in enumerate(state.values()) if isinstance(weight, DTensor)]
            self._tree = self._read_tree(tensors)
            self._forms = self._read_forms(list(state.values()))[0]

    def local_parts(self) -> list[torch.Tensor] | None:
        """What this rank holds of each of the state's tensors now, or None if the state must be read again."""
        if not self.is_possible:
            return None
        tensors = self._tensors()
        if self._read_tree(tensors) != self._tree:
            return None
        forms, local = self._read_forms(list(map(tensors.__getitem__, self._positions)))
        return local if forms == self._forms else None

    def _tensors(self) -> list[Any]:
        return _flat("values", [*_each("_parameters", self._modules), *_each("_buffers", self._modules)])

    def _read_tree(self, tensors: Sequence[Any]) -> list[object]:
        """FSDP2 may have left gathered tensors in place of its shards. Those have another type."""
        modules = self._modules
        children = _each("_modules", modules)
        named = [*children, *_each("_parameters", modules), *_each("_buffers", modules)]
        hooks = [*_each("_state_dict_hooks", modules), *_each("_state_dict_pre_hooks", modules)]
        return [
            list(map(type, modules)),
            _flat("values", children),
            list(map(len, named)),
            _flat("keys", named),
            _flat("keys", hooks),
            list(map(frozenset, _each("_non_persistent_buffers_set", modules))),
            list(map(type, tensors)),
            _firsts(list(map(id, tensors))),
        ]

    def _read_forms(self, weights: list[Any]) -> tuple[list[object], list[torch.Tensor]]:
        sharded = list(map(weights.__getitem__, self._sharded))
        by_number = dict(enumerate(weights)) | dict(zip(self._sharded, _each("_local_tensor", sharded), strict=True))
        local = list(by_number.values())
        forms: list[object] = [_each("_spec", sharded), list(map(type, local)), _each("layout", local)]
        if set(_each("layout", local)) <= {torch.strided}:
            forms += [_each(name, local) for name in ("shape", "dtype", "device")]
            forms += [list(map(torch.Tensor.stride, local)), _firsts(list(map(torch.Tensor.data_ptr, local)))]
        return forms, local


def _firsts(values: list[int]) -> list[int]:
    """For each value, the position of the first that equals it. That shows ties, wherever the memory lies."""
    first = dict(zip(reversed(values), range(len(values) - 1, -1, -1), strict=True))
    return list(map(first.__getitem__, values))


def _saves_what_it_holds(module: Module) -> bool:
    """Any other code in `state_dict` may compute what it lists."""
    kind = type(module)
    is_stock = kind.state_dict is Module.state_dict and kind._save_to_state_dict is Module._save_to_state_dict
    has_fsdp2s_hook = hasattr(module, "_get_fsdp_state") or any(map(_is_sharded, module._parameters.values()))
    return is_stock and not module._state_dict_hooks and len(module._state_dict_pre_hooks) <= has_fsdp2s_hook


def _is_sharded(tensor: object) -> bool:
    return isinstance(tensor, DTensor)
