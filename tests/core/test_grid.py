"""Telling a checkpoint that has been through quantization from one that has not."""

import json

import pytest
import torch
from safetensors.torch import save_file

from fp8sync.adapters.checkpoint.grid import was_quantized
from tests.support import oracle


def _write(folder, weight, **config):
    (folder / "config.json").write_text(json.dumps(config))
    first = {"model.embed_tokens.weight": weight.clone(), "model.norm.weight": torch.ones(256)}
    save_file(first, folder / "model-1.safetensors")
    save_file({"model.layers.0.mlp.down_proj.weight": weight}, folder / "model-2.safetensors")


@pytest.fixture
def weight():
    return torch.randn(256, 256, generator=torch.Generator().manual_seed(0)).bfloat16()


def test_ordinary_weights_were_not_unless_the_config_says_so(tmp_path, weight):
    _write(tmp_path, weight)
    assert not was_quantized(tmp_path)
    _write(tmp_path, weight, quantization_config={"quant_method": "fp8"})
    assert was_quantized(tmp_path)


def test_weights_that_were_dequantized_and_saved_in_bf16_were(tmp_path, weight):
    data, scales = oracle.quantize(weight)
    _write(tmp_path, (data.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)).bfloat16())
    assert was_quantized(tmp_path)
