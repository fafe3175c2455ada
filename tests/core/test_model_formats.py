"""`config`, `check` and the reading of configs, for the formats besides blockwise FP8."""

import contextlib
import json

import pytest
import torch
from typer.testing import CliRunner

from fp8sync.adapters.checkpoint import CheckpointSink, CheckpointSource, export_checkpoint
from fp8sync.adapters.models.choice import Choice
from fp8sync.adapters.models.config import ModelConfig
from fp8sync.adapters.models.families import describe
from fp8sync.adapters.models.parallel import RolloutSizes, TrainerSizes
from fp8sync.adapters.models.quantization import quantization_config
from fp8sync.adapters.models.shapes import SHAPES
from fp8sync.adapters.preview.check import check
from fp8sync.adapters.preview.engine_config import quantization_config_of
from fp8sync.adapters.tensors import TensorSource
from fp8sync.adapters.vllm import engine_settings
from fp8sync.bridge import Bridge, InputError, Receiver, Remote
from fp8sync.bridge.formats import BF16, FP8, MXFP4, NVFP4, SCHEMES, TensorSpec
from fp8sync.cli.main import app
from tests.support import oracle, oracle_formats
from tests.support.commands import read_checkpoint, write_checkpoint
from tests.support.stack import quantized

MOE = SHAPES["glm-4.7"] | {"num_hidden_layers": 2, "first_k_dense_replace": 1, "n_routed_experts": 2}
TINY = MOE | {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128, "vocab_size": 64}
TINY |= {"num_attention_heads": 1, "num_key_value_heads": 1}


def verdict(raw, format, only=None, trainer="", rollout=""):
    config = ModelConfig(raw).choosing(Choice.of(format, only))
    return check(config, TrainerSizes.parse(trainer), RolloutSizes.parse(rollout))


def weights():
    generator = torch.Generator().manual_seed(0)
    specs = describe(ModelConfig(TINY)).specs
    return {spec.name: oracle_formats.varied(*spec.box[2:], generator).view(spec.shape) for spec in specs}


def save(folder, tensors, quantization=None):
    write_checkpoint(folder, tensors)
    own = {"quantization_config": quantization} if quantization else {}
    (folder / "config.json").write_text(json.dumps(TINY | own))
    return folder


def formats(specs):
    return {
        spec.name: (spec.format.dtype, spec.format.block, spec.format.tensor_scale)
        for spec in specs
        if spec.format.block
    }


def assert_passes_whole(folder, out):
    receiver = Receiver(CheckpointSink(out), "tcp://127.0.0.1:0").start()
    with contextlib.closing(receiver.sink), contextlib.closing(receiver):
        with Bridge(CheckpointSource(folder), [Remote(receiver.address)]) as bridge:
            assert not bridge.sync().converted
    oracle.assert_same(read_checkpoint(out / "current"), read_checkpoint(folder))
    for path in folder.glob("*.json"):
        assert (out / "current" / path.name).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("spelling", quantized.SPELLINGS)
def test_each_producers_checkpoint_is_read_passed_on_and_kept_in_its_format(tmp_path, spelling):
    tensors, quantization = quantized.quantize(weights(), {r"^(?!.*0\.self_attn)": spelling})
    folder = save(tmp_path / "model", tensors, quantization)
    assert formats(describe(ModelConfig.read(folder)).specs) == formats(CheckpointSource(folder).specs)
    assert_passes_whole(folder, tmp_path / "received")
    if "block" in spelling:
        assert quantization_config_of(folder)["weight_block_size"] == [128, 128]
        return
    key = quantized.SPELLINGS[spelling].exclusions
    for location in (folder, folder / "config.json"):
        kept = quantization_config_of(location)
        assert all(kept[name] == value for name, value in quantization.items() if name != key)
        assert {*quantization[key], "model.layers.0.self_attn.q_proj"} <= set(kept[key])
    export_checkpoint(CheckpointSource(folder), tmp_path / "copy")
    oracle.assert_same(read_checkpoint(tmp_path / "copy"), tensors)
    # A format that is asked for needs no calibrated activations. The weights' bytes stay.
    export_checkpoint(CheckpointSource(folder), tmp_path / "ours", format=quantized.SPELLINGS[spelling].format)
    ours = {name.replace("_packed", ""): each.flatten() for name, each in read_checkpoint(tmp_path / "ours").items()}
    theirs = {name.replace("_packed", ""): each.flatten() for name, each in tensors.items() if "input_s" not in name}
    oracle.assert_same(ours, {name: each for name, each in theirs.items() if "input_global" not in name})


def test_mixed_precision_in_modelopts_own_file(tmp_path):
    tensors, mixed = quantized.quantize(weights(), {r"\.experts\.": "nvfp4 W4A4", "self_attn": "fp8-tensor ModelOpt"})
    folder = save(tmp_path / "model", tensors)
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": mixed["quantized_layers"], "exclude_modules": []}
    (folder / "hf_quant_config.json").write_text(json.dumps({"producer": {}, "quantization": settings}))
    assert formats(describe(ModelConfig.read(folder)).specs) == formats(CheckpointSource(folder).specs)
    assert_passes_whole(folder, tmp_path / "received")
    kept = engine_settings(CheckpointSource(folder), only="experts")["hf_overrides"]["quantization_config"]
    assert kept["quant_method"] == "modelopt" and kept["quantization"]["quantized_layers"] == mixed["quantized_layers"]
    assert "model.layers.1.self_attn.qkv_proj" in kept["quantization"]["exclude_modules"]


@pytest.mark.parametrize(
    ("version", "methods"),
    [("0.24.0", ["compressed-tensors"] * 3), ("0.35.0", ["modelopt", "modelopt", "quark"])],
)
def test_the_settings_are_spelled_for_the_installed_vllm(tmp_path, monkeypatch, version, methods):
    monkeypatch.setattr("importlib.metadata.version", {"vllm": version}.get)
    tensors = {"model.layers.0.mlp.down_proj.weight": torch.ones(128, 128).bfloat16()}
    for model in (save(tmp_path / "model", tensors), TensorSource(tensors)):
        settings = [engine_settings(model, format) for format in ("fp8-block", "mxfp8", "nvfp4", "mxfp4")]
        assert [each["hf_overrides"]["quantization_config"]["quant_method"] for each in settings] == ["fp8", *methods]


@pytest.mark.parametrize("format", ["fp8-block", "fp8-tensor"])
def test_beside_experts_the_fused_layers_are_excluded_by_their_own_names_too(format):
    excluded = quantization_config(TensorSource(weights()), format=format, only="experts")["ignored_layers"]
    assert {f"model.layers.0.mlp.{name}_proj" for name in ("gate", "up", "gate_up")} <= set(excluded)
    assert "model.layers.1.self_attn.qkv_proj" in excluded


def test_gpt_oss_is_exported_as_it_is_published_and_passes_whole(tmp_path):
    generator = torch.Generator().manual_seed(0)
    shapes = {
        "experts.gate_up_proj": (2, 64, 192),
        "experts.down_proj": (2, 96, 64),
        "experts.gate_up_proj_bias": (2, 192),
    }
    shapes |= {"router.weight": (2, 64), "o_proj.weight": (64, 64)}
    tensors = {f"mlp.{name}": torch.randn(shape, generator=generator).bfloat16() for name, shape in shapes.items()}
    export_checkpoint(CheckpointSource(save(tmp_path / "model", tensors)), tmp_path / "out", format="mxfp4")
    oracle.assert_same(read_checkpoint(tmp_path / "out"), quantized.quantize_gpt_oss(tensors)[0])
    assert quantization_config_of(tmp_path / "out")["quant_method"] == "mxfp4"
    assert_passes_whole(tmp_path / "out", tmp_path / "received")


@pytest.mark.parametrize("only", [None, "experts"])
@pytest.mark.parametrize("format", SCHEMES)
def test_config_check_and_export_agree(tmp_path, format, only):
    folder = save(tmp_path / "model", weights())
    export_checkpoint(CheckpointSource(folder), tmp_path / "out", format=format, only=only)
    written = json.loads((tmp_path / "out/config.json").read_text())
    assert written["quantization_config"] == quantization_config_of(folder, format=format, only=only)
    stored = CheckpointSource(tmp_path / "out").specs
    from_config = quantization_config_of(folder / "config.json", format=format, only=only)
    for raw in (written, TINY | {"quantization_config": from_config}):
        assert formats(describe(ModelConfig(raw)).specs) == formats(stored)
    assert all(".experts." in name for name in formats(stored)) == bool(only)
    bias_in_fp32 = 2 * 2  # which the table assumes, and these weights lack
    size = sum(tensor.nbytes for tensor in read_checkpoint(tmp_path / "out").values()) + bias_in_fp32
    assert verdict(TINY, format, only).bytes_received == verdict(written, None).bytes_received == [size]


@pytest.mark.parametrize(("format", "works_to"), [("mxfp8", 8), ("mxfp4", 8), ("nvfp4", 16), ("fp8-channel", 32)])
def test_check_knows_each_formats_blocks(format, works_to):
    """The experts are 768 wide, and only their down projections are cut along their blocks."""
    raw = SHAPES["qwen3-30b-a3b"] | {"num_hidden_layers": 1, "num_experts": 2}
    assert verdict(raw, format, trainer=f"etp={works_to}", rollout=f"tp={works_to}").exact
    for sizes in ({"trainer": f"etp={2 * works_to}"}, {"rollout": f"tp={2 * works_to}"}) if works_to < 32 else ():
        problems = verdict(raw, format, **sizes).problems
        assert [tensor.split(".")[-2] for tensor, _ in problems] == ["down_proj"] * 2
        assert f"inside a 1x{256 // works_to} block" in problems[0].reason and "would work" in problems[0].reason


def test_a_shape_that_does_not_fit_is_reported_and_left_unquantized():
    raw = SHAPES["small-dense"] | {"num_hidden_layers": 1, "intermediate_size": 3072 + 16}
    assert verdict(raw, "nvfp4").exact
    (problem,) = verdict(raw, "mxfp4").problems
    assert "down_proj" in problem.tensor and "multiples of 32" in problem.reason
    specs = [TensorSpec(spec.name, spec.shape, BF16) for spec in describe(ModelConfig(raw)).specs]
    assert quantization_config(specs, format="mxfp4")["exclude"] == ["model.layers.0.mlp.down_proj", "lm_head"]


def test_modelopts_list_does_not_catch_a_layer_whose_name_only_starts_alike():
    specs = [TensorSpec(f"mlp.{name}.weight", (64, 64), BF16) for name in ("gate", "gate_proj", "up_proj")]
    quantization = quantization_config(specs, format="nvfp4")
    assert quantization["ignore"] == ["mlp.gat[e]", "lm_head"]
    ignored = ModelConfig({"quantization_config": quantization}).ignored
    assert "mlp.gate" in ignored and "mlp.gate_proj" not in ignored


def test_a_quantized_source_keeps_its_formats_unless_told_otherwise():
    specs = [
        TensorSpec("layers.0.mlp.experts.0.down_proj.weight", (128, 128), NVFP4),
        TensorSpec("layers.0.self_attn.o_proj.weight", (128, 128), FP8),
        TensorSpec("layers.1.self_attn.o_proj.weight", (128, 128), BF16),
    ]
    layers = quantization_config(specs)["quantized_layers"]
    assert {name: each["quant_algo"] for name, each in layers.items()} == {
        "layers.0.mlp.experts": "W4A16_NVFP4",
        "layers.0.self_attn.o_proj": "FP8_PB_WO",
    }
    assert quantization_config(specs, format="mxfp8")["ignore"] == ["layers.1.self_attn.o_proj", "lm_head"]
    with pytest.raises(InputError, match="no routed experts"):
        quantization_config(specs[1:], only="experts")
    fused = [TensorSpec(f"mlp.{name}_proj.weight", (64, 64), each) for name, each in (("gate", NVFP4), ("up", MXFP4))]
    with pytest.raises(InputError, match=r"gate_proj is nvfp4 and mlp\.up_proj is mxfp4"):
        quantization_config(fused)


def test_a_config_that_names_no_layer_is_an_error(tmp_path):
    group = quantized.SPELLINGS["mxfp4"].config["config_groups"]["group_0"]

    def write(target):
        quantization = {"quant_method": "compressed-tensors", "config_groups": {"g": group | {"targets": [target]}}}
        (tmp_path / "config.json").write_text(json.dumps(TINY | {"quantization_config": quantization}))
        return ModelConfig.read(tmp_path)

    assert write("linear").format_of("mlp.down_proj", is_expert=False) == MXFP4
    misspelt = write("Lineer")
    for use in (lambda: quantization_config_of(tmp_path), lambda: verdict(misspelt.raw, None)):
        with pytest.raises(InputError, match="quantizes no layer"):
            use()


def test_the_flags(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MOE))

    def printed(*arguments):
        flags = [str(tmp_path), "--format", "nvfp4", "--only", "experts"]
        return json.loads(CliRunner().invoke(app, [*arguments, *flags], catch_exceptions=False).stdout)

    assert "model.layers.1.mlp.shared_experts.gate_up_proj" in printed("config")["ignore"]
    assert printed("check", "--json")["bytes_per_receiver"] == verdict(MOE, "nvfp4", "experts").bytes_received
