"""The CPU's copy, digest and quantize kernels, against slicing and plain arithmetic."""

import numpy as np
import pytest
import torch

from fp8sync.adapters.tensors import TensorSource
from fp8sync.bridge import NVFP4, Format, InputError, Place, TensorSpec, kernels
from fp8sync.bridge.formats import fp8_block
from fp8sync.bridge.kernels.tiles import Tiles
from fp8sync.bridge.layout import Held
from tests.support import oracle, tables


@pytest.mark.parametrize("aligned", [True, False])
def test_tiles_land_where_slicing_puts_them_and_nowhere_else(aligned):
    digests = {tables.check_copy("cpu", seed, aligned).tobytes() for seed in range(3)}
    assert len(digests) == 3


def test_a_plane_has_a_position_in_the_packed_stream_only_if_it_lies_there_with_no_gap():
    _, tiles, table, views = tables.scatter(0, "cpu", aligned=False)
    stream = torch.zeros(tiles.stream_bytes, dtype=torch.uint8)
    kernels.copy(table, tiles.packed_in(stream))
    with_gaps = []
    for piece, view in enumerate(views()):
        start = int(tiles.positions[tiles.first_of(piece)])
        is_whole = torch.equal(stream[start : start + view.numel()], view.flatten())
        assert tiles.packed_planes(piece) == ([start] if is_whole else None)
        with_gaps += [] if is_whole else [tuple(view.shape)]
    assert with_gaps == [(300, 1000)]


def digests(tensors):
    layout = TensorSource(tensors).layout()
    tiles = Tiles(layout.held, layout.device)
    sums = kernels.digest(tiles, tiles.bind(layout.locate().addresses)).sums
    return {held.spec.name: int(digest) for held, digest in zip(layout.held, sums, strict=True)}


def flip_a_bit(data, scales):
    data.view(torch.uint8)[300, 700] ^= 0x80


def flip_the_top_bits_of_two_words(data, scales):
    data.view(torch.uint8)[0, [7, 15]] ^= 0x80


def swap_two_blocks(data, scales):
    data[:128, :128], data[128:256, 256:384] = data[128:256, 256:384].clone(), data[:128, :128].clone()


def swap_two_tiles(data, scales):
    data[:170], data[170:340] = data[170:340].clone(), data[:170].clone()


def zero_a_scale(data, scales):
    scales[2, 5] = 0


def keep_a_stale_tensor(data, scales):
    data.copy_(oracle.small_model(1)["b.down_proj.weight"])


@pytest.mark.parametrize(
    "damage",
    [flip_a_bit, flip_the_top_bits_of_two_words, swap_two_blocks, swap_two_tiles, zero_a_scale, keep_a_stale_tensor],
)
def test_damage_changes_the_digest_of_that_tensor_and_of_no_other(damage):
    tensors = oracle.small_model(0)
    before = digests(tensors)
    damage(tensors["b.down_proj.weight"], tensors["b.down_proj.weight_scale_inv"])
    assert [name for name, digest in digests(tensors).items() if digest != before[name]] == ["b.down_proj.weight"]


def test_invalid_values_are_flagged():
    tables.check_invalid_values("cpu")


@pytest.mark.parametrize("pow2", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_quantizing_equals_the_oracle(dtype, pow2):
    weights = tables.awkward_weights(dtype)
    for name, got in tables.quantize_with_kernel(weights, "cpu", pow2).items():
        assert all(map(oracle.same_bits, got, oracle.quantize(weights[name], pow2))), name


@pytest.mark.parametrize("pow2", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_dequantizing_equals_the_oracle(dtype, pow2):
    tables.check_dequantize("cpu", dtype, pow2)


def test_a_weight_that_is_zero_but_for_one_element_has_finite_scales_and_exact_zeros():
    weight = tables.awkward_weights(torch.bfloat16)["one element"]
    data, scales = fp8_block.quantize(weight)
    assert np.isfinite(scales.numpy()).all()
    assert (scales > 0).all()
    assert torch.equal(fp8_block.dequantize(data, scales) != 0, weight != 0)


def test_a_plane_that_has_no_place_is_refused_and_not_dropped():
    spec = TensorSpec("w", (16, 32), NVFP4)
    without_its_tensor_scale = Held(spec, spec.box, Place(0, 0, 16), Place(1, 0, 2))
    with pytest.raises(InputError, match="w is nvfp4, which has 3 planes, not 2"):
        Tiles([without_its_tensor_scale], torch.device("cpu"))


def test_scales_that_cannot_be_checked_for_nan_are_refused():
    with pytest.raises(InputError, match=r"unsupported format: .* uint8 scales"):
        Format("float8_e4m3fn", (128, 128), "uint8")
