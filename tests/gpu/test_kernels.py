"""The Triton kernels, against the CPU's and against Transformer Engine."""

import numpy as np
import pytest
import torch

from fp8sync.bridge import DivergedError, Format
from fp8sync.bridge.formats import BF16, FP8, SCHEMES
from fp8sync.bridge.formats.elements import STILL_FINITE
from fp8sync.bridge.kernels import self_check
from fp8sync.bridge.kernels.jobs import Variant
from fp8sync.bridge.memory import Room
from tests.support import casts, digests, fused, in_slots, merges, oracle, oracle_formats, tables
from tests.support import masters as rounding
from tests.support.commands import fp8sync
from tests.support.oracle_formats import NAMES
from tests.support.transposes import check_transposes


@pytest.mark.parametrize("aligned", [True, False])
def test_copies_and_digests_equal_the_cpus(aligned):
    for seed in range(3):
        assert np.array_equal(tables.check_copy("cuda", seed, aligned), tables.check_copy("cpu", seed, aligned))


def test_the_digest_is_the_stated_one_and_misses_no_ordinary_corruption():
    digests.check_the_stated_digest("cuda")
    for name in digests.TYPES:
        digests.check_corruptions("cuda", name, trials=20)


def test_invalid_values_are_flagged():
    tables.check_invalid_values("cuda")


@pytest.mark.parametrize("pow2", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_both_quantizers_equal_transformer_engine(dtype, pow2):
    """FP32 masters give its result for the BF16 weights that the forward pass sees."""
    from transformer_engine.pytorch.tensor.float8_blockwise_tensor import Float8BlockQuantizer, tex

    quantizer = Float8BlockQuantizer(tex.DType.kFloat8E4M3, rowwise=True, columnwise=False, force_pow_2_scales=pow2)
    weights = tables.awkward_weights(dtype)
    differ = []
    for device in ("cuda", "cpu"):
        for name, (data, scales) in tables.quantize_with_kernel(weights, device, pow2).items():
            theirs = quantizer(weights[name].cuda().to(torch.bfloat16 if dtype == torch.float32 else dtype))
            their_data = theirs._rowwise_data.cpu()
            their_scales = theirs._rowwise_scale_inv[:, : scales.shape[1]].cpu()  # less their padding
            data = data.view(torch.uint8)
            if device == "cpu":  # there, a NaN keeps its sign
                data = data.where(data != 0xFF, 0x7F)
            if not (torch.equal(data, their_data) and oracle.same_bits(scales, their_scales)):
                wrong_bytes = int((data != their_data).sum())
                unequal = scales != their_scales
                differ.append((device, name, wrong_bytes, scales[unequal][:3], their_scales[unequal][:3]))
    assert not differ


@pytest.mark.parametrize("pow2", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_dequantizing_equals_the_oracle(dtype, pow2):
    tables.check_dequantize("cuda", dtype, pow2)


@pytest.mark.parametrize(("have", "want"), [(BF16, FP8), (FP8, FP8), (FP8, BF16)], ids=lambda format: format.dtype)
def test_transposed_matrices_on_either_side(have, want):
    check_transposes(have, want, "cuda")


@pytest.mark.parametrize("compute_dtype", [None, torch.float16, torch.float32])
def test_the_kernel_rounds_to_the_compute_type_and_reports_infinities(compute_dtype):
    weight = rounding.masters().cuda()
    served = {name: tensor.cuda() for name, tensor in rounding.blank().items()}
    rounding.sync_into(served, rounding.whole(weight, compute_dtype=compute_dtype))
    assert all(map(oracle.same_bits, served.values(), oracle.quantize(weight, compute_dtype=compute_dtype)))
    weight[200, 300] = torch.inf
    with pytest.raises(DivergedError, match="infinite"):
        rounding.sync_into(served, rounding.whole(weight, compute_dtype=compute_dtype))


def test_the_benchmark_command_runs_on_the_gpu():
    """Most values change when BF16 is requantized with scales that are not powers of two."""
    result = fp8sync("bench", "--json", "--repeats=1").json()
    assert (result["link"], result["hardware"]) == ("cuda_ipc", torch.cuda.get_device_name())
    assert 1.7 < result["bf16_bytes"] / result["fp8_bytes"] < 2
    assert 0.7 < result["values_changed"] / result["values"] < 0.95


@pytest.mark.parametrize("format", NAMES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_each_fused_quantizer_and_its_reverse_equal_the_oracle(format, dtype):
    fused.check_round_trip("cuda", format, dtype)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("pow2", [True, False])
def test_blockwise_fp8_passes_its_own_check_with_either_kind_of_scale(pow2, reverse):
    assert self_check.can_use(Variant(FP8, "bfloat16", "bfloat16", pow2), torch.device("cuda", 0), reverse=reverse)


@pytest.mark.parametrize("format", ["fp8-block", *NAMES])
@pytest.mark.parametrize(("dtype", "rounded"), STILL_FINITE)
def test_each_fused_quantizer_passes_its_own_check_in_each_compute_type(format, dtype, rounded):
    assert self_check.can_use(Variant(Format.named(format), dtype, rounded), torch.device("cuda", 0))


@pytest.mark.parametrize("format", NAMES)
def test_matrices_that_lie_transposed_on_both_sides_are_fused_and_diverged_ones_are_named(format):
    fused.check_transposed_and_diverged("cuda", format)


@pytest.mark.parametrize("format", NAMES)
def test_whole_syncs_in_buckets_leave_nothing_to_torch(format):
    fused.check_bucketed_sync("cuda", format)


@pytest.mark.parametrize("format", ["fp8-block", *NAMES])
def test_pieces_are_quantized_straight_into_slots(format):
    in_slots.check_syncs("cuda", format)


def test_masters_are_cast_as_torch_does_and_straight_into_slots():
    casts.check_kernel("cuda")
    in_slots.check_syncs("cuda", "fp8-block", torch.float32)


def test_a_lost_copy_into_a_slot_is_noticed():
    in_slots.check_a_lost_copy_is_noticed("cuda")


@pytest.mark.parametrize("format", NAMES)
def test_torch_on_the_gpu_which_stands_in_for_a_failed_kernel_equals_the_oracle(format, monkeypatch):
    monkeypatch.setattr(self_check, "can_use", lambda *_, **__: False)
    weights = oracle_formats.awkward_weights(torch.bfloat16)
    for (name, weight), planes in zip(weights.items(), fused.Matrices(weights, format, "cuda").quantize(), strict=True):
        assert all(map(oracle.same_bits, planes, oracle_formats.quantize(format, weight))), name


def test_mxfp8_equals_transformer_engines_cast_of_master_weights(tmp_path):
    """Its own MXFP8 quantizer needs Blackwell, but this cast runs on Hopper."""
    from transformer_engine.pytorch.tensor.mxfp8_tensor import MXFP8Quantizer, tex
    from transformer_engine.pytorch.tensor.utils import cast_master_weights_to_fp8

    # Its scales are padded to 128 x 4, so each matrix is padded with zeros to need none of that.
    weights = {
        name: torch.nn.functional.pad(weight, (0, -weight.shape[1] % 128, 0, -weight.shape[0] % 128))
        for name, weight in oracle_formats.awkward_weights(torch.bfloat16).items()
    }
    matrices = fused.Matrices(weights, "mxfp8", "cuda")
    with fused.without_torch():
        ours = matrices.quantize()
    differ = []
    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        for (name, weight), (data, scales) in zip(weights.items(), ours, strict=True):
            theirs = MXFP8Quantizer(tex.DType.kFloat8E4M3).make_empty(weight.shape, dtype=weight.dtype, device="cuda")
            cast_master_weights_to_fp8([theirs], [weight.cuda().float().flatten()], [0], torch.distributed.group.WORLD)
            wrong_bytes = int((theirs._rowwise_data.cpu() != data.view(torch.uint8)).sum())
            wrong_scales = int((theirs._rowwise_scale_inv.cpu() != scales).sum())
            if wrong_bytes or wrong_scales:
                differ.append((name, wrong_bytes, wrong_scales))
    finally:
        torch.distributed.destroy_process_group()
    assert not differ


def test_the_benchmark_command_runs_in_nvfp4():
    result = fp8sync("bench", "--json", "--repeats=1", "--shape=small-moe", "--format=nvfp4", "--only=experts").json()
    assert result["link"] == "cuda_ipc"
    assert result["at_source_bytes"] == result["fp8_bytes"] < result["bf16_bytes"] / 3


@pytest.mark.parametrize(
    ("format", "dtype"), [("fp8-block", torch.float32), *((name, torch.bfloat16) for name in SCHEMES)]
)
def test_with_room_the_weights_are_read_once_and_before_the_engine_is_touched(format, dtype):
    in_slots.check_syncs_in_one_pass("cuda", format, dtype)


@pytest.mark.parametrize("format", ["bfloat16", *SCHEMES])
def test_the_kernels_merge_low_rank_updates_as_the_cpu_does(format):
    merges.check_syncs("cuda", format)


@pytest.mark.parametrize("format", ["bfloat16", "fp8-block"])
def test_the_kernels_merge_factors_in_bf16_without_room_for_a_snapshot(monkeypatch, format):
    monkeypatch.setattr("fp8sync.bridge.payload.routes.room_on", lambda device: Room(0, 0))
    merges.check_syncs("cuda", format, torch.bfloat16)
