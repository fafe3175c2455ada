"""Models that transformers does not save as it loaded them. The oracle is a checkpoint in the published layout."""

import pytest
import torch

from fp8sync.adapters.checkpoint import export_checkpoint
from fp8sync.adapters.torch import ModuleSource
from tests.support import oracle
from tests.support.commands import read_checkpoint
from tests.support.stack import architectures
from tests.support.stack.modules import offered, saved

PUBLISHED = ["deepseek_v4", "kimi_linear", "hy_v4", "olmo_hybrid"]


def publish(folder, model_type):
    architectures.write(folder, model_type)
    return {name: tensor.clone() for name, tensor in saved(folder).items()}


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
