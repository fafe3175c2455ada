"""How Marlin re-encodes NVFP4's block scales, as tables of bytes.

Each is stored with five bits of exponent and no sign.
"""

import functools
from typing import NamedTuple

import torch

_LARGEST_SCALE = 448.0
_SMALLEST_NORMAL, _SMALLEST = 2.0**-6, 2.0**-9  # in E4M3
_FP16_GAIN, _UNUSED_FP16_BITS = 2.0**7, 7  # a stored byte is the middle of an FP16 that is so much larger
_BF16_GAIN = 2.0**119  # the kernel puts the codes' bits into a BF16 as they are, and the tensor's scale makes up for it
_VALID_BYTES = 0x7F
_INVALID = 0xFF


class Encoding(NamedTuple):
    """The tables of one set of scales, on their device."""

    encode: torch.Tensor  # [256]: from an E4M3 byte to Marlin's
    decode: torch.Tensor  # [256]: back. A byte that `encode` never gives becomes a NaN.
    first_kept: torch.Tensor  # [1]: the smallest byte that is not encoded as zero
    gain: torch.Tensor  # [1]: by which the tensor's scale is multiplied

    @classmethod
    def as_given(cls, device: torch.device) -> "Encoding":
        """Every scale keeps its value."""
        return cls(*_unstretched(device))

    @classmethod
    def stretched(cls, scales: torch.Tensor) -> "Encoding":
        """For these E4M3 bytes, multiplied by the power of two that brings the largest closest to 448.

        The tensor's scale is divided by it. Scales that are then below 2 ** -6 become zero, in a cold load too.
        """
        largest = scales.amax().int().view(1)  # the host does not wait for it
        tables, gains = _by_largest_byte(scales.device)
        encode, decode, first_kept = tables.index_select(0, largest)[0].split(256)
        return cls(encode, decode, first_kept, gains.index_select(0, largest))

    def with_dropped(self, decoded: torch.Tensor, given: torch.Tensor) -> torch.Tensor:
        """`decoded`, but with the `given` scale wherever that is one to be dropped and the kernel has a zero."""
        return torch.where((decoded == 0) & (given < self.first_kept), given, decoded, out=decoded)


@functools.cache
def _unstretched(device: torch.device) -> tuple[torch.Tensor, ...]:
    tables = _tables(_values(), _SMALLEST).to(device)
    return *tables.split(256), torch.tensor([_BF16_GAIN], dtype=torch.float32, device=device)


@functools.cache
def _by_largest_byte(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """The tables for each byte that may be the largest, and the gains."""
    values = _values()
    factors = values.new_ones(256)
    factors[1:_VALID_BYTES] = (_LARGEST_SCALE / values[1:]).log2().floor().exp2()
    tables = [_tables(values[: largest + 1] * factor, _SMALLEST_NORMAL) for largest, factor in enumerate(factors)]
    return torch.stack(tables).to(device), (_BF16_GAIN / factors).float().to(device)


def _values() -> torch.Tensor:
    return torch.arange(_VALID_BYTES, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn).double()


def _tables(values: torch.Tensor, smallest_kept: float) -> torch.Tensor:
    """`encode`, `decode` and `first_kept` in a row, where the byte `n` stands for `values[n]`."""
    row = torch.zeros(513, dtype=torch.uint8, device="cpu")
    encode, decode, first_kept = row.split(256)
    (kept,) = (values >= smallest_kept).nonzero(as_tuple=True)
    codes = ((values[kept] * _FP16_GAIN).half().view(torch.int16) >> _UNUSED_FP16_BITS).long()
    encode[kept] = codes.to(torch.uint8)
    decode[1:] = _INVALID
    decode[codes] = kept.to(torch.uint8)
    first_kept[0] = len(values) - len(kept)
    return row
