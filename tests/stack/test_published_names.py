"""Models that transformers does not save as it loaded them. The oracle is a checkpoint in the published layout."""

import re

import pytest
import torch
from safetensors.torch import save_file

from fp8sync.adapters.checkpoint import export_checkpoint
from fp8sync.adapters.torch import ModuleSource
from tests.support import oracle
from tests.support.commands import read_checkpoint
from tests.support.stack import architectures
from tests.support.stack.modules import offered, saved

# By model type: changes to the tiny config, and what leads from the names that transformers saves to the published.
PUBLISHED = {
    "deepseek_v4": (
        {"head_dim": 512, "num_key_value_heads": 1, "o_groups": 2, "o_lora_rank": 128},
        {r"^model\.": "", "^embed_tokens": "embed", r"^hc_head\.hc": "hc_head", r"\.attn\.norm\.": ".attn.kv_norm."},
    ),
    "kimi_linear": ({}, {r"(?<=layers\.0\.)block_sparse_moe": "mlp"}),
    "hy_v4": (
        {},
        {
            r"hc_pre\.(?=hc_head\.)": "",
            r"hc_pre\.(hc_attn_layer|hc_mlp_layer)": r"\1.hc_pre",
            r"(?<!self_attn\.)linear_gate": "gate_proj",
        },
    ),
    "olmo_hybrid": (
        {"num_key_value_heads": 4, "linear_num_key_heads": 4},
        {r"(?<=\.)attention_layer_norm": "input_layernorm", "feedforward_layer_norm": "post_attention_layernorm"},
    ),
}


def publish(folder, model_type):
    changes, renamings = PUBLISHED[model_type]
    config = architectures.write(folder, model_type, **changes).config
    tensors = {}
    for name, tensor in saved(folder).items():
        for pattern, replacement in renamings.items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = tensor
    if model_type == "olmo_hybrid":  # transformers saves three equal parts
        keys = config.linear_num_key_heads * config.linear_key_head_dim
        names = [f"model.layers.0.linear_attn.{part}_conv1d.weight" for part in "qkv"]
        tensors.update(
            zip(names, torch.cat([tensors[name] for name in names]).tensor_split([keys, 2 * keys]), strict=True)
        )
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return tensors


def assert_published(tensors, published):
    """Loading may widen a tensor to FP32."""
    assert tensors.keys() == published.keys()
    oracle.assert_same({name: tensor.to(published[name].dtype) for name, tensor in tensors.items()}, published)


@pytest.mark.newest_vllm
@pytest.mark.parametrize("model_type", PUBLISHED)
def test_a_model_is_offered_as_it_was_loaded(tmp_path, model_type):
    published = publish(tmp_path, model_type)
    model = architectures.load(tmp_path)
    assert_published(offered(model), published)
    (tmp_path / "model.safetensors").unlink()
    model.add_module("score", torch.nn.Linear(4, 1, bias=False))
    assert offered(model).keys() - published.keys() == {"score.weight"}


def test_an_export_has_those_names_and_so_has_a_model_from_the_hubs_cache(tmp_path, monkeypatch):
    from huggingface_hub import constants

    repository, commit = tmp_path / "models--owner--name", "c" * 40
    snapshot = repository / "snapshots" / commit
    published = publish(snapshot, "olmo_hybrid")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    model = architectures.load(snapshot)
    model.config.name_or_path = "owner/name"
    assert_published(offered(model), published)
    export_checkpoint(ModuleSource(architectures.load(snapshot)), tmp_path / "exported")
    exported = read_checkpoint(tmp_path / "exported")
    shapes = {name: tensor.shape for name, tensor in exported.items() if not name.endswith("_scale_inv")}
    assert shapes == {name: tensor.shape for name, tensor in published.items()}
