"""The layout of Blackwell's linear kernels for MXFP8, NVFP4 and MXFP4: values as loaded, and swizzled scales."""

from collections.abc import Mapping
from typing import Any

import torch

from fp8sync.adapters.serving.kernel_layouts.padded import as_stack, pad, trim
from fp8sync.adapters.serving.kernel_layouts.planewise import Matrix, PlanewiseLayout
from fp8sync.bridge.formats import Format, round_up

# A tile is 128 rows of four scales, which stay together as one 32-bit word. Its four bands of 32 rows are interleaved.
_BANDS = 4
_BAND_ROWS = 32
_TILE_ROWS = _BANDS * _BAND_ROWS
_TILE_COLS = 4


class Swizzled(PlanewiseLayout):
    """Both planes are padded with zeros. The scales are stored tile by tile."""

    def __init__(self, module: Any, format: Format, loaded: Mapping[str, torch.Tensor]) -> None:
        super().__init__(module, format, loaded)
        rows, cols = loaded["weight_scale"].shape
        self._rows = round_up(rows, _TILE_ROWS)
        self._cols = round_up(cols, _TILE_COLS)

    def pack_matrix(self, matrix: Matrix, loaded: Mapping[str, torch.Tensor]) -> None:
        values = self._live_values(matrix)
        values.copy_(pad(as_stack(loaded[matrix.values]), *values.shape[1:]))
        scales = self._live_scales(matrix)
        padded = pad(as_stack(loaded[matrix.scales]), self._rows, self._cols)
        scales.copy_(padded.view(torch.int32).view(scales.shape))

    def unpack_values(self, matrix: Matrix, experts: slice) -> torch.Tensor:
        return trim(self._live_values(matrix), *self.loaded[matrix.values].shape)

    def unpack_others(self, matrix: Matrix, given: Mapping[str, torch.Tensor] | None) -> dict[str, torch.Tensor]:
        scales = self._live_scales(matrix).flatten().view(torch.uint8).view(1, self._rows, self._cols)
        return {matrix.scales: trim(scales, *self.loaded[matrix.scales].shape)}

    def _live_values(self, matrix: Matrix) -> torch.Tensor:
        return as_stack(self.live(matrix.live_values))

    def _live_scales(self, matrix: Matrix) -> torch.Tensor:
        """A view in the order of the loaded form: [row of tiles, band, row, column of tiles]."""
        words = self.live(matrix.scales).view(-1).view(torch.int32)
        return words.view(self._rows // _TILE_ROWS, self._cols // _TILE_COLS, _BAND_ROWS, _BANDS).transpose(1, 3)


class SwizzledTransposed(Swizzled):
    """The same, for a kernel whose weight is a transposed view of those bytes."""

    def _live_values(self, matrix: Matrix) -> torch.Tensor:
        return as_stack(self.live(matrix.live_values).T)
