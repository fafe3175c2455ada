"""A fused kernel that is wrong, or does not compile, is never given a weight."""

from types import SimpleNamespace

import pytest
import torch

from fp8sync.bridge import kernels
from fp8sync.bridge.kernels import self_check
from tests.support import fused, oracle, oracle_formats


def fail(*_):
    raise RuntimeError("ptxas has failed")


@pytest.fixture(autouse=True)
def as_if_on_a_gpu(monkeypatch):
    monkeypatch.setattr(kernels, "uses_triton", lambda device: True)
    self_check._passes.cache_clear()
    yield
    self_check._passes.cache_clear()


@pytest.mark.parametrize(
    ("format", "kernel", "reason"),
    [
        ("nvfp4", fail, "RuntimeError: ptxas has failed"),
        ("fp8-channel", lambda *_: None, "the amaxes differ"),
        ("mxfp8", lambda *_: None, "the wrong matrices are flagged"),
        ("mxfp4", lambda launch, pool, infinite: infinite[-2:].fill_(1), "bytes differ"),
    ],
)
def test_torch_takes_over_with_one_warning(format, kernel, reason, monkeypatch, caplog):
    broken = SimpleNamespace(find_amaxes=kernel, quantize=kernel)
    monkeypatch.setattr(kernels, "gpu_formats", broken, raising=False)
    weights = oracle_formats.awkward_weights(torch.bfloat16)
    for weight, planes in zip(weights.values(), fused.Matrices(weights, format, "cpu").quantize(), strict=True):
        assert all(map(oracle.same_bits, planes, oracle_formats.quantize(format, weight)))
    (warning,) = caplog.messages
    assert format in warning and reason in warning


def test_the_default_formats_kernel_is_checked_too(monkeypatch, caplog):
    monkeypatch.setattr(kernels, "gpu_formats", SimpleNamespace(quantize=lambda *_: None), raising=False)
    weight = oracle.blocky(200, 300, torch.Generator().manual_seed(0)).bfloat16()
    (planes,) = fused.Matrices({"w": weight}, "fp8-block", "cpu").quantize()
    assert all(map(oracle.same_bits, planes, oracle.quantize(weight)))
    assert "failed their check" in caplog.text
