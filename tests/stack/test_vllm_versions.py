"""The formats besides blockwise FP8 on each tested vLLM, in the spellings that `engine_settings` chooses for it."""

from unittest import mock

import pytest
import torch

from fp8sync.adapters.tensors import TensorSource
from fp8sync.adapters.vllm import VllmLLM
from fp8sync.bridge import Bridge, VerificationError
from tests.stack import zoo
from tests.support.stack.engines import assert_same_ranks
from tests.support.stack.format_syncs import EP2, TP2, Versions, a_b_a, from_both, rarely
from tests.support.stack.processes import alone

pytestmark = pytest.mark.oldest_versions


@pytest.mark.parametrize(
    ("format", "only", "sizes"),
    [
        ("mxfp8", None, {}),
        *(rarely(format, None, {}) for format in ("fp8-tensor", "fp8-channel", "nvfp4", "mxfp4")),
        *(rarely(format, "experts", {}) for format in ("fp8-tensor", "fp8-channel", "mxfp8", "nvfp4", "mxfp4")),
        *(rarely(format, None, TP2) for format in ("fp8-tensor", "fp8-channel", "mxfp8", "nvfp4", "mxfp4")),
        *(rarely(format, None, EP2) for format in ("fp8-tensor", "fp8-channel", "mxfp8", "nvfp4")),
    ],
)
def test_each_sync_equals_a_cold_load_and_is_verified_in_the_kernels_memory(tmp_path, format, only, sizes):
    versions = Versions.as_started(tmp_path, format, only)
    from_bf16, from_checkpoints = alone(from_both, versions, versions.cold_loads(**sizes), sizes)
    assert from_checkpoints.exact and set(from_bf16.converted.values()) == {"quantized"}
    assert all(".experts." in name for name in from_bf16.converted) == bool(only)
    for report in (from_bf16, from_checkpoints):
        assert (report.verified, report.left_out, report.engines[0].notes) == (True, [], ())


def _from_checkpoints(versions, colds):
    return a_b_a(versions.dummy_engine(), versions.quantized, colds)[-1]


@pytest.mark.exhaustive
@pytest.mark.parametrize("choice", ["fp8-tensor ModelOpt", "fp8-channel ModelOpt", "nvfp4 W4A4"])
def test_modelopts_linear_layers_equal_a_cold_load(tmp_path, choice):
    """vLLM 0.24 has a method of its own for each."""
    versions = Versions.of(tmp_path, choice, "qwen3")
    report = alone(_from_checkpoints, versions, versions.cold_loads())
    assert (report.exact, report.verified, report.left_out, report.engines[0].notes) == (True, True, [], ())


def _with_a_flipped_bit(versions, colds, key):
    from fp8sync.adapters.serving.kernel_layouts import Marlin

    engine = versions.dummy_engine()
    pack = Marlin.pack

    def flipping(layout, loaded):
        pack(layout, loaded)
        if hasattr(layout.module, key):
            layout.live(key).view(-1).view(torch.uint8)[1] ^= 4

    with Bridge(TensorSource(versions.plain("b")), [VllmLLM(engine.llm)]) as bridge:
        with mock.patch.object(Marlin, "pack", flipping), pytest.raises(VerificationError, match="kernel's layout"):
            bridge.sync()
        bridge.sync()
    assert_same_ranks(engine.inspect("bits"), colds["b"][0])


@pytest.mark.exhaustive
@pytest.mark.parametrize("key", ["weight_global_scale", "w2_weight_scale_2", "w13_weight"])
def test_a_flipped_bit_is_noticed_in_what_vllm_derives_or_renames(tmp_path, key):
    versions = Versions.of(tmp_path, "nvfp4 compressed" if key == "w13_weight" else "nvfp4")
    alone(_with_a_flipped_bit, versions, versions.cold_loads(generate=False), key)


def _kv_scales(versions):
    zoo.allow_on_cpu()
    with mock.patch("vllm.v1.attention.backends.cpu_attn._get_attn_isa", return_value="vec"):  # FP8 needs AVX-512
        engine = versions.dummy_engine(kv_cache_dtype="fp8")
    model = zoo.model_of(engine)
    attention = model.model.layers[1].self_attn.attn
    captured = attention._k_scale.data, attention._v_scale.data  # as a CUDA graph holds them
    for key, value in (0.25, 0.5), (2.0, 0.125):
        scales = {f"model.layers.{n}.self_attn.k_scale": torch.tensor([key]) for n in range(2)}
        scales |= {f"model.layers.{n}.self_attn.v_scale": torch.tensor([value]) for n in range(2)}
        with Bridge(TensorSource(versions.plain("a") | scales), [VllmLLM(engine.llm)]) as bridge:
            bridge.sync()
        assert [scale.item() for scale in captured] == [key, value]
        assert attention._k_scale.data_ptr() == captured[0].data_ptr()
        kept_in_sleep = {name.rpartition(".")[2] for name, _ in model.named_buffers()}
        assert {"_q_scale", "_k_scale", "_v_scale"} <= kept_in_sleep


@pytest.mark.exhaustive
def test_compressed_tensors_kv_scales_stay_in_buffers_at_their_addresses(tmp_path):
    alone(_kv_scales, Versions.of(tmp_path, "fp8-channel"))
