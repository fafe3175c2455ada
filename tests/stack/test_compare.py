"""Comparing formats. The oracles are an export, decoded by the tests and run by plain transformers, and vLLM."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from typer.testing import CliRunner

from fp8sync import CheckpointSource, InputError, ModuleSource, compare_formats, export_checkpoint
from fp8sync.adapters.compare.text import TEXT
from fp8sync.cli.main import app
from tests.support.stack import architectures, rl
from tests.support.stack.engines import InProcess
from tests.support.stack.exports import write_decoded
from tests.support.stack.modules import join_ranks
from tests.support.stack.processes import Ranks, alone

TOKENS = list(range(30, 70))
WORDS = " ".join(f"w{token}" for token in TOKENS)


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("moe")
    rl.write_model(folder, "qwen3_moe")
    return folder


def kl_between(exact, other):
    return float(torch.nn.functional.kl_div(other, exact, log_target=True, reduction="batchmean"))


@torch.no_grad()
def computed(folder):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model(torch.tensor([TOKENS])).logits[0].log_softmax(-1)


def assert_true_of_its_exports(original, cost, folder, format, **options):
    claims = [(cost.kl, cost.bytes, []), (cost.kl_with_ignore, cost.bytes_with_ignore, cost.ignore)]
    for number, (kl, size, ignore) in enumerate(claims):
        exported = folder / str(number)
        export_checkpoint(CheckpointSource(original), exported, format=format, ignore=ignore, **options)
        decoded, _ = write_decoded(original, exported, torch.float32)
        assert kl == pytest.approx(kl_between(computed(original), computed(decoded)), rel=0.01, abs=1e-7)
        stored = load_file(exported / "model.safetensors")
        assert size == pytest.approx(sum(tensor.nbytes for tensor in stored.values()), rel=1e-4)
    before, after = (load_file(each / "model.safetensors") for each in (original, folder / "0-decoded"))
    errors = {name: float((after[name] - each).norm() / each.float().norm()) for name, each in before.items()}
    assert cost.layers == pytest.approx({name: error for name, error in errors.items() if error}, rel=1e-4)
    share = sum(before[name].numel() for name in cost.layers) / sum(each.numel() for each in before.values())
    assert cost.quantized_share == pytest.approx(share)


@pytest.mark.parametrize("format", ["fp8-block", "fp8-tensor", "fp8-channel", "mxfp8", "nvfp4", "mxfp4"])
def test_the_figures_are_those_of_an_export(tmp_path, moe, format):
    found = compare_formats(moe, [format], text=WORDS)
    assert found.tokens == len(TOKENS) and found.formats[format].ignore
    assert_true_of_its_exports(moe, found.formats[format], tmp_path, format)


def test_stacked_and_transposed_experts(tmp_path, moe):
    architectures.write(tmp_path / "model", "gpt_oss")
    found = compare_formats(tmp_path / "model", ["mxfp4"], only="experts", text=WORDS, tokenizer=moe)
    assert_true_of_its_exports(tmp_path / "model", found.formats["mxfp4"], tmp_path, "mxfp4", only="experts")


def test_the_advice_finds_the_layer_that_an_outlier_ruins(tmp_path):
    """The outlier's input is always 0, so it changes only the scale. Its weight has the least relative error."""
    rl.write_model(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["model.layers.0.mlp.up_proj.weight"][::16] = 0
    tensors["model.layers.0.mlp.down_proj.weight"].mul_(16)[:, ::16] = 1000
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    cost = compare_formats(tmp_path, ["nvfp4"], text=WORDS).formats["nvfp4"]
    assert cost.ignore[0] == "model.layers.0.mlp.down_proj"
    assert cost.kl_with_ignore < cost.kl / 2


def _compare_sharded(folder):
    join_ranks()
    model = fully_shard(architectures.load(folder), mesh=init_device_mesh("cpu", (2,)))
    return compare_formats(ModuleSource(model), ["nvfp4"], text=WORDS, scratch=folder.parent / "scratch")


def test_all_ranks_of_a_live_source_get_what_its_checkpoint_gives(tmp_path, moe):
    shutil.copytree(moe, tmp_path / "model")
    (tmp_path / "scratch").mkdir()
    first, second = Ranks(2, _compare_sharded, tmp_path / "model").results()
    due = compare_formats(moe, ["nvfp4"], text=WORDS).formats["nvfp4"]
    assert first == second and first.formats["nvfp4"].kl == pytest.approx(due.kl, rel=1e-3)
    assert not any((tmp_path / "scratch").iterdir())


def command(*arguments):
    return CliRunner().invoke(app, ["compare", *map(str, arguments)], catch_exceptions=False).stdout


def test_the_command_reads_a_text_as_any_editor_saves_it(tmp_path, moe):
    lines, path = WORDS.replace(" w40 ", "\n"), tmp_path / "text.txt"
    results = []
    for encoding, ends in [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]:
        path.write_text(lines, encoding, newline=ends)
        results.append(json.loads(command(moe, "--format", "mxfp8", "--format", "bf16", "--text", path, "--json")))
    assert results[0] == results[1] == results[2]
    assert results[0]["formats"]["mxfp8"]["kl"] > results[0]["formats"]["bf16"]["kl"] == 0
    table = command(moe, "--format", "mxfp8", "--text", path)
    assert f"{results[0]['formats']['mxfp8']['kl']:.4f}" in table and "Activations are not modelled" in table
    assert f"--ignore {results[0]['formats']['mxfp8']['ignore'][0]}" in table
    path.write_text("caf\xe9", "latin-1")
    with pytest.raises(InputError, match="is not text in UTF-8"):
        command(moe, "--text", path)


def test_bad_input_is_named(tmp_path, moe):
    shutil.copytree(moe, tmp_path, dirs_exist_ok=True)
    tensors = load_file(moe / "model.safetensors")
    for options, reason in [
        ({"text": " \n"}, "the text is empty"),
        ({"formats": ["fp6"]}, "must be one of"),
        ({"ignore": ["nothing"]}, "matches no module"),
        ({"device": "nowhere"}, "cannot compute on nowhere"),
        ({"tokenizer": tmp_path / "none"}, "has no tokenizer"),
    ]:
        with pytest.raises(InputError, match=reason):
            compare_formats(tmp_path, **options)
    del tensors["model.norm.weight"]
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match=r"lacks model\.norm\.weight"):
        compare_formats(tmp_path)


def _served(folder, tokens):
    """vLLM's log-probabilities of every next token. It reports only a few, so they are taken from its head."""
    engine = InProcess(folder, all_formats=True, max_model_len=512, max_num_batched_tokens=512)
    states = []
    engine.llm.apply_model(
        lambda model: model.model.norm.register_forward_hook(lambda *call: states.append(call[-1][0]))
    )
    engine.generate(tokens, 1)
    (logits,) = engine.llm.apply_model(lambda model: model.compute_logits(torch.cat(states)[: len(tokens)]))
    return logits.float().log_softmax(-1).numpy()


@pytest.mark.exhaustive
def test_the_kl_of_a_real_model_is_vllms_and_the_advice_lowers_it(tmp_path):
    """In NVFP4, vLLM too leaves the activations unquantized. It downloads SmolLM2-135M-Instruct."""
    from huggingface_hub import snapshot_download
    from transformers import AutoTokenizer

    wanted = ["*.json", "*.txt", "model.safetensors"]
    folder = Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=wanted))
    tokens = AutoTokenizer.from_pretrained(folder)(TEXT)["input_ids"]
    cost = compare_formats(folder, ["nvfp4"]).formats["nvfp4"]
    for name, ignore in [("all", []), ("advised", cost.ignore)]:
        export_checkpoint(CheckpointSource(folder), tmp_path / name, format="nvfp4", ignore=ignore)
    exact, *others = (torch.tensor(alone(_served, each, tokens)) for each in (folder, *sorted(tmp_path.iterdir())))
    advised, whole = (kl_between(exact, other) for other in others)
    print(f"compare: {cost.kl:.4f}, {cost.kl_with_ignore:.4f}; vLLM: {whole:.4f}, {advised:.4f}")
    assert (cost.kl, cost.kl_with_ignore) == pytest.approx((whole, advised), rel=0.2)
    assert advised < 0.9 * whole


def test_a_vision_language_model_is_measured_by_its_text(tmp_path):
    from tests.support.stack import architectures, rl

    rl.write_model(tmp_path)  # for its tokenizer
    architectures.write(tmp_path, "gemma3")
    costs = compare_formats(tmp_path, ["fp8-block", "nvfp4"], text=" ".join(f"w{n}" for n in range(20, 60))).formats
    assert 0 < costs["fp8-block"].kl < costs["nvfp4"].kl
    assert costs["nvfp4"].layers and not any("vision" in name for name in costs["nvfp4"].layers)
