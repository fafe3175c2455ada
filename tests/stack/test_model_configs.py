"""An engine computes what its configs say, or the sync is refused: rope, ignore lists, and experts of odd shapes."""

import json
from unittest import mock

import pytest
import torch

from fp8sync.adapters.checkpoint import CheckpointSource
from fp8sync.adapters.vllm import engine_settings
from fp8sync.bridge import RefusedError
from tests.stack import zoo
from tests.support.stack import architectures, tiny
from tests.support.stack.format_syncs import TP2, Versions, a_b_a, rarely, write_bf16
from tests.support.stack.processes import alone
from tests.support.stack.refusals import assert_refused, sync

PLAIN = {"rope_type": "default", "rope_theta": 1e4}
YARN = PLAIN | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
DYNAMIC = PLAIN | {"rope_type": "dynamic", "factor": 2.0}
LONGER = {"max_position_embeddings": 2048}
# The trainer's changes, the engine's hf_overrides, and the key for which the two are refused.
CONFIGS = [
    ({"rope_parameters": YARN}, {}, "rope_type"),
    ({}, {"rope_parameters": YARN}, "rope_type"),
    ({}, {"rope_scaling": YARN}, "rope_type"),
    ({"rope_parameters": YARN | {"factor": 2.0}}, {"rope_parameters": YARN}, "factor"),
    ({"rope_parameters": YARN | {"beta_fast": 8}}, {"rope_parameters": YARN}, "beta_fast"),
    ({"rope_parameters": YARN | {"original_max_position_embeddings": 64}}, {"rope_parameters": YARN}, "original_max"),
    ({"rope_parameters": DYNAMIC} | LONGER, {"rope_parameters": DYNAMIC}, "max_position_embeddings"),
    ({"original_max_position_embeddings": 64}, {}, "original_max"),
    ({"final_logit_softcapping": 30.0}, {}, "softcapping"),
    ({"output_multiplier_scale": 0.5}, {}, "output_multiplier_scale"),
    ({}, {"use_index_cache": True}, "use_index_cache"),
    ({"rope_parameters": YARN | {"type": "yarn"}}, {"rope_parameters": YARN}, None),
    ({"rope_parameters": YARN} | LONGER, {"rope_parameters": YARN}, None),
    ({"output_router_logits": True, "trained_by": "someone"}, {"head_dtype": "float32"}, None),
]


def _compare_configs(folder):
    from vllm.config import ModelConfig

    from fp8sync.adapters.vllm.worker.sink import config_of

    tiny.write(folder, "qwen3", rope_parameters=PLAIN)
    base = json.loads((folder / "config.json").read_text())
    for changes, overrides, key in CONFIGS:
        overrides = json.loads(json.dumps(overrides))  # vLLM edits them
        engine = config_of(ModelConfig(str(folder), skip_tokenizer_init=True, hf_overrides=overrides))
        trainer = json.dumps(base | changes).encode()
        if key is None:
            engine.compare(trainer, ())
            continue
        with pytest.raises(RefusedError, match=key):
            engine.compare(trainer, ())
        assert engine.compare(trainer, [*changes, *overrides])


@pytest.mark.oldest_versions
def test_configs_that_compute_differently_are_refused_unless_accepted(tmp_path):
    alone(_compare_configs, tmp_path)


def _start(folder, *arguments, **keywords):
    zoo.allow_on_cpu()
    quantization = engine_settings(folder, *arguments, **keywords)["hf_overrides"]["quantization_config"]
    return zoo.start_engine(folder, quantization, all_formats=True)


def _with_a_layer_ignored(folder, model_type, format):
    architectures.write(folder, model_type)
    engine = _start(folder, format, ignore=["model.layers.0"])
    if model_type == "minicpm3":
        assert_refused(engine, CheckpointSource(folder), "quantizes model.layers.0.self_attn.q_a_proj, though")
        return
    converted = sync(engine, CheckpointSource(folder)).converted
    assert {name.split(".")[2] for name, how in converted.items() if how == "quantized"} == {"1"}


@pytest.mark.parametrize(
    ("model_type", "format"),
    [("falcon_h1", None), ("minicpm3", "mxfp4"), rarely("falcon_h1", "nvfp4"), rarely("minicpm3", None)],
)
def test_an_ignored_layer_stays_unquantized_or_is_refused(tmp_path, model_type, format):
    """vLLM has its own names for Falcon-H1's layers, and none for one of MiniCPM3's, which is also replicated."""
    alone(_with_a_layer_ignored, tmp_path, model_type, format)


def _experts_are_quantized(folder, format):
    """Syncs the checkpoint, and holds the engine against what vLLM's own loader makes of it."""
    reference = alone(_reference, folder)
    engine = _start(folder, format)
    converted = sync(engine, CheckpointSource(folder)).converted
    assert "quantized" in converted.values()
    assert zoo.decoded_differences(zoo.model_of(engine), reference) == []
    return engine, any(".experts." in name and how == "quantized" for name, how in converted.items())


def _reference(folder):
    zoo.allow_on_cpu()
    return zoo.load_reference(folder)


def _ungated(folder, format):
    sizes = {"mamba_num_heads": 8, "mamba_head_dim": 64, "n_groups": 1}
    architectures.write(folder, "nemotron_h", layers_block_type=["mamba", "attention", "moe"], **sizes)
    _, are_quantized = _experts_are_quantized(folder, format)
    assert are_quantized == (format != "mxfp4")


@pytest.mark.oldest_versions
@pytest.mark.parametrize("format", ["fp8-block", *map(rarely, ("fp8-tensor", "mxfp8", "nvfp4", "mxfp4"))])
def test_experts_without_a_gate_are_synced(tmp_path, format):
    alone(_ungated, tmp_path, format)


def _odd_experts(folder, format, hidden, width):
    write_bf16(folder, hidden_size=hidden, moe_intermediate_size=width, attention_bias=False)
    engine, are_quantized = _experts_are_quantized(folder, format)
    assert torch.tensor(engine.generate()[1]).isfinite().all()
    return are_quantized


@pytest.mark.parametrize(
    ("format", "hidden", "width", "are_quantized"),
    [
        ("nvfp4", 288, 128, False),
        rarely("mxfp4", 288, 128, False),
        rarely("mxfp8", 288, 128, False),
        rarely("nvfp4", 320, 96, True),
        rarely("mxfp8", 320, 96, True),
        rarely("mxfp4", 384, 128, True),
    ],
)
def test_experts_that_marlin_cannot_tile_stay_unquantized(tmp_path, format, hidden, width, are_quantized):
    assert alone(_odd_experts, tmp_path, format, hidden, width) == are_quantized


def _with_bare_biases(versions, colds, sizes):
    from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4

    replace = marlin_utils_fp4.replace_parameter

    def forgetting_the_loader(layer, name, *arguments, **keywords):
        replace(layer, name, *arguments, **keywords)
        if name == "bias":
            vars(layer.bias).clear()

    marlin_utils_fp4.replace_parameter = forgetting_the_loader
    assert a_b_a(versions.dummy_engine(**sizes), versions.plain, colds)[-1].verified


@pytest.mark.parametrize("sizes", [{}, rarely(TP2)])
def test_a_bias_that_marlin_strips_of_its_loader_is_synced(tmp_path, sizes):
    """As in vLLM 0.27 to 0.30."""
    versions = Versions.of(tmp_path, "nvfp4")
    alone(_with_bare_biases, versions, versions.cold_loads(generate=False, **sizes), sizes)


def _first_choices_on_hopper(folder):
    """Whether Marlin leads vLLM's lists for linear layers and for MXFP4 experts: with syncs, and then without."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.layers.fused_moe.oracle import mxfp4
    from vllm.model_executor.layers.quantization.utils.humming import priority
    from vllm.platforms import PlatformEnum

    write_bf16(folder)
    config = _start(folder, "mxfp4").llm.llm_engine.vllm_config
    priority._HUMMING_PREFERRED_CAPABILITIES = {90, None}  # a CPU has no capability
    backends = mxfp4.Mxfp4MoeBackend
    on_hopper = {backends.MARLIN, backends.HUMMING, backends.FLASHINFER_CUTLASS_MXFP4_BF16}
    choices = []
    for transfer in (config.weight_transfer_config, None):
        with mock.patch.object(config, "weight_transfer_config", transfer), set_current_vllm_config(config):
            kernels = linear.prioritize_humming(linear._POSSIBLE_MXFP4_KERNELS[PlatformEnum.CUDA])
            kernel = next(each.__name__ for each in kernels if each.__name__.startswith(("Marlin", "Humming")))
            backend = next(each.name for each in mxfp4._get_priority_backends_for_gpt_oss() if each in on_hopper)
            choices.append((kernel, backend, linear.prefers_humming(90)))
    return choices


@pytest.mark.newest_vllm
def test_only_an_engine_that_takes_syncs_puts_marlin_first_on_hopper(tmp_path):
    assert alone(_first_choices_on_hopper, tmp_path) == [
        ("MarlinMxFp4LinearKernel", "MARLIN", False),
        ("HummingMxFp4LinearKernel", "FLASHINFER_CUTLASS_MXFP4_BF16", True),
    ]
