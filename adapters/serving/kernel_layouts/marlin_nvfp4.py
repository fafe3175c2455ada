"""How Marlin re-encodes NVFP4's block scales, as tables of bytes.

The engine multiplies all of a layer's scales by the power of two that brings the largest closest to 448, and divides
the tensor's scale by it. It stores each with five bits of exponent and no sign. Scales that are then below 2 ** -6
become zero: a cold load drops those blocks too.
"""

import functools
from typing import NamedTuple

import torch

_LARGEST_SCALE = 448.0
_SMALLEST_KEPT = 2.0**-6
_MANTISSA_BITS = 3
_EXPONENT_GAIN = 15  # that the stored exponent has over E4M3's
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
    def of(cls, scales: torch.Tensor) -> "Encoding":
        """For these E4M3 bytes. The host does not wait for their largest."""
        largest = scales.amax().int().view(1)
        tables, gains = _by_largest_byte(scales.device)
        encode, decode, first_kept = tables.index_select(0, largest)[0].split(256)
        return cls(encode, decode, first_kept, gains.index_select(0, largest))

    def with_dropped(self, decoded: torch.Tensor, given: torch.Tensor) -> torch.Tensor:
        """`decoded`, but with the `given` scale wherever that is one to be dropped and the kernel has a zero."""
        return torch.where((decoded == 0) & (given < self.first_kept), given, decoded, out=decoded)


@functools.cache
def _by_largest_byte(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """A row of `encode`, `decode` and `first_kept` for each byte that may be the largest, and the gains."""
    values = torch.arange(_VALID_BYTES, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn).double()
    factors = values.new_ones(256)
    factors[1:_VALID_BYTES] = (_LARGEST_SCALE / values[1:]).log2().floor().exp2()
    tables = torch.zeros(256, 513, dtype=torch.uint8, device="cpu")
    for largest, factor in enumerate(factors):
        scaled = values[: largest + 1] * factor
        (kept,) = (scaled >= _SMALLEST_KEPT).nonzero(as_tuple=True)
        codes = scaled[kept].to(torch.float8_e4m3fn).view(torch.uint8) + (_EXPONENT_GAIN << _MANTISSA_BITS)
        encode, decode, first_kept = tables[largest].split(256)
        encode[kept] = codes
        decode[1:] = _INVALID
        decode[codes.long()] = kept.to(torch.uint8)
        first_kept[0] = len(scaled) - len(kept)
    return tables.to(device), (_BF16_GAIN / factors).float().to(device)
