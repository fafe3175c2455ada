"""Running the engine's post-processing on a copy of a layer, and pairing the results with the live tensors."""

import contextlib
import copy
import re
from collections.abc import Collection, Iterator, Mapping
from types import ModuleType
from typing import Any

import torch

from fp8sync.adapters.rectangles import NotInPlace
from fp8sync.adapters.serving.kernel_layouts.comparing import bits
from fp8sync.adapters.serving.layers.loaded import Layer
from fp8sync.adapters.serving.twins import like

_STORES = ("_parameters", "_buffers", "_modules")
_MADE_BY_POST_PROCESSING = re.compile(r"moe_kernel|moe_quant_config|.*_precision_config")
_SCRATCH = re.compile(r"[._](workspace|buffer|lock|prepare_finalize)s?\d*($|[._])")  # kernels make these as they run
_DEPTH = 4  # of the objects in which kernels wrap their weights


@contextlib.contextmanager
def post_processed(layer: Layer, loaded: Mapping[str, torch.Tensor], device: torch.device) -> Iterator[Any]:
    """A module like the layer's, made from `loaded`, which this uses up. The live one is not touched."""
    module = _copy_of(layer.module, layer.model.routing_keys)
    try:
        for key in tensors_of(layer, module):
            delattr(module, key)
        for key, record in layer.loaded.items():
            module._parameters[key] = like(record, loaded[key])
        with torch.no_grad(), device:
            layer.model.post_process(module)
        yield module
    finally:
        vars(module).clear()  # its kernels may refer back to it, and only the garbage collector would free it


def tensors_of(layer: Layer, module: Any) -> dict[str, torch.Tensor]:
    """What a module like the layer's holds for its kernel: the tensors that it loads, and those that are added."""
    parts = _parts(module).items()
    return {key: value for key, value in parts if torch.is_tensor(value) and key not in layer.model.routing_keys}


def _copy_of(owner: Any, shared: Collection[str]) -> Any:
    """A copy of a module, method or kernel that post-processing can change freely, but for its `shared` keys."""
    clone = copy.copy(owner)
    attributes = vars(clone)
    for name in (*_STORES, "_non_persistent_buffers_set"):
        if name in attributes:
            attributes[name] = attributes[name].copy()
    is_layer = hasattr(owner, "quant_method") and not hasattr(owner, "create_weights")
    for store in (attributes, attributes.get("_modules", {})):
        for key, value in store.items():
            if key in _STORES or key in shared:
                continue
            if torch.is_tensor(value):
                store[key] = value if is_layer else value.clone()
            elif _post_processes(value):
                store[key] = _copy_of(value, shared)
            elif _MADE_BY_POST_PROCESSING.fullmatch(key) or _wraps_a_matrix(key, value):
                store[key] = None  # some kernels would refill it where it is
    return clone


def _post_processes(value: Any) -> bool:
    return not isinstance(value, type) and hasattr(type(value), "process_weights_after_loading")


def _wraps_a_matrix(key: object, value: Any, depth: int = _DEPTH) -> bool:
    if torch.is_tensor(value):
        return value.dim() > 1
    is_setting = str(key).endswith("config") and not _MADE_BY_POST_PROCESSING.fullmatch(str(key))
    if not depth or is_setting or isinstance(value, torch.nn.Module):
        return False
    return any(_wraps_a_matrix(*part, depth - 1) for part in _parts(value).items())


def pairs(live: Any, made: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each tensor that a layer's module and its kernels hold, beside that of `made`, both as integers.

    Raises NotInPlace unless copying them would make the two compute alike.
    """
    found: dict[tuple[object, ...], tuple[torch.Tensor, torch.Tensor]] = {}
    seen: set[tuple[int, int]] = set()
    waiting = [("", live, made)]
    while waiting:
        path, old, new = waiting.pop()
        if old is new or getattr(old, "retired", False) is True:
            continue
        if torch.is_tensor(old) and torch.is_tensor(new) and _form(old) == _form(new):
            found[old.data_ptr(), new.data_ptr(), _form(old)] = bits(old), bits(new)
        elif (torch.is_tensor(old) and old.numel()) or (new is None and _wraps_a_matrix(path, old)):
            if not _SCRATCH.search(path):
                raise NotInPlace(f"the engine's post-processing does not make its {path[1:]} again in the same form")
        elif isinstance(old, float) and old != new:
            raise NotInPlace(f"its kernel keeps {path[1:]} as a number that depends on the weights")
        elif new is not None and not torch.is_tensor(old) and (id(old), id(new)) not in seen:
            seen.add((id(old), id(new)))
            counterparts = _parts(new)
            waiting += [(f"{path}.{key}", part, counterparts.get(key)) for key, part in _parts(old).items()]
    return list(found.values())


def _form(tensor: torch.Tensor) -> tuple[object, ...]:
    strides = tuple(step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1)
    return tensor.shape, strides, tensor.dtype, tensor.device


def _parts(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, type | ModuleType):
        return {}
    parts: dict[str, Any] = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
    parts |= getattr(value, "__dict__", {})
    for name in _STORES:
        parts |= parts.pop(name, {})
    return parts
