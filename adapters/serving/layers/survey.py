"""Learning which of the trainer's tensors an engine holds in 4 bits. Its loaders take those only packed."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fp8sync.adapters.serving.layers.catalog import Layers
from fp8sync.adapters.serving.layers.regions import spec_in
from fp8sync.adapters.serving.model import EngineModel
from fp8sync.adapters.serving.packing import Packing
from fp8sync.adapters.serving.trace import Trace
from fp8sync.adapters.serving.twins import Target
from fp8sync.bridge.formats import E2M1, Format, TensorSpec
from fp8sync.bridge.interfaces import Pulse

_EXPERT = re.compile(r"(?<=experts\.)\d+(?=\.)")
_PACKED = "_packed"  # ends the keys of compressed-tensors' 4-bit data


def packings_for(model: EngineModel, layers: Layers, offered: Sequence[TensorSpec], pulse: Pulse) -> dict[str, Packing]:
    """How to show each tensor to the loaders, by name, for those that the engine holds in 4 bits."""
    weights = [(module, weight) for module, tried in layers.by_module.items() for weight in tried.layer.weights]
    formats = {(module, w.keys[0]): w.spec.format for module, w in weights if w.spec.format.dtype == E2M1}
    if not formats:
        return {}
    matrices = [(_EXPERT.sub("", spec.name), spec) for spec in offered if len(spec.shape) > 1]
    found = _Survey(model, formats, list(dict(matrices).values()), pulse).found  # one expert stands for all
    return {
        spec.name: found[kind]._replace(spec=spec_in(found[kind].spec.format, spec))
        for kind, spec in matrices
        if kind in found
    }


class _Survey(Trace):
    """A trace in which the 4-bit parameters only note what they are handed, so that no shape has to fit."""

    def __init__(
        self, model: EngineModel, formats: Mapping[tuple[Any, str], Format], offered: Sequence[TensorSpec], pulse: Pulse
    ) -> None:
        self.found: dict[str, Packing] = {}  # by the name without the expert's number
        self._formats = formats
        super().__init__(model, offered, pulse)

    def _prepare(self) -> None:
        for target in self.targets:
            if (target.module, target.key) in self._formats:
                note = functools.partial(self._note, target)
                vars(target.twin).update(weight_loader=note, _weight_loader=note)  # a property may read the second
                target.module._parameters[target.key] = None
                target.module._parameters[target.key.removesuffix(_PACKED)] = target.twin

    def _note(self, target: Target, /, param: Any, loaded_weight: torch.Tensor, *_: Any, **__: Any) -> bool:
        spec, view = self.source_of(loaded_weight)
        self.reads[spec.name].append(view)
        is_transposed = view.stride[-1:] != (1,)
        kernel = self.model.kernel_of(target.module)
        is_flipped = kernel is not None and kernel.flips_stacks and len(spec.shape) == 3 and not is_transposed
        format = self._formats[target.module, target.key]
        in_format = spec_in(format.transposed() if is_transposed or is_flipped else format, spec)
        self.found[_EXPERT.sub("", spec.name)] = Packing(
            in_format, _PACKED if target.key.endswith(_PACKED) else "", is_flipped
        )
        return True
