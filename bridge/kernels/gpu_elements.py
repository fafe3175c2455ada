"""The narrow types of `formats.elements` in Triton. Hopper has instructions for none of these but E4M3."""

import triton
import triton.language as tl

from fp8sync.bridge.formats import elements

E2M1_MAX = tl.constexpr(elements.E2M1_MAX)
E4M3_MAX = tl.constexpr(elements.E4M3_MAX)
_E8M0_LARGEST = tl.constexpr(elements.E8M0_LARGEST)
INFINITY_BITS = tl.constexpr(0x7F80_0000)  # of an FP32
_MAGNITUDE_BITS = tl.constexpr(0x7FFF_FFFF)
_MANTISSA_BITS = tl.constexpr(elements.MANTISSA_BITS)
_MANTISSA_MASK = tl.constexpr((1 << elements.MANTISSA_BITS) - 1)
_BIAS = tl.constexpr(elements.E8M0_BIAS)
_LEAST_POWER_BITS = tl.constexpr(1 << (elements.MANTISSA_BITS - 1))  # 2 ** -127 is a subnormal FP32
_E2M1_DROPPED_BITS = tl.constexpr(elements.MANTISSA_BITS - 1)  # of an FP32's mantissa
_E2M1_REBIAS = tl.constexpr(2.0 ** (elements.E8M0_BIAS - 1))


@triton.jit
def bits_of(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True)


@triton.jit
def float_of(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def largest_bits(values: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """The bits of the largest magnitude along an axis. A NaN counts as infinity, where a float's `max` skips it."""
    return tl.minimum(tl.max(bits_of(values) & _MAGNITUDE_BITS, AXIS), INFINITY_BITS)


@triton.jit
def to_e4m3(values: tl.tensor) -> tl.tensor:
    """Round to the nearest, and saturate. Gives bytes."""
    return values.to(tl.float8e4nv).to(tl.uint8, bitcast=True)


@triton.jit
def from_e4m3(data: tl.tensor) -> tl.tensor:
    return data.to(tl.float8e4nv, bitcast=True).to(tl.float32)


@triton.jit
def to_e2m1(values: tl.tensor) -> tl.tensor:
    """Round a matrix to the nearest, saturate, and pack it into bytes."""
    sizes = tl.minimum(tl.abs(values), E2M1_MAX)
    exponents = tl.maximum(bits_of(sizes) >> _MANTISSA_BITS, _BIAS)  # below 1, the steps get no finer
    # The last bit of this sum is worth one step of E2M1, so the addition rounds as that must, with ties to even.
    large = (exponents + _E2M1_DROPPED_BITS) << _MANTISSA_BITS
    steps = bits_of(sizes + float_of(large)) - large
    codes = steps + 2 * (exponents - _BIAS) + tl.where(values < 0, 8, 0)
    even, odd = tl.split(tl.reshape(codes, values.shape[0], values.shape[1] // 2, 2))
    return (even | (odd << 4)).to(tl.uint8)


@triton.jit
def from_e2m1(packed: tl.tensor) -> tl.tensor:
    codes = tl.interleave(packed & 0xF, packed >> 4).to(tl.int32)
    # In an FP32's sign and its lowest exponents, the bits mean the same but for the bias.
    return float_of(((codes & 7) << _E2M1_DROPPED_BITS) | ((codes >> 3) << 31)) * _E2M1_REBIAS


@triton.jit
def to_e8m0(values: tl.tensor) -> tl.tensor:
    """Round FP32 values that are not negative up to a power of two."""
    bits = bits_of(values)
    exponents = (bits + _MANTISSA_MASK) >> _MANTISSA_BITS
    return tl.where(bits <= _LEAST_POWER_BITS, 0, tl.minimum(exponents, _E8M0_LARGEST))


@triton.jit
def from_e8m0(scales: tl.tensor) -> tl.tensor:
    return float_of(tl.maximum(scales.to(tl.int32) << _MANTISSA_BITS, _LEAST_POWER_BITS))


@triton.jit
def reciprocal_of_e8m0(scales: tl.tensor) -> tl.tensor:
    return from_e8m0(-scales + _E8M0_LARGEST)  # Triton's interpreter cannot subtract from a constant
