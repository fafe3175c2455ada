"""Each format besides blockwise FP8 in a GPU engine with CUDA graphs, against a cold load of the same checkpoint."""

import importlib.util
import math

import pytest
from safetensors.torch import load_file

from fp8sync.adapters.checkpoint import CheckpointSource
from fp8sync.adapters.tensors import TensorSource
from fp8sync.adapters.vllm import VllmLLM, engine_settings
from fp8sync.bridge import Bridge, RefusedError
from tests.support.stack import architectures
from tests.support.stack.engines import InProcess, _load_cold, assert_same_ranks
from tests.support.stack.format_syncs import Versions, a_b_a, write_bf16
from tests.support.stack.marlin_shuffle import triton_equals_torch
from tests.support.stack.processes import GPU, Ranks, alone

DEVICE = "cuda" if GPU else "cpu"
MARLIN = {"linear_backend": "marlin", "moe_backend": "marlin"} if GPU else {}
# Each format has a dense layer and a layer of experts. Two share a model, whose last layer stays in BF16.
MIXED = {r"layers\.[01]\.": "nvfp4", r"layers\.[23]\.": "mxfp8"}
MODELS = {
    "nvfp4, mxfp8 and bf16": (MIXED, {"num_hidden_layers": 5, "mlp_only_layers": [0, 2, 4]}),
    "fp8-tensor": ("fp8-tensor", {}),
    "fp8-channel": ("fp8-channel", {}),
}
WITHOUT_LAYOUTS = "nvfp4, mxfp8 and bf16, through vLLM's post-processing"


def _sync_and_sleep(versions, colds, settings, knows_layouts=True):
    from fp8sync.adapters.vllm.worker import kernels

    if not knows_layouts:
        kernels.LINEAR_LAYOUTS.clear(), kernels.MARLIN_EXPERTS.clear()
    engine = versions.dummy_engine(enable_sleep_mode=GPU or None, **settings)
    reports = [a_b_a(engine, version, colds, DEVICE)[-1] for version in (versions.plain, versions.quantized)]
    weights = {name: tensor.to(DEVICE) for name, tensor in versions.plain("b").items()}
    with Bridge(TensorSource(weights), [VllmLLM(engine.llm)]) as bridge:
        if GPU:
            engine.llm.sleep(level=2)
            engine.llm.wake_up(tags=["weights"])
        bridge.sync()
        if GPU:
            engine.llm.wake_up(tags=["kv_cache"])
    bits, output = colds["b"]
    assert_same_ranks(engine.inspect("bits"), bits)
    assert engine.generate() == output
    from_bf16, from_checkpoints = reports
    assert from_checkpoints.exact and set(from_bf16.converted.values()) == {"quantized"}
    return reports


@pytest.fixture(scope="module")
def syncs(tmp_path_factory):
    """By model, the process that syncs it. On a GPU all the cold loads start together, and then all of these."""
    models = {
        name: Versions.of(tmp_path_factory.mktemp("model"), choice, **changes)
        for name, (choice, changes) in MODELS.items()
    }
    mixed = "nvfp4, mxfp8 and bf16"
    loads = {}
    for name, versions in models.items():
        changes = {"all_formats": True} | (MARLIN if name == mixed else {})  # which only an engine with syncs prefers
        loads[name] = {each: Ranks(1, _load_cold, versions.folder / each, changes, True) for each in "ab"}
    colds = {name: {each: ranks.results()[0] for each, ranks in loads[name].items()} for name in models}
    assert all(each["a"][1] != each["b"][1] for each in colds.values())
    running = {name: Ranks(1, _sync_and_sleep, models[name], colds[name], {}) for name in models}
    running[WITHOUT_LAYOUTS] = Ranks(1, _sync_and_sleep, models[mixed], colds[mixed], {}, False)
    yield running
    for ranks in running.values():
        ranks.processes[0].kill()


@pytest.mark.parametrize("model", [*MODELS, WITHOUT_LAYOUTS])
def test_syncs_from_a_dummy_start_equal_a_cold_load(syncs, model):
    """A, B and A from BF16, the same from the checkpoints, and B after sleep level 2: in bytes and output."""
    for report in syncs[model].results()[0]:
        notes = report.engines[0].notes
        print("MEASURED", model, report, notes)
        if model == WITHOUT_LAYOUTS:
            assert not report.verified and "own post-processing" in notes[0]
        else:
            assert report.verified


@pytest.mark.oldest_versions
@pytest.mark.parametrize("format", ["fp8-tensor", "fp8-channel", "mxfp8", "nvfp4", "mxfp4"])
def test_an_engine_as_fp8sync_starts_it_equals_a_cold_load_and_is_verified(tmp_path, format):
    """It gets no kernel flag, while the cold load is told to take Marlin. The spelling depends on vLLM's version."""
    kernels = {} if format.startswith("fp8") else MARLIN
    versions = Versions.as_started(tmp_path, format)
    for report in alone(_sync_and_sleep, versions, versions.cold_loads(**kernels), {}):
        assert (report.verified, report.left_out, report.engines[0].notes) == (True, [], ())


def _sync_odd_experts(folder, format, hidden, width):
    write_bf16(folder, hidden_size=hidden, moe_intermediate_size=width, attention_bias=False)
    engine = InProcess(folder, all_formats=True, **engine_settings(folder, format))
    weights = load_file(folder / "model.safetensors", DEVICE)
    with Bridge(TensorSource(weights), [VllmLLM(engine.llm)]) as bridge:
        report = bridge.sync()
    assert all(map(math.isfinite, engine.generate()[1]))
    return report.verified, any(".experts." in name for name in report.converted)


def test_experts_of_odd_sizes_are_served_with_no_kernel_flag(tmp_path):
    """Those that Marlin cannot tile stay in BF16."""
    are_quantized = {("nvfp4", 288, 128): False, ("mxfp4", 288, 128): False, ("nvfp4", 320, 96): True}
    running = [Ranks(1, _sync_odd_experts, tmp_path / f"{case[0]}-{case[1]}", *case) for case in are_quantized]
    assert [ranks.results()[0] for ranks in running] == [(True, each) for each in are_quantized.values()]


def _sync_replicated_layers(folder):
    architectures.write(folder, "minicpm3")
    engine = InProcess(folder, all_formats=True, **engine_settings(folder, "mxfp4"))
    with Bridge(CheckpointSource(folder), [VllmLLM(engine.llm)]) as bridge:
        report = bridge.sync()
    assert report.verified and report.converted["model.layers.0.self_attn.q_a_proj.weight"] == "quantized"
    assert all(map(math.isfinite, engine.generate()[1]))


def test_replicated_layers_are_served_in_mxfp4(tmp_path):
    alone(_sync_replicated_layers, tmp_path)


def _connect_is_refused(versions):
    weights = {name: tensor.to(DEVICE) for name, tensor in versions.plain("a").items()}
    engine = versions.dummy_engine(enforce_eager=True, linear_backend="humming")
    bridge = Bridge(TensorSource(weights), [VllmLLM(engine.llm)])
    with pytest.raises(RefusedError, match=r"HummingMxFp4.*--linear-backend marlin --moe-backend marlin"):
        bridge.connect()


@pytest.mark.skipif(not importlib.util.find_spec("humming"), reason="needs vLLM's Humming kernels")
def test_mxfp4_on_humming_whose_shapes_depend_on_the_weights_is_refused(tmp_path):
    alone(_connect_is_refused, Versions.of(tmp_path, "mxfp4"))


def test_marlins_shuffle_and_its_comparison_equal_torch():
    alone(triton_equals_torch, "cuda")
