"""The Triton kernels: interpreted against the CPU's and the oracle, and compiled for Hopper."""

import re
from unittest import mock

import numpy as np
import pytest
import torch

from fp8sync.bridge import kernels
from fp8sync.bridge.formats import (
    BF16,
    E2M1,
    E4M3,
    FP8,
    NVFP4,
    SCHEMES,
    Format,
    Region,
    TensorSpec,
    dtype_name,
    forward_dtype,
)
from fp8sync.bridge.formats.elements import STILL_FINITE
from fp8sync.bridge.kernels import cpu, self_check
from fp8sync.bridge.kernels.jobs import Launch, Variant
from fp8sync.bridge.kernels.tiles import _CHECKS, TAG_CHECK, Tiles
from fp8sync.bridge.layout import Arena
from tests.support import casts, fused, in_slots, merges, oracle, tables
from tests.support.digests import check_the_stated_digest
from tests.support.oracle_formats import NAMES
from tests.support.stack import cpu_triton
from tests.support.stack.cpu_triton import on_triton

CPU = torch.device("cpu")
DIVIDING = Format(E2M1, NVFP4.block, E4M3, "divisor")
exhaustive = pytest.mark.exhaustive


@pytest.fixture(scope="module")
def interpreted():
    with cpu_triton.process(cpu_triton.interpret) as call:
        yield call


@pytest.fixture(scope="module")
def compiling():
    with cpu_triton.process(cpu_triton.compile_for_hopper) as call:
        yield call


def _digest_on_both(held, buffer, finite_as=None):
    """Returns the pieces that are invalid."""
    tiles = Tiles(held, CPU, finite_as)
    table = tiles.bind(np.array([buffer.data_ptr()]))
    expected = kernels.digest(tiles, table, check=True)
    with on_triton():
        found = kernels.digest(tiles, table, check=True)
    assert np.array_equal(found.sums, expected.sums)
    assert found.invalid.tolist() == expected.invalid.tolist()
    return found.invalid.tolist()


def _planes_of_a_format(name):
    """Piece 0 is valid, and each of the others has all bits set in the last element of one plane."""
    arena, spec = Arena(0), TensorSpec("w", (3, 96), Format.named(name))
    held = [arena.hold(Region(spec, spec.box)) for _ in range(len(spec.planes) + 1)]
    buffer = torch.randint(0x7F, (arena.size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    for index, piece in enumerate(held[1:]):
        plane = piece.views([buffer])[index]
        plane.view(torch.uint8)[-1, -plane.itemsize :] = 0xFF
    can_be_invalid = {"nvfp4": [2, 3], "mxfp4": [2]}.get(name, [1, 2])
    assert _digest_on_both(held, buffer) == can_be_invalid


@pytest.mark.parametrize("format", SCHEMES)
def test_the_digest_of_each_format_equals_the_cpus_and_finds_a_nan_in_any_plane(interpreted, format):
    interpreted(_planes_of_a_format, format)


def test_the_digest_is_the_one_that_the_protocol_states(interpreted):
    interpreted(_in_the_kernels, check_the_stated_digest, (21, 4096 + 48, 4096 + 1024 + 5))


def _edges_of_each_check(width):
    """One tile for each bit pattern at the edge of what a check allows, among zeros."""
    cases = []  # a check, an element's bytes, and whether it is valid
    for check, (bits, largest, signed) in enumerate(_CHECKS[1:], 1):
        top = 1 << (bits - 1)
        for pattern in sorted({largest, largest + 1, top - 1, top, top | largest, (top | largest) + 1}):
            is_valid = (pattern & ~top if signed else pattern) <= largest
            cases.append((check, pattern.to_bytes(bits // 8, "little"), is_valid))
    arena, spec = Arena(0), TensorSpec("w", (width,), Format("uint8"))
    held = [arena.hold(Region(spec, spec.box)) for _ in cases]
    buffer = arena.allocate(CPU).zero_()
    tiles = Tiles(held, CPU)
    for number, (check, element, _) in enumerate(cases):
        start = held[number].data.offset + number * len(element) % width
        buffer[start : start + len(element)] = torch.tensor([*element])
        tiles.tags[number, TAG_CHECK] = check
    table = tiles.bind(np.array([buffer.data_ptr()]))
    invalid = [number for number, (*_, is_valid) in enumerate(cases) if not is_valid]
    assert kernels.digest(tiles, table, check=True).invalid.tolist() == invalid
    # The interpreter reduces one element at a time, so it gets shorter vectors.
    with on_triton(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels.backend(CPU), "DIGEST_VECTORS", 2)
        assert kernels.digest(tiles, table, check=True).invalid.tolist() == invalid


@pytest.mark.parametrize("width", [48, 24], ids=["in vectors", "byte by byte"])
def test_each_check_ends_exactly_where_its_valid_values_do(interpreted, width):
    interpreted(_edges_of_each_check, width)


def _copies(aligned, sizes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tables, "SIZES", sizes)
        expected = tables.check_copy("cpu", 0, aligned)
        with on_triton():
            assert np.array_equal(tables.check_copy("cpu", 0, aligned), expected)


@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.parametrize(
    "sizes", [[(1, 7), (3, 24), (5, 48), (20, 256)], pytest.param(tables.SIZES, marks=exhaustive)], ids=["few", "all"]
)
def test_copies_and_digests_of_strided_tiles_equal_the_cpus(interpreted, aligned, sizes):
    interpreted(_copies, aligned, sizes)


def _blockwise(dtype, pow2, names):
    weights = {name: weight for name, weight in tables.awkward_weights(dtype).items() if not names or name in names}
    with on_triton():
        assert self_check.can_use(Variant(FP8, dtype_name(dtype), forward_dtype(dtype_name(dtype), None), pow2), CPU)
        for name, got in tables.quantize_with_kernel(weights, "cpu", pow2).items():
            assert all(map(oracle.same_bits, got, oracle.quantize(weights[name], pow2))), name
        if not names:
            tables.check_dequantize("cpu", dtype, pow2)


@pytest.mark.parametrize("pow2", [True, False])
def test_blockwise_fp8_equals_the_oracle(interpreted, pow2):
    interpreted(_blockwise, torch.bfloat16, pow2, ["random (576, 200)", "one element", "extreme", "ties"])


@exhaustive
@pytest.mark.parametrize("pow2", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_blockwise_fp8_and_its_reverse_equal_the_oracle_at_every_magnitude(interpreted, dtype, pow2):
    interpreted(_blockwise, dtype, pow2, None)


def _compile_what_every_sync_runs():
    arena, spec = Arena(0), TensorSpec("w", (8,), BF16)
    tiles = Tiles([arena.hold(Region(spec, spec.box))], CPU)
    table = tiles.packed_in(arena.allocate(CPU))
    cpu_triton.compiled.clear()
    with on_triton():
        kernels.copy(table, table)
        for check in (False, True):
            kernels.digest(tiles, table, check=check)
    return [(kernel.name, kernel.asm["ptx"], len(kernel.asm["cubin"])) for kernel in cpu_triton.compiled]


def test_the_kernels_of_every_sync_compile_for_hopper_and_load_in_vectors(compiling):
    compiled = compiling(_compile_what_every_sync_runs)
    assert [name for name, _, _ in compiled] == ["_copy", "_digest", "_digest"]
    for name, ptx, size in compiled:
        assert size and ".target sm_90" in ptx, name
        assert "ld.global.v2.b64" in ptx or "ld.global.v4.b32" in ptx, name


def _in_the_kernels(check, *arguments):
    with on_triton():
        check("cpu", *arguments)


@pytest.mark.parametrize("format", NAMES)
def test_each_fused_quantizer_passes_its_own_check_and_equals_the_oracle(interpreted, format):
    interpreted(_in_the_kernels, fused.check_quantize, format, torch.bfloat16)


@pytest.mark.parametrize("format", NAMES)
def test_matrices_that_lie_transposed_on_both_sides_are_fused_and_diverged_ones_are_named(interpreted, format):
    interpreted(_in_the_kernels, fused.check_transposed_and_diverged, format)


@exhaustive
@pytest.mark.parametrize("format", NAMES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_each_fused_quantizer_and_its_reverse_equal_the_oracle_in_each_type(interpreted, format, dtype):
    interpreted(_in_the_kernels, fused.check_round_trip, format, dtype)


def _passes_its_check(format, dtype, rounded):
    with on_triton():
        return self_check.can_use(Variant(format, dtype, rounded), CPU)


@exhaustive
@pytest.mark.parametrize("format", [*map(Format.named, SCHEMES), DIVIDING], ids=str)
@pytest.mark.parametrize(("dtype", "rounded"), STILL_FINITE)
def test_values_are_rounded_to_each_compute_type(interpreted, format, dtype, rounded):
    assert interpreted(_passes_its_check, format, dtype, rounded)


@pytest.mark.parametrize(
    "format", [name if name == "nvfp4" else pytest.param(name, marks=exhaustive) for name in NAMES]
)
def test_whole_syncs_in_buckets_leave_nothing_to_torch(interpreted, format):
    interpreted(_only_quantizers_in_triton, fused.check_bucketed_sync, format)


@pytest.mark.parametrize(
    "format", [name if name in ("fp8-block", "nvfp4") else pytest.param(name, marks=exhaustive) for name in SCHEMES]
)
def test_pieces_are_quantized_straight_into_slots(interpreted, format):
    interpreted(_only_quantizers_in_triton, in_slots.check_syncs, format)


@pytest.mark.parametrize(
    ("format", "dtype"),
    [("fp8-block", torch.float32), *(pytest.param(name, torch.bfloat16, marks=exhaustive) for name in SCHEMES)],
)
def test_with_room_the_weights_are_read_once_and_before_the_engine_is_touched(interpreted, format, dtype):
    interpreted(_only_quantizers_in_triton, in_slots.check_syncs_in_one_pass, format, dtype)


@pytest.mark.parametrize("format", ["fp8-block", "bfloat16", *(pytest.param(name, marks=exhaustive) for name in NAMES)])
def test_the_kernels_merge_low_rank_updates_as_a_matrix_product_does(interpreted, format):
    interpreted(_only_quantizers_in_triton, merges.check_syncs, format)


def test_the_cast_kernel_gives_torchs_bits(interpreted):
    interpreted(_in_the_kernels, casts.check_kernel)


def _compile_casts():
    cpu_triton.compiled.clear()
    with on_triton():
        casts.cast_with_kernel([torch.ones(2, 16), torch.ones(2, 7)], "bfloat16", "cpu")
    return [kernel.asm["ptx"] for kernel in cpu_triton.compiled]


def test_the_cast_kernel_compiles_for_hopper_and_moves_aligned_matrices_in_vectors(compiling):
    unaligned, aligned = compiling(_compile_casts)
    assert_exact_arithmetic(unaligned)
    assert_exact_arithmetic(aligned)
    assert "ld.global.v4.b32" in aligned and "st.global.v" in aligned and "st.global.b16" not in aligned


def test_masters_are_cast_straight_into_slots(interpreted):
    interpreted(_only_quantizers_in_triton, in_slots.check_syncs, "fp8-block", torch.float32)


def test_a_lost_copy_into_a_slot_is_noticed(interpreted):
    interpreted(_only_quantizers_in_triton, in_slots.check_a_lost_copy_is_noticed)


def _only_quantizers_in_triton(check, *arguments):
    """Digests and copies are the CPU's here, since the interpreter is slow."""
    with on_triton(), mock.patch.object(kernels, "backend", lambda device: cpu):
        check("cpu", *arguments)


def _compile_fused(format, dtype, rounded, alignments, reverse):
    from fp8sync.bridge.kernels import gpu_formats

    table, owners = torch.zeros(1, dtype=torch.int64), torch.zeros(1, dtype=torch.int32)
    pool, infinite = torch.zeros(1), torch.zeros(1, dtype=torch.int32)
    cpu_triton.compiled.clear()
    for aligned in alignments:
        launch = Launch(table, owners, Variant(format, dtype, rounded), aligned)
        if format.shared_plane is not None:
            gpu_formats.find_amaxes(launch, pool)
        gpu_formats.quantize(launch, pool, infinite)
        if reverse:
            gpu_formats.dequantize(launch)
    return [kernel.asm["ptx"] for kernel in cpu_triton.compiled]


def _compile_merges():
    from fp8sync.bridge.kernels import gpu_formats

    table, owners = torch.zeros(1, dtype=torch.int64), torch.zeros(1, dtype=torch.int32)
    cpu_triton.compiled.clear()
    gpu_formats.quantize(
        Launch(table, owners, Variant(FP8, "bfloat16", "bfloat16", True, "float32"), True), None, owners
    )
    gpu_formats.cast(Launch(table, owners, Variant(BF16, "bfloat16", "bfloat16", True, "bfloat16"), True))
    return [kernel.asm["ptx"] for kernel in cpu_triton.compiled]


def test_the_merging_kernels_compile_for_hopper_and_multiply_in_fp32(compiling):
    for ptx in compiling(_compile_merges):
        assert "fma.rn.f32" in ptx and "mma" not in ptx
        assert_exact_arithmetic(ptx.replace("fma.rn.f32", ""))


def assert_exact_arithmetic(ptx):
    """The interpreter cannot show what the compiler makes of floating-point operations."""
    assert ".target sm_90" in ptx
    assert not re.findall(r"\b\S*(?:\.ftz|\.approx|div\.full|fma\.|\.rz\.|\.f64)\S*", ptx)


@pytest.mark.parametrize("format", SCHEMES)
def test_each_fused_quantizer_compiles_for_hopper_with_exact_arithmetic_and_loads_in_vectors(compiling, format):
    compiled = compiling(_compile_fused, Format.named(format), "bfloat16", "bfloat16", [True], False)
    assert len(compiled) == (1 if format.startswith(("mx", "fp8-block")) else 2)
    for ptx in compiled:
        assert_exact_arithmetic(ptx)
        assert "ld.global.v4.b32" in ptx and "ld.global.b16" not in ptx


@exhaustive
@pytest.mark.parametrize("format", [*map(Format.named, SCHEMES), DIVIDING], ids=str)
@pytest.mark.parametrize(("dtype", "rounded"), STILL_FINITE)
def test_every_variant_and_its_reverse_compile_with_exact_arithmetic(compiling, format, dtype, rounded):
    compiled = compiling(_compile_fused, format, dtype, rounded, [True, False], True)
    assert len(compiled) >= 4
    for ptx in compiled:
        assert_exact_arithmetic(ptx)
