"""Refusing layers that round or mask their weights in each forward pass, as in quantization-aware training.

Their libraries are known by names, so that none has to be imported.
"""

import functools
import re
from collections.abc import Iterable

from torch.nn import Module

from fp8sync.bridge.errors import InputError

# The child that rounds a layer's weight in torchao, torch.ao, ModelOpt and Brevitas. ModelOpt's experts have several.
_QUANTIZER_CHILD = re.compile(r"(.*_)?weight_(fake_quantizer|fake_quant|quantizers?|quant)")
_SWITCHES = ("enabled", "fake_quant_enabled", "is_enabled", "is_quant_enabled")
_QUANTIZER_CLASS = re.compile(r"FakeQuant|TensorQuantizer|WeightQuant")
# Layers that do it in their own code.
_LAYER_CLASS = re.compile(r"FakeQuantized|QAT|BitLinear|SupermaskLinear|SemiSparseLinear")


@functools.lru_cache(maxsize=4096)
def may_fake_quantize(class_name: str) -> bool:
    """Whether a model with a module of this class is worth `refuse_fake_quantization`."""
    return bool(_QUANTIZER_CLASS.search(class_name) or _LAYER_CLASS.search(class_name))


def refuse_fake_quantization(layers: Iterable[tuple[str, Module]]) -> None:
    """Raises if one of the named `layers` now computes with other weights than it holds."""
    for name, layer in layers:
        if _changes_its_weight(layer):
            raise InputError(
                f"{name or 'the model'} is a {type(layer).__name__} that fake-quantizes or masks its weight in each "
                "forward pass, so no engine would compute as it does: turn that off, or yield the weights that it "
                "computes with from a StreamSource"
            )


def _changes_its_weight(layer: Module) -> bool:
    # torchao sets the attribute to None where it rounds only activations.
    quantizers = [getattr(layer, name) for name in (*layer._modules, *vars(layer)) if _QUANTIZER_CHILD.fullmatch(name)]
    if quantizers:
        return any(_is_on(quantizer) for quantizer in quantizers if isinstance(quantizer, Module))
    return hasattr(layer, "weight") and any(_LAYER_CLASS.search(kind.__name__) for kind in type(layer).__mro__)


def _is_on(quantizer: Module) -> bool:
    for switch in _SWITCHES:
        if hasattr(quantizer, switch):
            return bool(getattr(quantizer, switch))
    if parts := list(quantizer.children()):
        return any(map(_is_on, parts))
    return type(quantizer).__name__ != "Identity"
