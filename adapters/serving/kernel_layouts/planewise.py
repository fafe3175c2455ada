"""What layouts have in common that rearrange each matrix's values and scales, and copy or derive the small rest."""

import abc
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from fp8sync.adapters.serving.kernel_layouts.base import KernelLayout, ReadBack
from fp8sync.adapters.serving.kernel_layouts.comparing import differ
from fp8sync.adapters.serving.kernel_layouts.global_scales import GlobalScales, global_scales
from fp8sync.adapters.serving.kernel_layouts.padded import as_stack, spoiled
from fp8sync.bridge.formats import Format

PORTION_BYTES = 64 << 20  # of the experts' values that are worked on at a time


class Matrix(NamedTuple):
    """The keys of a linear layer's weight, or of one of the experts' two stacks."""

    prefix: str
    values: str  # in the loaded form

    @property
    def live_values(self) -> str:
        return f"{self.prefix}weight"

    @property
    def scales(self) -> str:
        return f"{self.prefix}weight_scale"

    @property
    def bias(self) -> str:
        return f"{self.prefix}bias"


class PlanewiseLayout(KernelLayout):
    """Some of the engine's steps cannot be undone: a reciprocal, a rounding, dropping tiny scales.

    Where the live bytes are exactly what such a step makes of the given ones, `unpack` returns the given ones. So the
    argument of `pack` must not change until the next `unpack` or `read_back`. Later calls give dropped scales as
    zeros and a rounded bias as it is. Before any `pack`, NVFP4's scales are left out.
    """

    def __init__(self, module: Any, format: Format, loaded: Mapping[str, torch.Tensor]) -> None:
        super().__init__(module, format, loaded)
        self.matrices = [
            Matrix(prefix, key)
            for prefix in ("", "w13_", "w2_")
            for key in (f"{prefix}weight", f"{prefix}weight_packed")
            if key in loaded
        ]
        rearranged = {key for matrix in self.matrices for key in self.rearranged(matrix)}
        small = [key for key in loaded if key not in rearranged]
        self._small = [key for key in small if getattr(module, key, None) is not None]
        self._dropped = [key for key in small if key not in self._small]  # by vLLM 0.24, once it has derived others
        self._given: Mapping[str, torch.Tensor] | None = None
        self._scalars: list[GlobalScales] = []
        self._replaced: dict[str, torch.Tensor] = {}  # given scalars that are dropped, or replaced by derived ones

    def rearranged(self, matrix: Matrix) -> list[str]:
        """The keys that `pack_matrix` takes care of."""
        return [matrix.values, matrix.scales]

    @abc.abstractmethod
    def pack_matrix(self, matrix: Matrix, loaded: Mapping[str, torch.Tensor]) -> torch.Tensor | None:
        """Returns the factor, if there is one, by which the kernel wants the tensor's scale multiplied."""

    @abc.abstractmethod
    def unpack_values(self, matrix: Matrix, experts: slice) -> torch.Tensor:
        """The bytes of these matrices of the stack, as [matrices, rows, bytes]. A linear layer is a stack of one."""

    @abc.abstractmethod
    def unpack_others(self, matrix: Matrix, given: Mapping[str, torch.Tensor] | None) -> dict[str, torch.Tensor]:
        """The bytes of each rearranged key but the values, in any shape."""

    def portions(self, matrix: Matrix) -> list[slice]:
        """The stack in runs of matrices that are small beside the layer."""
        stack = as_stack(self.loaded[matrix.values])
        step = max(1, PORTION_BYTES // stack[0].nbytes)
        return [slice(first, first + step) for first in range(0, len(stack), step)]

    def live(self, key: str) -> torch.Tensor:
        tensor: torch.Tensor = getattr(self.module, key).data
        return tensor

    def pack(self, loaded: Mapping[str, torch.Tensor]) -> None:
        self._given = loaded
        self._scalars = []
        small = {key: loaded[key] for key in self._small}
        self._replaced = {key: loaded[key].clone() for key in self._dropped}
        for matrix in self.matrices:
            gain = self.pack_matrix(matrix, loaded)
            if self.format.tensor_scale:
                scalars = global_scales(self.module, loaded, matrix.prefix)
                if gain is not None:
                    scalars.derived[scalars.live_key] = scalars.derived[scalars.live_key] * gain
                self._scalars.append(scalars)
                self._replaced |= {key: loaded[key].clone() for key in scalars.derived if key in loaded}
                small |= scalars.derived
        for key, tensor in small.items():
            live = self.live(key)
            live.copy_(tensor.view(live.shape))

    def unpack(self) -> dict[str, torch.Tensor]:
        values = {each.values: self.unpack_values(each, slice(None)) for each in self.matrices}
        given, self._given = self._given, None  # it is a whole layer's memory
        others = {key: raw for each in self.matrices for key, raw in self.unpack_others(each, given).items()}
        return self._as_loaded(values | others) | self._unpack_small()

    def read_back(self, loaded: Mapping[str, torch.Tensor]) -> Iterator[ReadBack]:
        self._given = None  # it is a whole layer's memory
        for key, found in self._unpack_small().items():
            yield ReadBack(key, differ(found, loaded[key]))
        for matrix in self.matrices:
            yield from self.compare(matrix, loaded)

    def compare(self, matrix: Matrix, loaded: Mapping[str, torch.Tensor]) -> Iterator[ReadBack]:
        """`read_back` for the rearranged keys."""
        for key, found in self._as_loaded(self.unpack_others(matrix, loaded)).items():
            yield ReadBack(key, differ(found, loaded[key]))
        for experts in self.portions(matrix):
            given = as_stack(loaded[matrix.values])[experts]
            yield ReadBack(matrix.values, differ(self.unpack_values(matrix, experts), given))

    def _as_loaded(self, raw: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """These bytes in the types and shapes of the loaded form."""
        return {key: each.view(self.loaded[key].dtype).view(self.loaded[key].shape) for key, each in raw.items()}

    def _unpack_small(self) -> dict[str, torch.Tensor]:
        if self.format.tensor_scale and not self._scalars:
            return {}
        found = {key: self.live(key) for key in self._small} | self._replaced
        for scalars in self._scalars:
            found[scalars.loaded_key] = spoiled(found[scalars.loaded_key], self._is_wrong(scalars))
        return found

    def _is_wrong(self, scalars: GlobalScales) -> torch.Tensor:
        """Whether the live scalars are not the derived ones, or those do not stand for the tensor's scale."""
        is_wrong = scalars.parts_differ | self.live(scalars.live_key).isinf().any()
        for key, tensor in scalars.derived.items():
            live = self.live(key)
            is_wrong |= differ(live, tensor.to(live.dtype).view(live.shape))  # SGLang keeps them in BF16
        return is_wrong
