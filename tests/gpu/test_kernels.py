"""The Triton kernels, against the CPU's and against Transformer Engine."""

import numpy as np
import pytest
import torch

from fp8sync.bridge import DivergedError
from fp8sync.bridge.formats import BF16, FP8
from tests import oracle, tables
from tests.commands import fp8sync
from tests.core import test_compute_dtype as rounding
from tests.core.test_transposed import check_transposes


@pytest.mark.parametrize("aligned", [True, False])
def test_copies_and_digests_equal_the_cpus(aligned):
    for seed in range(3):
        assert np.array_equal(tables.check_copy("cuda", seed, aligned), tables.check_copy("cpu", seed, aligned))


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
