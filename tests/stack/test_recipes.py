"""Families, mixed precision, other kernels and checkpoints, into vLLM's real loaders on the CPU."""

import json
import re
from unittest import mock

import pytest
import torch

from fp8sync.adapters.checkpoint import CheckpointSource, export_checkpoint
from fp8sync.adapters.megatron import MegatronSource
from fp8sync.adapters.models import families, parallel
from fp8sync.adapters.models.config import ModelConfig
from fp8sync.adapters.models.quantization import quantization_config
from fp8sync.adapters.tensors import TensorSource
from fp8sync.adapters.torch import ModuleSource
from fp8sync.adapters.vllm import VllmLLM
from fp8sync.bridge import Bridge
from tests.support import oracle
from tests.support.commands import read_checkpoint
from tests.support.regions import assert_same_regions
from tests.support.stack import cpu_vllm, tiny
from tests.support.stack.engines import InProcess, assert_same_ranks, cold_loads
from tests.support.stack.processes import Ranks, alone
from tests.support.stack.trainer import Trainer
from tests.support.stack.versions import (
    a_b_a,
    config_for,
    learned_regions,
    refused_at_connect,
    tensors_of,
    two_versions,
)


def _family(folder, colds, tp):
    cpu_vllm.skip_forward_passes()
    engine = InProcess(folder / "bf16", config_for(folder / "a"), tensor_parallel_size=tp)
    engine.inspect("poison")
    addresses = engine.inspect("addresses")
    for name, (bits, _) in zip("ab", colds, strict=True):
        with Bridge(CheckpointSource(folder / name), [VllmLLM(engine.llm)]) as bridge:
            report = bridge.sync()
        assert_same_ranks(engine.inspect("bits"), bits)
        assert_same_ranks(engine.inspect("addresses"), addresses)
    predicted = parallel.layouts(families.describe(ModelConfig.read(folder / "a")), parallel.RolloutSizes(tp))
    for regions, learned in zip(predicted, engine.llm.collective_rpc(learned_regions), strict=True):
        assert_same_regions(regions, learned)
    return report


@pytest.mark.parametrize(
    ("family", "changes"),
    [("glm4_moe", {}), ("deepseek_v3", {"num_nextn_predict_layers": 1}), ("qwen3_next", {})],
    ids=["glm4_moe", "deepseek_v3", "qwen3_next"],
)
def test_parameters_and_derived_tensors_equal_a_cold_load(tmp_path, family, changes):
    """At TP 2, with MLA's partial last block and derived tensors, FP32 router biases, and a layer that is left out.

    These models need more compiled operators than the stand-ins cover, so none runs.
    """
    versions = two_versions(tmp_path, family, lambda name: "in_proj_ba" in name, **changes)
    colds = cold_loads(versions, generate=False, tensor_parallel_size=2)
    report = alone(_family, tmp_path, colds, 2)
    in_fp32 = {"glm4_moe": ["model.layers.1.mlp.gate.weight"], "qwen3_next": ["model.layers.0.linear_attn.A_log"]}
    assert report.converted == dict.fromkeys(in_fp32.get(family, []), "cast")
    assert not report.engines[0].notes
    weights = [name for name in tensors_of(versions[0]) if not name.endswith("_scale_inv")]
    assert sorted(report.left_out) == sorted(name for name in weights if ".layers.2." in name)
    if family == "deepseek_v3":
        bits_by_rank, _ = colds[0]
        assert any("W_UK_T" in name for name in bits_by_rank[0]), "the comparison must cover the derived tensors"


def _mixed(folder, tensors, ignored):
    engine = InProcess(folder / "bf16", quantization_config(CheckpointSource(folder / "bf16").specs, ignored))
    with Bridge(TensorSource(tensors), [VllmLLM(engine.llm)]) as bridge:
        return bridge.sync(), engine.inspect("bits")


def test_each_pairing_of_fp8_and_bf16_is_judged_by_itself(tmp_path):
    """The trainer's layers 0 and 3 are BF16, and the engine's layers 0 and 1."""
    plain = tiny.write(tmp_path / "bf16", "qwen3", num_hidden_layers=4)
    trainer = oracle.quantize_all(plain, lambda name: ".0." in name or ".3." in name)
    expected = oracle.quantize_all(plain, lambda name: ".0." in name or ".1." in name)
    for name in (name for name in plain if ".1." in name and "proj" in name):
        expected[name] = oracle.dequantize(trainer[name], trainer[name + "_scale_inv"]).bfloat16()
    report, bits = alone(_mixed, tmp_path, trainer, ["model.layers.0", "model.layers.1"])
    assert_same_ranks(bits, cold_loads([tiny.save(tmp_path / "cold", tmp_path / "bf16", expected)])[0][0])
    ways = {"1": "dequantized", "3": "quantized"}
    layers = {name: name.split(".")[2] for name in plain if "proj" in name}
    assert report.converted == {name: ways[layer] for name, layer in layers.items() if layer in ways}


def _with_backend(backend, function, *arguments):
    cpu_vllm.use_moe_backend(backend)
    return function(*arguments)


def _cold_bits(folder):
    return InProcess(folder).inspect("bits"), None


@pytest.mark.oldest_versions
def test_a_kernel_that_swaps_the_halves_of_w13_is_written_in_place(tmp_path):
    """With vLLM's own post-processing for FlashInfer's CUTLASS kernel. Each sync is compared, as two swaps cancel."""
    versions = two_versions(tmp_path, "qwen3_moe")
    colds = [alone(_with_backend, "FLASHINFER_CUTLASS", _cold_bits, folder) for folder in versions]
    assert colds[0][0] != cold_loads(versions[:1])[0][0]
    assert not alone(_with_backend, "FLASHINFER_CUTLASS", a_b_a, tmp_path, colds, False).engines[0].notes


def _unknown_kernel(function, *arguments):
    from vllm.model_executor.kernels import linear
    from vllm.platforms import PlatformEnum

    (known,) = linear._POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CPU]

    class Mirroring(known):
        """Keeps its rows in reverse, at the same shape and strides."""

        def process_weights_after_loading(self, layer):
            layer.weight.data.view(torch.uint8).copy_(layer.weight.data.view(torch.uint8).flip(0))

        def apply_block_scaled_mm(self, A, B, As, Bs):
            return super().apply_block_scaled_mm(A, B.view(torch.uint8).flip(0).view(B.dtype), As, Bs)

    linear._POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CPU] = [Mirroring]
    return function(*arguments)


def _cold(folder):
    engine = InProcess(folder)
    return engine.inspect("bits"), engine.generate()


@pytest.mark.oldest_versions
@pytest.mark.newest_vllm
def test_an_unknown_kernel_costs_only_its_own_layers_and_says_so(tmp_path):
    colds = [alone(_unknown_kernel, _cold, folder) for folder in two_versions(tmp_path, "qwen3_moe")]
    (engine,) = alone(_unknown_kernel, a_b_a, tmp_path, colds, True).engines
    (note,) = engine.notes
    assert "Mirroring" in note and "own post-processing" in note
    assert set(engine.unverified) == {
        name for name in tensors_of(tmp_path / "a") if re.search(r"attn.*proj.weight$", name)
    }


def _as_deepgemm(packs_scales, function, *arguments):
    """vLLM's own encoding with powers of two, under a new name. Blackwell's kernel also packs the scales."""
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.layers.quantization.utils.fp8_utils import requant_weight_ue8m0_inplace
    from vllm.model_executor.utils import replace_parameter
    from vllm.platforms import PlatformEnum

    (known,) = linear._POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CPU]

    class Renamed(known):
        def process_weights_after_loading(self, layer):
            requant_weight_ue8m0_inplace(layer.weight.data, layer.weight_scale_inv.data)
            if packs_scales:
                exponents = (layer.weight_scale_inv.data.view(torch.int32) >> 23).to(torch.uint8)
                replace_parameter(layer, "weight_scale_inv", exponents.repeat_interleave(128, 0).T.contiguous())

    linear._POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CPU] = [Renamed]
    cpu_vllm.skip_forward_passes()
    return function(*arguments)


def test_a_kernel_that_only_encodes_again_reads_the_trainers_own_bytes(tmp_path):
    colds = cold_loads(two_versions(tmp_path, "qwen3"), generate=False)
    report = alone(_as_deepgemm, False, a_b_a, tmp_path, colds, False)
    assert report.verified and not report.engines[0].notes


def _blockwise_on_blackwell(folder, colds):
    with mock.patch("fp8sync.adapters.vllm.worker.sink.run_reload", side_effect=AssertionError("the whole model")):
        return a_b_a(folder, colds, False)


def test_blockwise_fp8_with_packed_scales_goes_a_layer_at_a_time(tmp_path):
    colds = [alone(_as_deepgemm, True, _cold_bits, folder) for folder in two_versions(tmp_path, "qwen3_moe")]
    (engine,) = alone(_as_deepgemm, True, _blockwise_on_blackwell, tmp_path, colds).engines
    assert "Renamed" in engine.notes[0]
    assert engine.unverified and not any("experts" in name or "norm" in name for name in engine.unverified)


def _with_bf16_experts_on_flashinfer(function, *arguments):
    """vLLM's choice on Hopper, with its real post-processing."""
    from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as method
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts

    method.select_unquantized_moe_backend = lambda **_: (method.UnquantizedMoeBackend.FLASHINFER_CUTLASS, TritonExperts)
    cpu_vllm.skip_forward_passes()
    return function(*arguments)


def test_bf16_experts_on_vllms_own_kernel_are_written_in_place_beside_the_fp8_layers(tmp_path):
    versions = two_versions(tmp_path, "qwen3_moe", lambda name: "layers.0." in name)
    colds = [alone(_with_bf16_experts_on_flashinfer, _cold_bits, folder) for folder in versions]
    report = alone(_with_bf16_experts_on_flashinfer, a_b_a, tmp_path, colds, False)
    assert report.verified and not report.engines[0].notes


def _unaligned_experts(folder):
    match = r"layers.0.mlp.experts.* inside a .* tensor-parallel size 1 or 3, or with --enable-expert-parallel"
    with mock.patch("tests.support.stack.versions.InProcess", lambda *a: InProcess(*a, tensor_parallel_size=2)):
        refused_at_connect(folder, config_for(folder / "a"), match)


def test_experts_that_the_engine_cuts_inside_a_block_are_refused(tmp_path):
    """The error names the parallel sizes that would work."""
    two_versions(tmp_path, "qwen3_moe", moe_intermediate_size=384)
    alone(_unaligned_experts, tmp_path)


def _export(folder, settings):
    trainer = Trainer(folder / "bf16", **settings)
    source = MegatronSource(trainer.model, trainer.bridge)
    export_checkpoint(source, folder / "out", base=folder / "base", shard_bytes=1 << 20)
    export_checkpoint(source, folder / "plain", shard_bytes=1 << 20)


@pytest.mark.parametrize("fp8", [True, False])
def test_a_sharded_trainer_exports_a_checkpoint_that_vllm_loads(tmp_path, fp8):
    tensors = tiny.write(tmp_path / "bf16", "qwen3_moe")
    lacking = {"mtp.layers.0.mlp.down_proj.weight": torch.ones(128, 128).bfloat16()}
    tiny.save(tmp_path / "base", tmp_path / "bf16", tiny.randomize(tensors, 5) | lacking)
    Ranks(4, _export, tmp_path, {"tp": 2, "ep": 4, "etp": 1, "fp8": fp8}).results()
    expected = oracle.quantize_all(tensors)
    oracle.assert_same(read_checkpoint(tmp_path / "out"), expected | lacking)
    ignored = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]["ignored_layers"]
    assert {"mtp.layers.0.mlp.down_proj", "model.layers.1.mlp.gate"} <= set(ignored)
    loaded, reference = cold_loads([tmp_path / "plain", tiny.save(tmp_path / "cold", tmp_path / "bf16", expected)])
    assert loaded == reference


def _smollm(name):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    tokenizer = AutoTokenizer.from_pretrained(name)
    source = ModuleSource(model)
    engine = InProcess(name, quantization_config(source))
    with Bridge(source, [VllmLLM(engine.llm)]) as bridge:
        report = bridge.sync()
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    tokens, logprobs = engine.generate(prompt, 8)
    with torch.no_grad():
        reference = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].float().log_softmax(-1)
    gaps = (reference[range(8), tokens] - torch.tensor(logprobs)).abs()
    return report, tokenizer.decode(tokens), gaps.mean().item(), gaps.max().item()


def test_a_real_model_from_transformers_answers_sensibly():
    report, answer, mean_gap, largest_gap = alone(_smollm, "HuggingFaceTB/SmolLM2-135M-Instruct")
    print(f"MEASURED {answer!r}; log-probability gap to BF16: mean {mean_gap:.4f}, largest {largest_gap:.4f}")
    assert sorted(report.converted) == sorted(f"model.layers.{layer}.mlp.down_proj.weight" for layer in range(30))
    assert "Paris" in answer
    assert largest_gap < 0.5


def _transformers_moe(folder):
    from transformers import AutoModelForCausalLM

    from fp8sync.adapters.tensors import named_tensors

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    return {name: tensor.clone() for name, tensor in named_tensors(ModuleSource(model).layout())}


def test_experts_that_transformers_stacks_go_under_their_checkpoint_names(tmp_path):
    tensors = tiny.write(tmp_path, "qwen3_moe", tie_word_embeddings=True)
    oracle.assert_same(alone(_transformers_moe, tmp_path), tensors)
