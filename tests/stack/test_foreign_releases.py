"""A chosen format holds in vLLM, whichever scheme the model's release is in and wherever its config says so."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from fp8sync.adapters.checkpoint import CheckpointSource, export_checkpoint
from fp8sync.adapters.serving.checkpoint_start import needs_conversion
from fp8sync.adapters.torch import ModuleSource
from fp8sync.adapters.vllm import engine_settings
from fp8sync.bridge import InputError
from tests.stack import zoo
from tests.support.stack import architectures
from tests.support.stack.processes import alone
from tests.support.stack.refusals import sync

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}
BLOCKWISE = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def _write_release(release, trained, quantization):
    """The trained model's config with that scheme, beside packed weights that fp8sync cannot read."""
    shutil.copytree(trained, release, ignore=shutil.ignore_patterns("*.safetensors*"))
    config = json.loads((release / "config.json").read_text())
    config.get("text_config", config)["quantization_config"] = quantization
    (release / "config.json").write_text(json.dumps(config))
    packed = {"model.layers.0.mlp.up_proj.qweight": torch.zeros(8, 8, dtype=torch.int32)}
    save_file(packed, release / "model.safetensors")


def _reference(folder):
    zoo.allow_on_cpu()
    return zoo.load_reference(folder)


def _conversions(folder, model_type, quantization, format):
    trained, release = folder / "trained", folder / "release"
    architectures.write(trained, model_type)
    _write_release(release, trained, quantization)
    reference = alone(_reference, trained)
    zoo.allow_on_cpu()
    engine = zoo.start_engine(release, {}, **engine_settings(release, format))
    report = sync(engine, CheckpointSource(trained))
    assert report.verified
    assert zoo.differences(zoo.model_of(engine), reference) == []
    return set(report.converted.values())


@pytest.mark.parametrize(
    ("model_type", "quantization", "format", "conversions"),
    [("qwen3", AWQ, "fp8-block", {"quantized"}), ("gemma3", BLOCKWISE, "bf16", set())],
)
def test_the_engine_holds_the_chosen_format(tmp_path, model_type, quantization, format, conversions):
    """Gemma 3 has its scheme in `text_config`."""
    assert alone(_conversions, tmp_path, model_type, quantization, format) == conversions


@pytest.mark.parametrize(
    ("config", "is_converted"),
    [
        ({}, False),
        ({"quantization_config": BLOCKWISE}, True),
        ({"text_config": {"quantization_config": BLOCKWISE}}, True),
        ({"text_config": {"quantization_config": AWQ}}, True),
    ],
)
def test_an_engine_in_bf16_does_not_load_a_quantized_release_as_it_is(tmp_path, config, is_converted):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert needs_conversion(tmp_path, None, is_quantized=False, respell=None) == is_converted


def _write_deepseek_v4(folder):
    from transformers import AutoConfig

    config = AutoConfig.for_model("deepseek_v4", architectures=["DeepseekV4ForCausalLM"]).to_dict()
    config |= {"quantization_config": BLOCKWISE, "expert_dtype": "fp4"}
    (folder / "config.json").write_text(json.dumps(config))


def test_a_format_is_needed_and_replaces_deepseek_v4s_fp4_experts(tmp_path):
    _write_deepseek_v4(tmp_path)
    with pytest.raises(InputError, match="MXFP4"):
        engine_settings(tmp_path)
    overrides = engine_settings(tmp_path, "fp8-block")["hf_overrides"]
    assert (overrides["expert_dtype"], overrides["quantization_config"]["weight_block_size"]) == ("fp8", [128, 128])


def test_deepseek_v4s_experts_are_fp8_for_a_live_model_and_in_its_export(tmp_path):
    architectures.write(tmp_path / "model", "deepseek_v4", expert_dtype="fp4")
    source = ModuleSource(architectures.load(tmp_path / "model"))
    assert engine_settings(source)["hf_overrides"]["expert_dtype"] == "fp8"
    export_checkpoint(source, tmp_path / "export")
    assert json.loads((tmp_path / "export/config.json").read_text())["expert_dtype"] == "fp8"
