"""The config and the tokenizer of an export are those of the trainer."""

import json
import os
from unittest import mock

import pytest
import torch

from fp8sync.adapters.checkpoint import CheckpointSource, export_checkpoint
from fp8sync.adapters.tensors import TensorSource
from fp8sync.bridge import InputError, SyncError
from tests.support.commands import read_checkpoint, write_checkpoint

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
LAYER = "model.layers.0.mlp.down_proj.weight"
CONFIG = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "vocab_size": 16}
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 1}


def model(tokens=16):
    generator = torch.Generator().manual_seed(tokens)
    shapes = {EMBEDDING: (tokens, 128), HEAD: (tokens, 128), LAYER: (128, 256)}
    return {name: torch.randn(shape, generator=generator).bfloat16() for name, shape in shapes.items()}


def headless(tokens=16):
    return {name: tensor for name, tensor in model(tokens).items() if name != HEAD}


def trainer(tensors, config, files=()):
    return TensorSource(tensors, files={"config.json": json.dumps(config).encode(), **dict(files)})


def base_of(folder, tensors, config):
    write_checkpoint(folder, tensors)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def exported_config(source, folder, **options):
    export_checkpoint(source, folder, **options)
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    return config


def test_the_base_gives_its_mtp_layer_and_none_of_its_other_settings(tmp_path):
    mtp = {"model.layers.1.enorm.weight": torch.ones(128)}
    copies = {f"model.layers.1.{name}.weight": torch.ones(16, 128) for name in ("embed_tokens", "shared_head.head")}
    old = CONFIG | {"rope_scaling": {"rope_type": "yarn"}, "num_nextn_predict_layers": 1}
    base = base_of(tmp_path / "base", model() | mtp | copies, old)
    new = CONFIG | {"vocab_size": 24, "rope_parameters": {"rope_theta": 1e6}, "tie_word_embeddings": False}
    config = exported_config(trainer(model(24), new), tmp_path / "out", base=base)
    assert config == new | {"num_nextn_predict_layers": 1}
    assert read_checkpoint(tmp_path / "out").keys() == {*model(), *mtp, f"{LAYER}_scale_inv"}


def test_a_trainer_with_no_config_gets_the_bases_with_its_own_vocabulary(tmp_path):
    old = CONFIG | {"tie_word_embeddings": False}
    base = base_of(tmp_path / "base", model(), old)
    assert exported_config(TensorSource(model(24)), tmp_path / "out", base=base) == old | {"vocab_size": 24}
    with pytest.raises(InputError, match=r"24 tokens and no head, and the base's lm_head\.weight has 16"):
        export_checkpoint(TensorSource(headless(24)), tmp_path / "other", base=base)


def test_the_text_half_goes_into_the_config_of_a_vision_language_base(tmp_path):
    whole = {"model_type": "vl", "architectures": ["VL"], "vision_config": {"depth": 1}}
    text = {"model_type": "vl_text", "rope_theta": 1e4, "tie_word_embeddings": True}
    tower = {"model.visual.norm.weight": torch.ones(8)}
    base = base_of(tmp_path / "base", model() | tower, whole | {"text_config": text})
    trained = text | {"rope_theta": 1e6}
    config = exported_config(trainer(headless(), trained | {"architectures": ["Text"]}), tmp_path / "out", base=base)
    assert config == whole | {"text_config": trained}
    assert read_checkpoint(tmp_path / "out").keys() == {*headless(), *tower, f"{LAYER}_scale_inv"}


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("is_trained", [False, True])
def test_a_head_stays_tied_only_while_it_equals_the_embedding(tmp_path, is_trained, nested):
    tensors = model()
    tensors[HEAD] = tensors[EMBEDDING].clone()
    tensors[HEAD][-1, -1] += is_trained
    tied = CONFIG | {"tie_word_embeddings": True}
    source = trainer(tensors, tied | {"text_config": tied} if nested else tied)
    config = exported_config(source, tmp_path / "out", shard_bytes=5000)
    for level in (config, config.get("text_config", config)):
        assert level["tie_word_embeddings"] is not is_trained


def test_a_family_that_vllm_always_ties_cannot_have_a_head_of_its_own(tmp_path):
    gemma = {"model_type": "gemma2", "tie_word_embeddings": False}
    with pytest.raises(InputError, match=r"lm_head\.weight differs .* always ties the two in gemma2"):
        export_checkpoint(trainer(model(), gemma), tmp_path / "out")
    assert not os.listdir(tmp_path)
    equal = model() | {HEAD: model()[EMBEDDING]}
    assert exported_config(trainer(equal, gemma), tmp_path / "out")["tie_word_embeddings"] is True


@pytest.mark.parametrize(
    ("tensors", "changes", "match"),
    [
        (headless(), {}, "tie_word_embeddings is false, and there is no head"),
        (model(), {"intermediate_size": 512}, r"down_proj\.weight has the shape \[128, 256\], and the config gives"),
        (model(), {"hidden_size": "128"}, "hidden_size must be a whole number from 0 up, not '128'"),
        (model(), {"tie_word_embeddings": "false"}, "tie_word_embeddings must be true or false, not 'false'"),
        (model(), {"num_hidden_layers": 2}, "there are 1 layers, up to number 0, and num_hidden_layers is 2"),
    ],
)
def test_a_config_that_contradicts_the_weights_is_refused(tmp_path, tensors, changes, match):
    config = CONFIG | SIZES | {"tie_word_embeddings": False} | changes
    with pytest.raises(InputError, match=match):
        export_checkpoint(trainer(tensors, config), tmp_path / "out")


def test_the_trainers_tokenizer_replaces_the_bases_whole_and_a_given_one_replaces_both(tmp_path):
    base = base_of(tmp_path / "base", model(), CONFIG)
    for name in ("added_tokens.json", "chat_template.jinja", "preprocessor_config.json"):
        (base / name).write_text("base")
    own = {"tokenizer.json": b"own", "additional_chat_templates/tools.jinja": b"own"}
    export_checkpoint(trainer(model(), CONFIG, own), tmp_path / "own", base=base)
    files = dict(CheckpointSource(tmp_path / "own").files())
    del files["config.json"]
    assert files == own | {"preprocessor_config.json": b"base"}

    given = write_checkpoint(tmp_path / "given", model())
    config = exported_config(trainer(model(), CONFIG, own), tmp_path / "out", tokenizer=given)
    assert config["model_type"] == "qwen3"
    assert sorted(os.listdir(tmp_path / "out")) == ["config.json", "model.safetensors", "tokenizer.json"]
    assert (tmp_path / "out/tokenizer.json").read_text() == '{"from": "given"}'
    for wrong, match in ((tmp_path, "not a folder that holds a tokenizer"), (7, "not int")):
        with pytest.raises(InputError, match=match):
            export_checkpoint(TensorSource(model()), tmp_path / "other", tokenizer=wrong)


def test_the_config_of_a_checkpoint_does_not_name_its_old_weights_file(tmp_path):
    folder = base_of(tmp_path / "model", headless(), CONFIG | {"transformers_weights": "chosen.safetensors"})
    (folder / "model.safetensors").rename(folder / "chosen.safetensors")
    assert exported_config(CheckpointSource(folder), tmp_path / "out") == CONFIG


@pytest.mark.parametrize(
    ("name", "files", "match"),
    [
        ("n" * 2000, {}, "2,000 characters in a name; the limit is 1,024"),
        (LAYER.rjust(1024, "n"), {}, "1,034 characters in a name"),  # that of its scales
        ("norm", {f"{number}.txt": b"" for number in range(256)}, "257 files; the limit is 256"),
        ("norm", {"n" * 2000: b""}, "not a name that a file beside the weights may have"),
        ("norm", {"config.json": b"{"}, "config.json is not valid JSON"),
    ],
    ids=["tensor", "scales", "files", "file", "config"],
)
def test_an_export_keeps_the_limits_of_a_sync(tmp_path, name, files, match):
    with pytest.raises(SyncError, match=match):
        export_checkpoint(TensorSource(model() | {name: torch.ones(128, 128)}, files=files), tmp_path / "out")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it_is_written_as_transformers_reads_it(tmp_path, encoding):
    config = CONFIG | SIZES | {"tie_word_embeddings": False, "note": "café"}
    folder = write_checkpoint(tmp_path / "model", model())
    text = json.dumps(config | {"hidden_size": 128.0}, indent=2, ensure_ascii=False)
    (folder / "config.json").write_text(text, encoding, newline="\r\n")
    assert json.dumps(exported_config(CheckpointSource(folder), tmp_path / "out")) == json.dumps(config)


def test_a_step_during_an_export_leaves_nothing_behind(tmp_path):
    tensors = model()
    write = os.pwrite

    def write_and_step(*arguments):
        tensors[HEAD].add_(1)
        return write(*arguments)

    with mock.patch("os.pwrite", write_and_step), pytest.raises(InputError, match="weights changed"):
        export_checkpoint(TensorSource(tensors), tmp_path / "out")
    assert not os.listdir(tmp_path)


def test_parameters_that_are_named_like_activation_scales_are_kept(tmp_path):
    kept = {"model.altup.correct_output_scale": torch.ones(1), "model.mixer.output_scale": torch.rand(128)}
    calibrated = {"model.layers.0.mlp.down_proj.output_scale": torch.ones(())}
    calibrated["model.layers.0.mlp.down_proj.input_scale"] = torch.ones(2)  # as for fused parts
    export_checkpoint(trainer(model() | kept | calibrated, CONFIG), tmp_path / "out")
    assert read_checkpoint(tmp_path / "out").keys() & (kept | calibrated).keys() == kept.keys()
