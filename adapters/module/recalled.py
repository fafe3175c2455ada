"""Reading a model's tensors again without `state_dict`, in loops that stay in C, for as long as nothing has changed."""

import operator
from collections.abc import Iterable, Sequence
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.nn import Module

from fp8sync.adapters.module import peft
from fp8sync.adapters.module.adapted import Stored
from fp8sync.adapters.module.state import is_plain
from fp8sync.adapters.module.wrappers import lineage

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter, DTensor)
_STORES = itemgetter("_parameters", "_buffers")
_STRUCTURE = itemgetter("_modules", "_state_dict_hooks", "_state_dict_pre_hooks", "_non_persistent_buffers_set")
_OF_ANY_MODULE = vars(Module()).keys()


def _each(name: str, objects: Iterable[Any]) -> list[Any]:
    return list(map(attrgetter(name), objects))


class Recalled:
    """Where `model` keeps `stored`, the tensors of a state that was read in full. It keeps none of them.

    It remembers all that reading the state depends on: the tree of modules, their hooks, the settings of PEFT's
    layers, and the tensors' names, forms and ties. The tensors themselves are taken anew from the modules each time.
    """

    def __init__(self, model: Module, stored: Sequence[Stored]) -> None:
        self._modules = modules = list(model.modules())
        self._attributes = list(map(vars, modules))
        self._adapting = [vars(module) for module in modules if lineage(type(module)) & peft.CLASSES]
        self._settings = [itemgetter("_modules", *(each.keys() - _OF_ANY_MODULE)) for each in self._adapting]
        stores = self._stores()
        homes = {id(tensor): (store, key) for store in stores for key, tensor in store.items()}
        self.is_possible = (
            is_plain(model)
            and all(map(_saves_what_it_holds, modules))
            and all(type(tensor) in _PLAIN_TYPES and id(tensor) in homes for tensor in stored)
            and not _holds_a_tensor(list(map(operator.call, self._settings, self._adapting)))
        )
        if self.is_possible:
            self._homes, self._keys = zip(*(homes[id(tensor)] for tensor in stored), strict=True)
            self._types = list(map(type, stored))
            self._sharded = [number for number, tensor in enumerate(stored) if isinstance(tensor, DTensor)]
            self._tree = _copy_of(self._read_tree())
            self._forms = self._read_forms()

    def is_unchanged(self) -> bool:
        """If it is not, the state must be read again."""
        try:
            return self.is_possible and self._read_tree() == self._tree and self._read_forms() == self._forms
        except (KeyError, RuntimeError):  # a setting was deleted, or has become a tensor
            return False

    def local_parts(self) -> list[torch.Tensor] | None:
        """What this rank holds of each tensor now, if they are still there. `is_unchanged` checks the rest."""
        if not self.is_possible:
            return None
        tensors: list[Any] = list(map(dict.get, self._homes, self._keys))
        if list(map(type, tensors)) != self._types:  # FSDP2 may have left gathered tensors in place of its shards
            return None
        local = _each("_local_tensor", map(tensors.__getitem__, self._sharded))
        return list((dict(enumerate(tensors)) | dict(zip(self._sharded, local, strict=True))).values())

    def _stores(self) -> list[dict[str, Any]]:
        return list(chain.from_iterable(map(_STORES, self._attributes)))

    def _read_tree(self) -> list[object]:
        stores = self._stores()
        filled = list(filter(None, stores))
        tensors = list(chain.from_iterable(map(dict.values, filled)))
        return [
            list(map(type, self._modules)),
            list(map(_STRUCTURE, self._attributes)),
            list(map(len, self._adapting)),
            list(map(operator.call, self._settings, self._adapting)),
            list(map(id, filled)),
            list(chain.from_iterable(filled)),
            list(map(type, tensors)),
            _firsts(list(map(id, tensors))),
        ]

    def _read_forms(self) -> list[object]:
        local = self.local_parts() or []
        sharded = map(dict.get, map(self._homes.__getitem__, self._sharded), map(self._keys.__getitem__, self._sharded))
        layouts = _each("layout", local)
        forms: list[object] = [_each("_spec", sharded) if local else None, list(map(type, local)), layouts]
        if set(layouts) <= {torch.strided}:
            forms += [_each(name, local) for name in ("shape", "dtype", "device")]
            forms += [list(map(torch.Tensor.stride, local)), _firsts(list(map(torch.Tensor.data_ptr, local)))]
        return forms


def _copy_of(value: Any) -> Any:
    """Containers are copied at any depth, and all else is shared."""
    if isinstance(value, dict):
        return {key: _copy_of(each) for key, each in value.items()}
    return type(value)(map(_copy_of, value)) if type(value) in (list, tuple, set) else value


def _holds_a_tensor(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_a_tensor, value.values() if isinstance(value, dict) else value))
    return isinstance(value, torch.Tensor)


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
