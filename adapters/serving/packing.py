"""How a trainer's tensor is shown to the engine's loaders if the engine holds it in 4 bits: as a checkpoint has it."""

from typing import NamedTuple

from fp8sync.bridge.formats import Format, TensorSpec


class Packing(NamedTuple):
    spec: TensorSpec  # in the engine's format
    suffix: str  # that the loader expects on its name
    is_flipped: bool  # the loader expects each matrix transposed

    @property
    def packed(self) -> TensorSpec:
        """Its bytes, as a tensor of the same name."""
        *stack, rows, cols = self.spec.shape
        down, across = self.spec.planes[0].block
        return TensorSpec(self.spec.name, (*stack, rows // down, cols // across), Format("uint8"))
