"""Syncs into real SGLang, against its own cold loads."""

import json

import pytest

from fp8sync import Bridge, CheckpointSource, RefusedError, SglangServer, TensorSource
from tests.stack import sglang_zoo
from tests.support import oracle
from tests.support.stack import architectures, tiny
from tests.support.stack.engines import assert_same_ranks
from tests.support.stack.format_syncs import Versions, rarely, write_bf16
from tests.support.stack.sglang_engines import FOR_MLA, MTP, Server, cold_loads, equals_cold_loads
from tests.support.stack.versions import kv_scales, tensors_of, two_versions

pytestmark = pytest.mark.sglang
CHANGES = {"deepseek_v3": FOR_MLA, "qwen3_moe": {"mlp_only_layers": [], "attention_bias": False}}


@pytest.mark.oldest_sglang
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3", {}),
        ("qwen3", {"tp_size": 2}),
        ("qwen3_moe", {}),
        ("qwen3_moe", {"tp_size": 2}),
        rarely("qwen3_moe", {"tp_size": 2, "ep_size": 2}),
        ("deepseek_v3", {}),
        ("deepseek_v3", {"tp_size": 2}),
    ],
    ids=str,
)
def test_blockwise_fp8_equals_a_cold_load(tmp_path, family, changes):
    two_versions(tmp_path, family, **CHANGES.get(family, {}))
    assert equals_cold_loads(tmp_path, generate=family == "qwen3", **changes).verified


@pytest.mark.exhaustive
def test_data_parallel_attention_equals_a_cold_load(tmp_path):
    two_versions(tmp_path, "deepseek_v3", **FOR_MLA)
    assert equals_cold_loads(tmp_path, generate=False, tp_size=2, attn_dp_size=2).verified


@pytest.mark.exhaustive
@pytest.mark.parametrize(("format", "family"), [("fp8-tensor", "qwen3_moe"), ("fp8-channel", "deepseek_v3")])
def test_the_other_scalings_equal_a_cold_load(tmp_path, format, family):
    Versions.of(tmp_path, format, family, **CHANGES.get(family, {}))
    equals_cold_loads(tmp_path, generate=False, serve={"format": format})


@pytest.mark.parametrize(
    ("format", "family", "ranks"),
    [("nvfp4", "qwen3_moe", 1), rarely("nvfp4", "qwen3_moe", 2), rarely("mxfp4", "qwen3", 1)],
)
def test_fp4_goes_through_marlins_layout_and_equals_a_cold_load(tmp_path, format, family, ranks):
    changes = CHANGES.get(family, {"attention_bias": True})
    Versions.of(tmp_path, {"nvfp4": "nvfp4 compressed"}.get(format, format), family, **changes)
    report = equals_cold_loads(tmp_path, generate=False, serve={"format": format}, tp_size=ranks)
    assert (report.verified, report.engines[0].notes) == (True, ())


@pytest.mark.exhaustive
def test_mxfp4_experts_and_mxfp8_are_refused_by_name(tmp_path):
    write_bf16(tmp_path, mlp_only_layers=[])
    with Server(tmp_path, format="mxfp4") as server, pytest.raises(RefusedError, match=r"Mxfp4MoEMethod.* in nvfp4"):
        Bridge(CheckpointSource(tmp_path), [server.handle()]).sync()
    with pytest.raises(AssertionError, match="does not support w8a8 mxfp8"), Server(tmp_path, format="mxfp8"):
        pytest.fail("Hopper has no kernel for it")


@pytest.mark.newest_sglang
@pytest.mark.middle_sglang
def test_bf16_equals_a_cold_load_with_gemmas_norms(tmp_path):
    for seed, name in enumerate(("a", "b", "bf16")):
        architectures.write(tmp_path / name, "gemma2", seed, hidden_act="gelu_pytorch_tanh", sliding_window=64)
    assert equals_cold_loads(tmp_path, generate=False, serve={"format": "bf16"}).verified


@pytest.mark.exhaustive
def test_it_starts_from_a_bf16_checkpoint_with_the_oracles_bytes(tmp_path):
    tensors = tiny.write(tmp_path / "bf16", "qwen3")
    for name, version in (("a", tensors), ("b", tiny.randomize(tensors, 1))):
        tiny.save(tmp_path / name, tmp_path / "bf16", oracle.quantize_all(version))
    with cold_loads(tmp_path, generate=True) as colds, Server(tmp_path / "bf16", load_format="auto") as server:
        bits, output = colds()["a"]
        assert_same_ranks(server.inspect("bits"), bits)
        assert server.get("/ready").ok and server.generate() == output


def test_a_trainer_that_does_not_fit_is_refused_at_connect(tmp_path):
    a, _ = two_versions(tmp_path, "qwen3_moe")
    whole = tensors_of(a)
    lacking = {name: tensor for name, tensor in whole.items() if "layers.1.mlp.experts.2.down_proj" not in name}
    with_bias = whole | {"model.layers.0.self_attn.o_proj.bias": whole["model.norm.weight"]}
    tiny.write(tmp_path / "other", "qwen3_moe", rms_norm_eps=1e-3)
    with Server(tmp_path / "bf16") as server:
        for source, cause in (
            (TensorSource(lacking), r"experts\.2\.down_proj is missing"),
            (TensorSource(with_bias), r"o_proj\.bias"),
            (CheckpointSource(tmp_path / "other"), "rms_norm_eps"),
        ):
            with pytest.raises(RefusedError, match=cause), Bridge(source, [SglangServer(server.url)]):
                pytest.fail(f"no refusal for {cause}")
        assert server.get("/ready").status_code == 503


@pytest.mark.exhaustive
def test_a_setting_that_no_sync_works_with_keeps_the_engine_from_starting(tmp_path):
    tiny.write(tmp_path, "qwen3")
    with pytest.raises(AssertionError, match="does not work with --enable-streaming-session"):
        Server(tmp_path, enable_streaming_session=True).__enter__()


def test_an_engine_that_would_be_quantized_does_not_start_as_bf16(tmp_path):
    tiny.write(tmp_path, "qwen3")
    modelopt = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8", "exclude_modules": ["lm_head"]}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(modelopt))
    with pytest.raises(AssertionError, match="bf16 was asked for, but SGLang would serve modelopt"):
        Server(tmp_path, format="bf16").__enter__()


def test_new_scales_of_the_kv_cache_are_refused_unless_they_are_left_out(tmp_path):
    a, _ = two_versions(tmp_path, "llama")
    scales = kv_scales(0.5, 0.25)
    source = TensorSource(tensors_of(a) | scales)
    with Server(tmp_path / "bf16") as server:
        with pytest.raises(RefusedError, match=r"KV-cache scales: name model\.layers\.0\.self_attn\.k_scale"):
            Bridge(source, [server.handle()]).sync()
        with Bridge(source, [server.handle()], leave_out=list(scales)) as bridge:
            assert bridge.sync().verified


@pytest.mark.parametrize("model_type", ["apertus", rarely("deepseek_v3")])
def test_a_transformers_model_equals_sglangs_own_load(model_type):
    """Apertus has parameters of one number, which its loader reads as such. DeepSeek's loader joins two weights."""
    assert str(sglang_zoo.judge(model_type)) == sglang_zoo.IN_PLACE


@pytest.mark.exhaustive
@pytest.mark.oldest_sglang
def test_an_mtp_draft_equals_a_cold_load(tmp_path):
    two_versions(tmp_path, "deepseek_v3", lambda name: "eh_proj" in name, num_nextn_predict_layers=1, **FOR_MLA)
    assert equals_cold_loads(tmp_path, generate=False, **MTP).verified
