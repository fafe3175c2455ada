"""Stock vLLM loads each export, and computes what transformers computes with the oracle's decoding of it."""

import functools
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from fp8sync.adapters.checkpoint import CheckpointSource, export_checkpoint
from fp8sync.adapters.tensors import TensorSource
from fp8sync.adapters.torch import ModuleSource
from fp8sync.adapters.vllm import VllmLLM, engine_settings
from fp8sync.bridge import Bridge
from tests.stack import zoo
from tests.support import oracle_formats
from tests.support.commands import fp8sync
from tests.support.stack import architectures, cpu_formats, cpu_vllm, engines, gpu_only, processes, tiny
from tests.support.stack.exports import write_decoded

PROMPT = list(range(3, 11))
exhaustive = pytest.mark.exhaustive


def _generate(engine):
    """vLLM's tokens, and for each the log-probabilities of the likeliest ones."""
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=12, logprobs=20, detokenize=False, ignore_eos=True)
    (result,) = engine.llm.generate({"prompt_token_ids": PROMPT}, sampling, use_tqdm=False)
    return list(result.outputs[0].token_ids), result.outputs[0].logprobs


def _gap(tokens, steps, folder):
    """From transformers' log-probabilities. It is the median, since rounding can tip a router for a few tokens."""
    with torch.no_grad():
        logits = architectures.load(folder)(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 : -1]
    pairs = zip(steps, logits.float().log_softmax(-1), strict=True)
    return float(
        torch.tensor([abs(step[token].logprob - row[token]) for step, row in pairs for token in step]).median()
    )


def _compare(original, exported, start):
    cpu_formats.install()
    gpu_only.install()
    decoded, formats = write_decoded(original, exported)
    served = _generate(start(exported))
    return formats, _gap(*served, decoded), _gap(*served, original)


def assert_served_as_decoded(original, exported, formats, start=engines.InProcess):
    """`start(exported)` returns the engine."""
    found, to_decoded, to_original = processes.alone(_compare, original, exported, start)
    print(f"{formats}: {to_decoded:.4f} from the decoded weights, {to_original:.4f} from the original ones")
    assert found == formats
    if any(format.startswith("fp8") for format in formats):  # vLLM also rounds their activations to FP8
        assert to_decoded < min(0.1, to_original)
    else:
        assert to_decoded < min(0.02, to_original / 2)


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    """A dense layer, and one with routed and shared experts and a biased router."""
    folder = tmp_path_factory.mktemp("glm")
    tensors = tiny.write(folder, "glm4_moe", hidden_size=256)
    louder = {name: tensor * 4 for name, tensor in tensors.items() if ".experts." in name}  # or they would hardly count
    save_file(tensors | louder, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("nvfp4", {}),
        ("mxfp4", {"ignore": ["model.layers.0.*q_proj", "shared_experts.up_proj"]}),
        *(pytest.param(format, {}, marks=exhaustive) for format in ("mxfp8", "fp8-tensor", "fp8-channel", "mxfp4")),
        *(pytest.param(format, {"only": "experts"}, marks=exhaustive) for format in oracle_formats.NAMES),
    ],
)
def test_an_export_is_served_as_its_decoded_weights(tmp_path, glm, format, options):
    export_checkpoint(CheckpointSource(glm), tmp_path / "out", format=format, **options)
    assert_served_as_decoded(glm, tmp_path / "out", {format})


two_formats = pytest.mark.parametrize(
    ("experts", "others"),
    [
        ("nvfp4", "mxfp8"),
        ("nvfp4", "fp8-block"),
        ("nvfp4", "fp8-channel"),
        ("mxfp4", "fp8-tensor"),
        ("fp8-block", "mxfp8"),
    ],
)


def _export_in_two_formats(folder, original, experts, others):
    tensors = {}
    for format in (experts, others):
        export_checkpoint(CheckpointSource(original), folder / format, format=format)
        stored = load_file(folder / format / "model.safetensors")
        tensors |= {name: each for name, each in stored.items() if (".experts." in name) == (format == experts)}
    export_checkpoint(TensorSource(tensors), folder / "out", base=original)
    return folder / "out"


@exhaustive
@two_formats
def test_a_trainer_with_two_formats_keeps_both(tmp_path, glm, experts, others):
    assert_served_as_decoded(glm, _export_in_two_formats(tmp_path, glm, experts, others), {experts, others})


def _synced(original, exported):
    source = TensorSource(load_file(exported / "model.safetensors"))
    engine = engines.InProcess(original, engine_settings(source)["hf_overrides"]["quantization_config"])
    with Bridge(source, [VllmLLM(engine.llm)]) as bridge:
        assert set(bridge.sync().converted.values()) <= {"cast", "tensor scale inverted"}
    return engine


@exhaustive
@pytest.mark.oldest_versions
@two_formats
def test_a_sync_of_two_formats_is_served_as_its_decoded_weights(tmp_path, glm, experts, others):
    exported = _export_in_two_formats(tmp_path, glm, experts, others)
    assert_served_as_decoded(glm, exported, {experts, others}, functools.partial(_synced, glm))


@exhaustive
def test_only_the_experts_of_a_qwen3_moe_that_has_a_dense_layer(tmp_path):
    """vLLM 0.35 does not find that layer's `gate_up_proj` by its parts, and would load BF16 as FP8."""
    tiny.write(tmp_path / "model", "qwen3_moe", mlp_only_layers=[0])
    export_checkpoint(CheckpointSource(tmp_path / "model"), tmp_path / "out", format="fp8-block", only="experts")
    _, to_decoded, _ = processes.alone(_compare, tmp_path / "model", tmp_path / "out", engines.InProcess)
    assert to_decoded < 0.02


@exhaustive
def test_mxfp4_experts_whose_hidden_size_vllm_would_pad_in_quarks_spelling(tmp_path):
    tiny.write(tmp_path / "model", "qwen3_moe", hidden_size=384)
    export_checkpoint(CheckpointSource(tmp_path / "model"), tmp_path / "out", format="mxfp4")
    assert_served_as_decoded(tmp_path / "model", tmp_path / "out", {"mxfp4"})


@exhaustive
@pytest.mark.parametrize(
    ("model_type", "format"),
    [
        ("gpt_oss", "mxfp4"),
        ("mixtral", "fp8-channel"),
        ("qwen3_vl_moe", "nvfp4"),
        ("qwen3_vl_moe", "fp8-channel"),
        ("qwen3_vl_moe", "mxfp4"),
        ("phi3", "nvfp4"),
        ("phi3", "fp8-tensor"),
    ],
)
def test_other_families(tmp_path, model_type, format):
    # For text, plain rotary positions are the same as those in sections, which need a compiled operator.
    plain = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}} if "_vl_" in model_type else {}
    architectures.write(tmp_path / "model", model_type, **plain)
    export_checkpoint(CheckpointSource(tmp_path / "model"), tmp_path / "out", format=format)
    assert_served_as_decoded(tmp_path / "model", tmp_path / "out", {format})


def _load_by_hub_id(cache):
    """A tied model with a tokenizer, in a hub cache that is made here."""
    import huggingface_hub.constants
    import tokenizers
    import transformers

    huggingface_hub.constants.HF_HUB_CACHE = str(cache)
    huggingface_hub.constants.HF_HUB_OFFLINE = True
    repository = cache / "models--owner--tiny"
    snapshot = repository / "snapshots" / ("a" * 40)
    tiny.write(snapshot, "qwen3", tie_word_embeddings=True)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(1000)}, unk_token="w0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template="{{ messages }}")
    tokenizer.save_pretrained(snapshot)
    with (snapshot / "demo.mp4").open("wb") as video:
        video.truncate(300 << 20)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(snapshot.name)
    return transformers.AutoModelForCausalLM.from_pretrained("owner/tiny", cache_dir=cache), tokenizer, snapshot


def _export_a_changed_model_and_load_it(folder):
    import peft

    model, tokenizer, snapshot = _load_by_hub_id(folder / "hub")
    export_checkpoint(ModuleSource(model), folder / "as-loaded")
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        assert (folder / "as-loaded" / name).read_bytes() == (snapshot / name).read_bytes()
    assert json.loads((folder / "as-loaded/config.json").read_text())["tie_word_embeddings"] is True

    tokenizer.add_tokens(["<stop>"])
    model.resize_token_embeddings(1008, mean_resizing=False)
    model.config.rms_norm_eps = 0.25
    model.generation_config.eos_token_id = 1000
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]))
    head = model.get_output_embeddings().modules_to_save["default"].weight.data.mul_(-2)
    source = ModuleSource(model)
    assert json.loads(source.files()["config.json"])["tie_word_embeddings"] is False
    export_checkpoint(source, folder / "out", base="owner/tiny", tokenizer=tokenizer)

    if not processes.GPU:
        cpu_vllm.skip_forward_passes()
    engine = engines.InProcess(folder / "out", skip_tokenizer_init=False)
    llm, served = engine.llm, zoo.model_of(engine)
    assert torch.equal(served.lm_head.weight[:1008].cpu(), head)
    assert torch.equal(served.model.embed_tokens.weight[:1008].cpu(), model.get_input_embeddings().weight)
    assert served.model.norm.variance_epsilon == 0.25
    assert llm.get_tokenizer().encode("<stop>") == [1000]
    assert llm.llm_engine.model_config.try_get_generation_config()["eos_token_id"] == 1000


@pytest.mark.oldest_versions
def test_vllm_loads_a_hub_model_that_gained_tokens_and_a_head_of_its_own(tmp_path):
    processes.alone(_export_a_changed_model_and_load_it, tmp_path)


def test_the_command_merges_a_saved_adapter_into_its_base(tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    tiny.write(tmp_path / "base", "qwen3")
    tiny.write(tmp_path / "shallow", "qwen3", num_hidden_layers=1)
    lora = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), lora)
    model.save_pretrained(tmp_path / "adapter")
    fp8sync("export", tmp_path / "adapter", "--out", tmp_path / "out", "--format", "bf16")
    exported = load_file(tmp_path / "out/model.safetensors")
    merged = model.merge_and_unload().state_dict()
    assert exported.keys() == merged.keys()
    for name, tensor in merged.items():
        torch.testing.assert_close(exported[name], tensor, atol=2e-3, rtol=2e-2)
    refusal = fp8sync(
        "export", tmp_path / "adapter", "--out", tmp_path / "no", "--base", tmp_path / "shallow", status=2
    )
    assert "right base" in refusal.err and not (tmp_path / "no").exists()
