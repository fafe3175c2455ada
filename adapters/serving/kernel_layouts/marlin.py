"""Marlin's layout of MXFP8, NVFP4 and MXFP4, for linear layers and experts: what the engine runs on Hopper."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from fp8sync.adapters.serving.kernel_layouts import marlin_tiles
from fp8sync.adapters.serving.kernel_layouts.base import ReadBack
from fp8sync.adapters.serving.kernel_layouts.comparing import differ
from fp8sync.adapters.serving.kernel_layouts.marlin_nvfp4 import Encoding
from fp8sync.adapters.serving.kernel_layouts.padded import as_stack, pad, trim
from fp8sync.adapters.serving.kernel_layouts.planewise import Matrix, PlanewiseLayout
from fp8sync.bridge.formats import E2M1, Format

_BIAS_DIGITS = (-1, 4, 4, 2)  # of a row's index; the middle two trade places


class Marlin(PlanewiseLayout):
    """Values and scales are padded with zeros to whole tiles, and shuffled. So is the bias."""

    def __init__(self, module: Any, format: Format, loaded: Mapping[str, torch.Tensor]) -> None:
        super().__init__(module, format, loaded)
        self._tiling = marlin_tiles.VALUES[4 if format.dtype == E2M1 else 8]
        self._encodings: dict[Matrix, Encoding] = {}

    def rearranged(self, matrix: Matrix) -> list[str]:
        return [key for key in (matrix.values, matrix.scales, matrix.bias) if key in self.loaded]

    def encoding_of(self, scales: torch.Tensor) -> Encoding:
        return Encoding.stretched(scales)

    def is_gated(self) -> bool:
        """Whether each expert has a gate beside its up projection."""
        return bool(self.module.moe_config.is_act_and_mul)

    def pack_matrix(self, matrix: Matrix, loaded: Mapping[str, torch.Tensor]) -> torch.Tensor | None:
        values = as_stack(loaded[matrix.values])
        live_values = self._tiled(matrix, matrix.live_values)
        is_padded = values.shape != live_values.shape
        portions = self.portions(matrix) if is_padded else [slice(None)]  # padding makes a copy
        for experts in portions:
            self._shuffle(matrix, values[experts], live_values[experts], self._tiling)
        if matrix.bias in self.rearranged(matrix):
            self._pack_bias(matrix, loaded[matrix.bias])
        scales = as_stack(loaded[matrix.scales])
        live_scales = self._tiled(matrix, matrix.scales)
        if not self.format.tensor_scale:
            self._shuffle(matrix, scales, live_scales, marlin_tiles.SCALES)
            return None
        encoding = self._encodings[matrix] = self.encoding_of(scales)
        self._shuffle(matrix, scales, live_scales, marlin_tiles.SCALES, encoding.encode)
        return encoding.gain

    def unpack_values(self, matrix: Matrix, experts: slice) -> torch.Tensor:
        return self._unshuffle(matrix, matrix.values, self._tiled(matrix, matrix.live_values)[experts], self._tiling)

    def compare(self, matrix: Matrix, loaded: Mapping[str, torch.Tensor]) -> Iterator[ReadBack]:
        values, scales = as_stack(loaded[matrix.values]), as_stack(loaded[matrix.scales])
        live_values, live_scales = self._tiled(matrix, matrix.live_values), self._tiled(matrix, matrix.scales)
        if values.shape != live_values.shape or scales.shape != live_scales.shape:  # they are padded
            yield from super().compare(matrix, loaded)
            return
        table = self._encodings[matrix].encode if self.format.tensor_scale else None
        yield ReadBack(matrix.values, marlin_tiles.differs(values, live_values, self._tiling))
        yield ReadBack(matrix.scales, marlin_tiles.differs(scales, live_scales, marlin_tiles.SCALES, table))
        if matrix.bias in self.rearranged(matrix):
            yield ReadBack(matrix.bias, differ(self._unpack_bias(matrix, loaded), loaded[matrix.bias]))

    def unpack_others(self, matrix: Matrix, given: Mapping[str, torch.Tensor] | None) -> dict[str, torch.Tensor]:
        found = {}
        if matrix.bias in self.rearranged(matrix):
            found[matrix.bias] = self._unpack_bias(matrix, given)
        live_scales = self._tiled(matrix, matrix.scales)
        if not self.format.tensor_scale:
            found[matrix.scales] = self._unshuffle(matrix, matrix.scales, live_scales, marlin_tiles.SCALES)
        elif encoding := self._encodings.get(matrix):
            decoded = self._unshuffle(matrix, matrix.scales, live_scales, marlin_tiles.SCALES, encoding.decode)
            found[matrix.scales] = encoding.with_dropped(decoded, as_stack(given[matrix.scales])) if given else decoded
        return found

    def _parts(self, matrix: Matrix) -> int:
        """The experts' gate and up are padded apart, but a linear layer as a whole."""
        return 2 if matrix.prefix == "w13_" and self.is_gated() else 1

    def _tiled(self, matrix: Matrix, key: str) -> torch.Tensor:
        """A live tensor's bytes, in the shape that they have before the shuffle: [matrices, padded rows, bytes]."""
        matrices, _, rows = as_stack(self.live(matrix.scales)).shape  # the live scales are [..., blocks, padded rows]
        return self.live(key).view(torch.uint8).view(matrices, rows, -1)

    def _shuffle(
        self,
        matrix: Matrix,
        stack: torch.Tensor,
        tiled: torch.Tensor,
        tiling: marlin_tiles.Tiling,
        table: torch.Tensor | None = None,
    ) -> None:
        _, rows, cols = tiled.shape
        marlin_tiles.shuffle(pad(stack, rows, cols, self._parts(matrix)), tiled, tiling, table)

    def _unshuffle(
        self,
        matrix: Matrix,
        key: str,
        tiled: torch.Tensor,
        tiling: marlin_tiles.Tiling,
        table: torch.Tensor | None = None,
    ) -> torch.Tensor:
        stack = torch.empty_like(tiled)
        marlin_tiles.unshuffle(stack, tiled, tiling, table)
        rows, cols = self.loaded[key].shape[-2:]
        return trim(stack, rows, cols, self._parts(matrix))

    def _pack_bias(self, matrix: Matrix, bias: torch.Tensor) -> None:
        live = self.live(matrix.bias)
        column = pad(bias.view(-1, bias.shape[-1], 1), live.shape[-1], 1, self._parts(matrix))
        live.view(_BIAS_DIGITS).copy_(column.view(_BIAS_DIGITS).transpose(1, 2))

    def _unpack_bias(self, matrix: Matrix, given: Mapping[str, torch.Tensor] | None) -> torch.Tensor:
        live = self.live(matrix.bias)
        like = self.loaded[matrix.bias]
        column = live.view(_BIAS_DIGITS).transpose(1, 2).reshape(-1, live.shape[-1], 1)
        raw = trim(as_stack(column), like.shape[-1], live.element_size(), self._parts(matrix))
        bias = raw.view(live.dtype).view(like.shape)
        if given is None or like.dtype == live.dtype:
            return bias.to(like.dtype)
        # Quark loads the experts' bias in FP32, and the engine rounds it.
        unrounded = given[matrix.bias]
        return torch.where(unrounded.to(live.dtype).view(torch.int16) == bias.view(torch.int16), unrounded, bias)
