"""What is quantized is what the trainer's forward pass sees, and it must be finite."""

import pytest
import torch

from fp8sync.adapters.checkpoint import export_checkpoint
from fp8sync.adapters.tensors import TensorSource
from fp8sync.bridge import Bridge, DivergedError, InputError
from tests.support import oracle
from tests.support.commands import read_checkpoint
from tests.support.masters import NAME, blank, cut_inside_a_block, masters, sync_into, whole
from tests.support.rigs import Collector


@pytest.mark.parametrize("source", [whole, cut_inside_a_block])
@pytest.mark.parametrize("compute_dtype", [None, torch.bfloat16, torch.float16, torch.float32])
def test_masters_are_rounded_to_the_compute_type_first(source, compute_dtype):
    served = blank()
    report = sync_into(served, source(masters(), compute_dtype=compute_dtype))
    data, scales = oracle.quantize(masters(), compute_dtype=compute_dtype)
    oracle.assert_same(served, {NAME: data, NAME + "_scale_inv": scales})
    unmoved = oracle.same_bits(served[NAME], oracle.quantize(masters().bfloat16())[0])
    assert unmoved == (compute_dtype in (None, torch.bfloat16))
    if source is whole:
        assert report.verified and not report.engines[0].notes
    else:
        assert not report.verified and report.engines[0].unverified == (NAME,)
        assert "verification stops" in report.engines[0].notes[0] and "verified only as sent" in str(report)


def test_an_export_rounds_too(tmp_path):
    export_checkpoint(whole(masters()), tmp_path / "out")
    oracle.assert_same(read_checkpoint(tmp_path / "out"), oracle.quantize_all({NAME: masters().bfloat16()}))


def test_fp16_weights_are_not_rounded_to_bf16():
    weight, served = torch.randn(256, 384).half(), blank()
    sync_into(served, whole(weight))
    assert oracle.same_bits(served[NAME], oracle.quantize(weight, compute_dtype=torch.float16)[0])


def test_a_compute_type_that_is_no_float_is_named():
    with pytest.raises(InputError, match="compute_dtype"):
        Bridge(whole(masters(), compute_dtype=torch.int8), [])


@pytest.mark.parametrize("source", [whole, cut_inside_a_block])
@pytest.mark.parametrize(
    ("dtype", "value", "compute_dtype"),
    [(torch.bfloat16, -torch.inf, None), (torch.float32, 3.4e38, None), (torch.float32, 1e5, torch.float16)],
)
def test_a_weight_that_is_infinite_in_the_forward_pass_is_not_served_as_448(source, dtype, value, compute_dtype):
    weight, served = masters().to(dtype), blank()
    weight[200, 300] = value
    with pytest.raises(DivergedError, match=f"infinite .* {NAME}"):
        sync_into(served, source(weight, compute_dtype=compute_dtype))
    oracle.assert_same(served, blank())


def test_other_strides_at_the_same_address_are_refused():
    weight = torch.randn(64, 64)
    with Collector() as collector, Bridge(TensorSource({"w": weight}), [collector.engine]) as bridge:
        bridge.sync()
        weight.t_()
        with pytest.raises(InputError, match="w has changed its shape, strides or type"):
            bridge.sync()
    assert list(collector.versions) == [1]
