"""Starting without quantizing, and being told how much a format takes."""

import json

import pytest
import torch

import fp8sync as top
from fp8sync.bridge import Bridge
from tests.support import oracle
from tests.support.commands import fp8sync, read_checkpoint, write_checkpoint
from tests.support.stores import fetch

UP, NORM = "model.layers.0.mlp.up_proj.weight", "model.norm.weight"


def test_the_first_names_are_at_the_top():
    assert top.Bridge is Bridge and all(getattr(top, name) for name in top.__all__)
    assert not hasattr(top, "Nothing")


@pytest.mark.parametrize("held", ["fp8", "fp32"])
def test_an_export_and_a_store_in_bf16_hold_the_values_that_the_trainer_computes_with(tmp_path, held):
    masters = {UP: torch.randn(256, 128), NORM: torch.randn(128)}
    tensors = oracle.quantize_all(masters) if held == "fp8" else masters
    values = oracle.dequantize(tensors[UP], tensors[f"{UP}_scale_inv"]) if held == "fp8" else masters[UP]
    expected = {UP: values.bfloat16(), NORM: masters[NORM]}

    top.export_checkpoint(top.TensorSource(tensors), tmp_path / "out", format="bf16")
    oracle.assert_same(read_checkpoint(tmp_path / "out"), expected)
    assert "quantization_config" not in json.loads((tmp_path / "out/config.json").read_text())
    with Bridge(top.TensorSource(tensors), [top.Store(tmp_path / "store", format="bf16")]) as bridge:
        assert bridge.sync().metrics()["fp8sync/verified"] == 1
    oracle.assert_same(fetch(tmp_path / "store")[1], expected)


def test_bf16_takes_no_choice_of_layers():
    with pytest.raises(top.InputError, match="in bf16 nothing is"):
        top.engine_settings([], "bf16", only="experts")


def test_the_commands_say_how_little_of_a_model_with_odd_widths_is_quantized(tmp_path):
    shapes = {"mlp.gate_proj": (256, 192), "mlp.up_proj": (256, 192), "mlp.down_proj": (192, 256)}
    write_checkpoint(
        tmp_path / "in", {f"model.layers.0.{name}.weight": torch.ones(shape) for name, shape in shapes.items()}
    )
    (tmp_path / "in/config.json").write_text('{"model_type": "llama"}')
    for command in ["config"], ["export", "--out", tmp_path / "out"]:
        said = fp8sync(*command, tmp_path / "in").err
        assert "33% of the model's weights" in said and "gate_proj, up_proj" in said and "would take 100%" in said
    done = fp8sync("config", tmp_path / "in", "--format=bf16")
    assert done.json() == {} and "0% of" in done.err
