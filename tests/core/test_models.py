"""`check`, `config` and the reading of configs and checkpoints."""

import json
import re
from unittest import mock

import pytest
import torch

from fp8sync.adapters.checkpoint import CheckpointSource
from fp8sync.adapters.models.config import ModelConfig
from fp8sync.adapters.models.families import describe
from fp8sync.adapters.models.parallel import RolloutSizes, TrainerSizes
from fp8sync.adapters.models.quantization import quantization_config
from fp8sync.adapters.models.shapes import SHAPES
from fp8sync.adapters.preview import meta
from fp8sync.adapters.preview.check import check
from fp8sync.adapters.tensors import TensorSource
from fp8sync.bridge import Bridge, InputError
from fp8sync.bridge.formats import BF16, FP8, TensorSpec
from tests.support import oracle
from tests.support.commands import fp8sync, write_checkpoint
from tests.support.rigs import Collector

BLOCKWISE = {"quant_method": "fp8", "weight_block_size": [128, 128]}
COMPRESSED = {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [128, 128]}


def config(shape, layers=4, **changes):
    return ModelConfig(SHAPES[shape] | {"num_hidden_layers": layers} | changes)


def verdict(model, trainer="", rollout=""):
    return check(model, TrainerSizes.parse(trainer), RolloutSizes.parse(rollout))


def kinds(problems):
    return {tensor.split(".")[-2] for tensor, _ in problems}


def test_bytes_are_those_of_the_published_shapes():
    assert verdict(config("qwen3-8b", 36)).bytes_received == [9_437_399_040]
    specs = describe(config("qwen3-30b-a3b", 48)).specs
    assert len(specs) + sum(spec.format.block is not None for spec in specs) == 37_491


def test_a_shards_bytes_by_hand():
    """The last stage has the tied embedding too, and 8 KV heads serve 16 ranks."""
    weights = 128 * 1024 * 4 + 3 * 256 * 1024
    layer = weights + weights // 16384 * 4 + 2 * (2 * 1024 + 2 * 128)
    table = 151936 // 16 * 1024 * 2
    result = verdict(config("qwen3-0.6b", 3, intermediate_size=4096), "", "tp=16,pp=2")
    assert result.exact and result.bytes_received == [2 * layer + table] * 16 + [layer + table + 2048] * 16


@pytest.mark.parametrize(
    ("shape", "trainer", "rollout"),
    [
        ("qwen3-8b", "tp=4,pp=2,dp=3", "tp=16"),
        ("llama-3.1-8b", "tp=8", "tp=2,pp=3"),
        ("qwen3-30b-a3b", "tp=2,ep=8,etp=1", "tp=4,dp=2,ep=8"),
        ("deepseek-v3", "pp=2,ep=16", "tp=16,ep=16"),
        ("glm-4.7", "tp=4,ep=8", "tp=4"),
    ],
)
def test_usual_layouts_are_exact_and_send_what_is_received(shape, trainer, rollout):
    result = verdict(config(shape), trainer, rollout)
    assert result.exact and sum(result.bytes_sent) == sum(result.bytes_received)


def test_replicas_send_evenly():
    sent = verdict(config("qwen3-30b-a3b"), "tp=2,ep=4,etp=1,dp=8", "tp=2").bytes_sent
    assert len(sent) == 16 and max(sent) <= 1.2 * sum(sent) / 16


def test_heads_of_64_are_never_exact():
    problems = verdict(config("llama-3.2-1b")).problems
    assert kinds(problems) >= {"k_proj", "v_proj"} and not kinds(problems) & {"o_proj", "up_proj"}
    small = verdict(config("llama-3.2-1b", hidden_size=256, num_attention_heads=8, num_key_value_heads=2)).problems
    assert kinds(small) == {"k_proj", "v_proj"} and "regrid" in small[0].reason


@pytest.mark.parametrize(
    ("side", "sizes", "advice", "advised"),
    [
        ("trainer", "tp=4", "etp 1 or 2 or 3 or 6 would work", "tp=4,etp={}"),
        ("rollout", "tp=4", "tp 1 or 2 would work, as would expert parallelism (ep)", "tp={}"),  # 32 heads
        ("rollout", "tp=2,dp=2", "tp 1 would work, as would expert parallelism (ep)", "tp={},dp=2"),
    ],
)
def test_narrow_expert_shards_come_with_sizes_that_then_pass(side, sizes, advice, advised):
    model = config("qwen3-30b-a3b", 1)
    problems = verdict(model, **{side: sizes}).problems
    assert kinds(problems) == {"gate_proj", "up_proj", "down_proj"} and len(problems) == 128 * 3
    assert f"the {side} cuts it" in problems[0].reason and f"; {advice}" in problems[0].reason
    for size in re.findall(r"\d+", advice):
        assert verdict(model, **{side: advised.format(size)}).exact


def test_a_layer_that_the_trainer_fuses_with_an_unquantized_one_is_a_problem():
    quantization = BLOCKWISE | {"modules_to_not_convert": ["in_proj_ba"]}
    (problem,) = verdict(config("qwen3-next-80b", 1, num_experts=4, quantization_config=quantization)).problems
    assert "in_proj_ba" in problem.tensor and "in_proj_qkvz" in problem.reason


def as_unknown_family(model, change=lambda specs: specs):
    """Stands in for transformers, which gives the same tensors under a model type that the table lacks."""
    specs = [TensorSpec(spec.name, spec.shape, BF16 if spec.format.block else spec.format) for spec in model.specs]
    return mock.patch.multiple(meta, can_build=lambda _: True, checkpoint_specs=lambda _: change(specs))


@pytest.mark.parametrize(
    ("shape", "trainer", "rollout"),
    [
        ("llama-3.2-1b", "tp=2,pp=2", "tp=16,pp=2"),
        ("qwen3-30b-a3b", "tp=2,ep=4,etp=4", "tp=8,ep=8"),
        ("deepseek-v3", "tp=4,ep=2,etp=1", "tp=8"),
    ],
)
def test_assumed_sharding_agrees_with_the_table_and_is_declared(shape, trainer, rollout):
    known = config(shape, num_experts=8, n_routed_experts=8)
    expected = verdict(known, trainer, rollout)
    with as_unknown_family(describe(known)):
        got = verdict(ModelConfig(known.raw | {"model_type": "novel"}), trainer, rollout)
    assert (dict(got.problems), got.bytes_received) == (dict(expected.problems), expected.bytes_received)
    assert not expected.assumptions
    assert any(line.startswith("cut by columns") and "self_attn.o_proj" in line for line in got.assumptions)


@pytest.mark.parametrize("transposed", [False, True])
def test_stacked_experts_are_cut_like_separate_ones(transposed):
    known = config("qwen3-30b-a3b", 1, num_experts=4)
    shapes = {"gate_up_proj": (1536, 2048), "down_proj": (2048, 768)}
    stacks = [
        TensorSpec(f"model.layers.0.mlp.experts.{name}", (4, *(shape[::-1] if transposed else shape)), BF16)
        for name, shape in shapes.items()
    ]
    novel = ModelConfig(known.raw | {"model_type": "novel"})
    with as_unknown_family(describe(known), lambda specs: [s for s in specs if "experts" not in s.name] + stacks):
        assert verdict(novel, "", "tp=2").bytes_received == verdict(known, "", "tp=2").bytes_received
        assert {tensor for tensor, _ in verdict(novel, "", "tp=4").problems} == {stack.name for stack in stacks}
        assert verdict(novel, "ep=2", "tp=4,ep=4").exact


def test_without_transformers_other_families_name_the_extra():
    with mock.patch.object(meta, "is_installed", lambda: False):
        with pytest.raises(InputError, match=r"fp8sync\[transformers\]"):
            verdict(config("qwen3-8b", model_type="mixtral"))


@pytest.mark.parametrize(
    ("changes", "trainer", "rollout", "match"),
    [
        ({"model_type": "llamma"}, "", "", "unknown model family 'llamma'"),
        ({"hidden_size": None}, "", "", "no hidden_size"),
        ({"hidden_size": "4096"}, "", "", "whole number"),
        ({"num_attention_heads": 1 << 24}, "", "", "num_attention_heads is 16,777,216"),
        ({"num_hidden_layers": 10**9}, "", "", "limit of 1,024 layers"),
        ({"num_hidden_layers": 1000, "num_experts": 1000}, "", "", "1,000 layers of 1,000 experts"),
        ({"num_hidden_layers": 100}, "dp=16384", "", "fewer replicas"),
        ({}, "tp=2,tp=4", "", "both tp=2 and tp=4"),
        ({}, "tp=0", "", "tp=0"),
        ({}, "xp=2", "", "xp=2"),
        ({}, "tp=3", "", "32 heads"),
        ({}, "pp=5", "", "4 layers"),
        ({}, "ep=2", "", "0 experts"),
        ({}, "", "tp=4,ep=2", "ep must be 1 or"),
    ],
)
def test_bad_input_is_named(changes, trainer, rollout, match):
    with pytest.raises(InputError, match=match):
        verdict(config("qwen3-8b", **changes), trainer, rollout)


def ignored(model):
    return set(quantization_config(describe(model).specs)["ignored_layers"])


def test_routers_and_layers_that_vllm_cannot_run_are_ignored():
    assert ignored(config("qwen3-30b-a3b", 2)) == {"lm_head", "model.layers.0.mlp.gate", "model.layers.1.mlp.gate"}
    assert {name.split(".")[-1] for name in ignored(config("smollm2-135m"))} == {
        "lm_head",
        *(f"{k}_proj" for k in [*"qkvo", "gate", "up"]),
    }
    assert not any("kv_a_proj" in name for name in ignored(config("deepseek-v3")))


SQUARE = (256, 256)


@pytest.mark.parametrize(
    ("shapes", "listed"),
    [
        ({"attn.indexer.wk": (128, 256), "attn.indexer.wq_b": SQUARE}, ["attn.indexer.wk"]),
        ({"router.proj": SQUARE, "moe.router.layer": SQUARE}, ["router.proj", "moe.router.layer"]),
        ({"attn.c_attn": (384, 256), "attn.c_proj": SQUARE}, ["attn.c_attn"]),  # k and v have 64 rows each
        ({"attn.c_attn": (512, 256), "attn.c_proj": SQUARE}, []),
        ({"attn.c_attn": (256, 768), "mlp.c_fc": (256, 1024)}, ["attn.c_attn", "mlp.c_fc"]),  # stored transposed
        ({"attention.query_key_value": (768, 256)}, ["attention.query_key_value"]),
        ({"mlp.gate_up_proj": (384, 256)}, ["mlp.gate_up_proj"]),
        ({"moe.experts.0.w1": SQUARE, "moe.experts.0.w2": SQUARE}, []),
        (
            {"moe.experts.0.w1": (192, 256), "moe.experts.0.w2": (256, 192)},
            ["moe.experts.0.w1", "moe.experts.0.w2", "moe.experts"],
        ),
    ],
)
def test_layers_of_other_families_are_listed_by_name_and_shape(shapes, listed):
    specs = [TensorSpec(f"layers.0.{module}.weight", shape, BF16) for module, shape in shapes.items()]
    assert quantization_config(specs)["ignored_layers"] == [*(f"layers.0.{module}" for module in listed), "lm_head"]


def test_a_packed_layer_that_is_stored_in_fp8_stays_so():
    specs = [TensorSpec("layers.0.attention.query_key_value.weight", (768, 256), FP8)]
    assert quantization_config(specs)["ignored_layers"] == ["lm_head"]


@pytest.mark.parametrize(
    "quantization",
    [
        BLOCKWISE | {"ignored_layers": ["model.layers.1.mlp.gate_proj", "model.layers.1.mlp.up_proj"]},
        BLOCKWISE | {"modules_to_not_convert": ["model.layers.1.mlp.gate_up_proj"], "scale_fmt": "ue8m0"},
        {
            "quant_method": "compressed-tensors",
            "config_groups": {"g": {"weights": COMPRESSED}},
            "ignore": [r"re:.*\.1\.mlp\.(gate|up)_proj"],
        },
    ],
)
def test_each_spelling_of_the_ignore_list_also_nested(quantization):
    text = SHAPES["qwen3-8b"] | {"num_hidden_layers": 12}
    for raw in (text, {"model_type": "wrapper", "text_config": text}):
        model = ModelConfig(raw | {"quantization_config": quantization})
        assert ignored(model) == {"lm_head", "model.layers.1.mlp.gate_proj", "model.layers.1.mlp.up_proj"}


@pytest.mark.parametrize(
    ("shape", "listed", "other"),
    [
        ("qwen3-8b", "mlp.gate_proj", "mlp.up_proj"),
        ("qwen3-8b", "self_attn.k_proj", "self_attn.q_proj"),
        ("qwen3-30b-a3b", "mlp.experts.3", "mlp.experts.0"),
    ],
)
def test_fused_parts_must_agree(shape, listed, other):
    model = config(shape, quantization_config=BLOCKWISE | {"ignored_layers": [f"model.layers.0.{listed}"]})
    for use in (ignored, verdict):
        with pytest.raises(InputError, match=f"layers.0.{other}.* is FP8 and .*layers.0.{listed}"):
            use(model)
    widened = quantization_config(describe(config(shape)).specs, [f"model.layers.0.{listed}"])["ignored_layers"]
    assert any(name.startswith(f"model.layers.0.{other}") for name in widened)


def test_check_and_config_work_from_a_config_file_alone(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["qwen3-30b-a3b"] | {"num_hidden_layers": 1}), "utf-8-sig")
    result = fp8sync("check", tmp_path, "--rollout", "tp=4", "--json", status=1).json()
    assert not result["exact"]
    assert set(result["problems"][0]) == {"tensor", "reason"}
    assert result["max_bytes_per_receiver"]
    merged = fp8sync("check", tmp_path, "--trainer", "ep=4", "--trainer", "dp=8", "--rollout", "tp=4,ep=4").out
    assert "Exact" in merged and "Each of 8 trainer ranks" in merged
    assert fp8sync("config", tmp_path).json()["ignored_layers"] == ["model.layers.0.mlp.gate", "lm_head"]
    assert "config.json" in fp8sync("check", tmp_path / "nowhere", status=2).err


def test_config_names_the_other_keys_that_an_engine_must_override(tmp_path):
    shape = SHAPES["deepseek-v3"] | {"num_hidden_layers": 4}
    (tmp_path / "config.json").write_text(json.dumps(shape))
    plain = fp8sync("config", tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(shape | {"expert_dtype": "fp4"}))
    with_key = fp8sync("config", tmp_path)
    assert "overrides" not in plain.err and '{"expert_dtype": "fp8"}' in with_key.err
    assert with_key.json() == plain.json()


def test_an_ignore_that_matches_nothing_is_an_error(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["qwen3-0.6b"]))
    sound = [f"--ignore={entry}" for entry in ("lm_head", "model.layers.0", "*.o_proj", "gate_up_proj")]
    assert "'model.layer.1' matches no" in fp8sync("config", tmp_path, *sound, "--ignore=model.layer.1", status=2).err


def test_a_hub_id_resolves_through_the_hubs_cache(tmp_path, monkeypatch):
    repository = tmp_path / "models--someone--tiny"
    commit = "0" * 40
    (repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "snapshots" / commit / "config.json").write_text(json.dumps(SHAPES["small-dense"]))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    assert fp8sync("config", "someone/tiny").json()["ignored_layers"] == ["lm_head"]
    assert "someone/other is not a folder, and the hub" in fp8sync("check", "someone/other", status=2).err


def test_an_unknown_family_is_configured_from_its_weights(tmp_path):
    names = ["model.visual.blocks.0.attn.qkv", "model.layers.0.block_sparse_moe.gate", "model.layers.0.mlp.down_proj"]
    folder = write_checkpoint(
        tmp_path / "model", {f"{name}.weight": torch.zeros(128, 128).bfloat16() for name in names}
    )
    assert sorted(fp8sync("config", folder).json()["ignored_layers"]) == sorted([*names[:2], "lm_head"])


def test_compressed_tensors_with_bf16_scales_are_stored_unchanged(tmp_path):
    data, scales = oracle.quantize(torch.randn(256, 384))
    tensors = {"a.weight": data, "a.weight_scale": scales.bfloat16()}
    with Collector() as collector:
        Bridge(CheckpointSource(write_checkpoint(tmp_path / "model", tensors)), [collector.engine]).sync()
    oracle.assert_same(collector.latest, tensors)


FP8_DATA = torch.zeros(256, 512, dtype=oracle.E4M3)
NIBBLES = torch.zeros(256, 256, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("tensors", "match"),
    [
        ({"w.weight": FP8_DATA, "w.weight_scale_inv": torch.ones(256, 4)}, "1x128"),
        ({"w.weight": FP8_DATA.to(torch.float8_e5m2), "w.weight_scale_inv": torch.ones(2, 4)}, "E5M2"),
        ({"w.weight": FP8_DATA, "w.weight_scale_inv": NIBBLES[:, :4]}, r"uint8 scales of the shape \[256, 4\]"),
        ({"w.weight_packed": NIBBLES.int(), "w.weight_scale": torch.ones(256, 16)}, "integers packed into int32"),
        ({"w.weight": NIBBLES, "w.weight_scale": torch.ones(2, 2)}, "raw bytes"),
        ({"w.weight_packed": NIBBLES, "w.weight_scale": FP8_DATA[:, :32]}, "NVFP4, and needs one of"),
        ({"w_blocks": NIBBLES, "w_scales": NIBBLES[:, :16]}, r"blocks \[256, 256\]"),
        ({"w.weight": FP8_DATA, "w.weight_scale_inv": torch.ones(4, 2)}, r"is \[4, 2\], where \[2, 4\]"),
        ({"w.weight": FP8_DATA, "w.wieght_scale_inv": torch.ones(2, 4)}, "w.weight_scale_inv is missing"),
        ({"w.weight": FP8_DATA.bfloat16(), "w.weight_scale_inv": torch.ones(2, 4)}, "has no FP8 weight"),
    ],
)
def test_other_schemes_are_refused_by_name(tmp_path, tensors, match):
    with pytest.raises(InputError, match=match):
        TensorSource(tensors)
    with pytest.raises(InputError, match=match):
        CheckpointSource(write_checkpoint(tmp_path / "model", {name: t.clone() for name, t in tensors.items()}))


@pytest.mark.parametrize(
    ("quantization", "match"),
    [
        (BLOCKWISE | {"weight_block_size": [1, 128]}, "1x128"),
        (BLOCKWISE | {"fmt": "e5m2"}, "E5M2"),
        ({"quant_method": "awq", "bits": 4}, "awq"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 32}, "NVFP4 in 1x32"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "INT8_PB_WO"}}}, "INT8_PB_WO"),
        ({"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp6_e2m3"}}}, "fp6_e2m3"),
        (
            {"quant_method": "compressed-tensors", "config_groups": {"g": {"weights": {"type": "int", "num_bits": 4}}}},
            "int4",
        ),
    ],
)
def test_configs_of_other_schemes_are_refused_by_name(quantization, match):
    with pytest.raises(InputError, match=match):
        config("qwen3-8b", quantization_config=quantization)


def test_experts_whose_format_is_named_beside_the_quantization_config_are_refused():
    with pytest.raises(InputError, match="MXFP4"):
        config("deepseek-v3", quantization_config=BLOCKWISE, expert_dtype="fp4")
