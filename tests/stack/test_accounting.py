"""Connecting accounts for every element on both sides: what cannot be shown right is refused, with nothing changed."""

import json
from unittest import mock

import pytest
import torch

from fp8sync.adapters.checkpoint import CheckpointSource
from fp8sync.adapters.tensors import TensorSource
from fp8sync.adapters.vllm import VllmLLM
from fp8sync.bridge import Bridge, RefusedError
from tests.stack import zoo
from tests.support import oracle
from tests.support.stack import architectures, tiny
from tests.support.stack.engines import InProcess, assert_same_ranks, cold_loads
from tests.support.stack.processes import alone
from tests.support.stack.refusals import assert_refused, start_engine, sync, worker_of
from tests.support.stack.versions import config_for, tensors_of, two_versions


def _other_sizes(folder, tp):
    engine = InProcess(folder / "bf16", config_for(folder / "a"), tensor_parallel_size=tp)
    heads = r"(?s)would crop.*o_proj.weight is \[384, 1024\] in the trainer; the engine takes \[384, 512\]"
    assert_refused(engine, tensors_of(folder / "heads"), heads)
    assert_refused(engine, tensors_of(folder / "vocabulary"), r"weight \[1002, 384\] .* vocabulary of 1000")
    assert_refused(engine, tensors_of(folder / "layers"), r"(?s)the engine's lack.*model.layers.2")
    assert sync(engine, tensors_of(folder / "a")).exact


@pytest.mark.parametrize("tp", [1, 2])
def test_a_trainer_of_other_sizes_is_refused_with_both(tmp_path, tp):
    """The sources have no config, so the tensors alone must tell."""
    two_versions(tmp_path, "qwen3")
    others = {"heads": {"num_attention_heads": 8}, "vocabulary": {"vocab_size": 1002}}
    for name, changes in (others | {"layers": {"num_hidden_layers": 3}}).items():
        tiny.write(tmp_path / name, "qwen3", **changes)
    alone(_other_sizes, tmp_path, tp)


def _configs_and_extras(folder, colds):
    engine = InProcess(folder / "bf16", config_for(folder / "a"))
    tensors, config = tensors_of(folder / "a"), json.loads((folder / "a/config.json").read_text())

    def configured(**changes):
        return TensorSource(tensors, files={"config.json": json.dumps(config | changes).encode()})

    other = configured(rms_norm_eps=1e-3, hidden_act="gelu")
    assert_refused(engine, other, '(?s)hidden_act is "gelu" in the trainer and "silu".*rms_norm_eps is 0.001')
    assert_refused(engine, configured(rope_parameters={"rope_type": "default", "rope_theta": 5.0}), "rope_theta")
    assert "hidden_act" in sync(engine, other, accept_config=["rms_norm_eps", "hidden_act"]).engines[0].notes[0]
    stretched = configured(rope_parameters=config["rope_parameters"] | {"rope_type": "linear", "factor": 2.0})
    assert_refused(engine, stretched, "rope_parameters.factor is 2.0 in the trainer")
    assert "factor" in sync(engine, stretched, accept_config=["rope_scaling"]).engines[0].notes[0]
    assert "max_position_embeddings" in sync(engine, configured(max_position_embeddings=1024)).engines[0].notes[0]
    assert not sync(engine, configured(use_cache=False, pad_token_id=7, attention_dropout=0.1)).engines[0].notes

    heads = {"v_head.summary.weight": torch.ones(1, 384), "v_head.summary.bias": torch.ones(1)}
    heads |= {"model.value.weight": torch.ones(3)}
    report = sync(engine, heads | tensors_of(folder / "b"))
    assert sorted(report.left_out) == sorted(heads)
    assert_same_ranks(engine.inspect("bits"), colds[1][0])

    for stray in ("model.layers.0.mlp.down_proj.bias", "model.layers.1.extra_norm.weight"):
        assert_refused(engine, tensors | {stray: torch.ones(384)}, f"(?s)the engine's lack.*{stray}.*leave_out")
    assert sync(engine, tensors | {stray: torch.ones(384)}, leave_out=["*.extra_norm.*"]).left_out == [stray]

    # The head is tied. A copy may be left out only for as long as it is one.
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    with Bridge(TensorSource(tensors), [VllmLLM(engine.llm)]) as bridge:
        assert bridge.sync().left_out == ["lm_head.weight"]
        assert_same_ranks(engine.inspect("bits"), colds[0][0])
        tensors["lm_head.weight"][5, 5] += 1
        with pytest.raises(RefusedError, match=r"ties lm_head.weight to model.embed_tokens.weight"):
            bridge.sync()
    assert_refused(engine, tensors, "ties lm_head.weight")


@pytest.mark.oldest_versions
def test_configs_value_heads_and_tied_heads(tmp_path):
    colds = cold_loads(two_versions(tmp_path, "qwen3", tie_word_embeddings=True), generate=False)
    alone(_configs_and_extras, tmp_path, colds)


def _shared_weights(folder):
    """The worker's config is changed by hand: neither set-up starts on one CPU."""
    engine = InProcess(folder / "bf16", config_for(folder / "a"))
    config, tensors = worker_of(engine).vllm_config, tensors_of(folder / "a")
    with mock.patch.object(config.load_config, "load_format", "ipc_cache"):
        assert_refused(engine, tensors, "--load-format ipc_cache")
    with mock.patch.multiple(config.parallel_config, data_parallel_size=2, data_parallel_external_lb=True):
        assert_refused(engine, tensors, "1 of 2 data-parallel replicas that share their experts")


def test_an_engine_that_shares_weights_or_experts_with_others_is_refused(tmp_path):
    two_versions(tmp_path, "qwen3_moe")
    alone(_shared_weights, tmp_path)


def _without_a_buffer(folder):
    engine = start_engine(folder, "gemma4_text")
    tensors = {name: tensor for name, tensor in tensors_of(folder).items() if "layer_scalar" not in name}
    assert_refused(engine, tensors, "(?s)layers.0.layer_scalar gets nothing.*dummy weights")
    sync(engine, CheckpointSource(folder))
    for name, tensor in zoo.model_of(engine).state_dict().items():
        if name.endswith(("_k_scale", "_v_scale", "_q_scale", "_prob_scale")):
            assert tensor == 1, name
        elif name.startswith("model.layers.") and name.endswith("layer_scalar"):
            assert torch.equal(tensor.float(), tensors_of(folder)[name].float())


def test_nothing_of_the_dummy_loaders_survives_a_first_sync(tmp_path):
    alone(_without_a_buffer, tmp_path)


def _lost_tower(folder):
    zoo.allow_on_cpu()
    architectures.write(folder, "qwen3_vl")
    engine = zoo.start_engine(folder, {}, load_format="auto")
    text = {name: tensor for name, tensor in tensors_of(folder).items() if "visual" not in name}
    assert "stay as loaded" in sync(engine, text).engines[0].notes[0]
    name, weight = next(item for item in zoo.model_of(engine).named_parameters() if "visual" in item[0])
    weight.data.zero_()  # as sleep level 2 leaves it
    assert_refused(engine, text, f"lacks {name}, which are no longer as loaded")
    sync(engine, tensors_of(folder))
    assert weight.any()


def test_a_tower_that_the_engine_has_lost_is_not_served(tmp_path):
    alone(_lost_tower, tmp_path)


def _gpt_oss(folder):
    zoo.allow_on_cpu()
    architectures.write(folder, "gpt_oss")
    reference = alone(_reference, folder)
    config = json.loads(zoo.run_config(folder)[1])
    listed = [name for name in config["ignored_layers"] if "experts" not in name]
    engine = zoo.start_engine(folder, config | {"ignored_layers": listed, "modules_to_not_convert": listed})
    assert_refused(engine, CheckpointSource(folder), "(?s)vLLM's own reload .* scales of .*w13_weight", reload=True)
    assert not sync(engine, CheckpointSource(folder)).engines[0].notes
    model = zoo.model_of(engine)
    assert model.model.layers[0].mlp.experts.routed_experts.w13_weight.dtype == oracle.E4M3
    assert zoo.differences(model, reference) == []


def _reference(folder):
    zoo.allow_on_cpu()
    return zoo.load_reference(folder)


def test_gpt_oss_with_fp8_experts_gets_its_scales_or_is_refused(tmp_path):
    """vLLM's loader for it drops the experts' scales, so they can only be written in place."""
    alone(_gpt_oss, tmp_path)


PADDED = {"tensor_parallel_size": 2, "moe_backend": "deep_gemm"}


def _padded_experts(folder, colds):
    engine = InProcess(folder / "bf16", config_for(folder / "a"), **PADDED)
    for name, (bits, _) in zip("ab", colds, strict=True):
        engine.inspect("poison")
        report = sync(engine, tensors_of(folder / name))
        assert report.exact and report.verified
        assert_same_ranks(engine.inspect("bits"), bits)
    return engine.llm.collective_rpc(_expert_width)


def _expert_width(worker):
    return worker.get_model().model.layers[0].mlp.experts.routed_experts.w2_weight.shape[-1]


def test_experts_that_the_engine_pads_equal_a_cold_load(tmp_path):
    colds = cold_loads(two_versions(tmp_path, "qwen3_moe", moe_intermediate_size=640), generate=False, **PADDED)
    assert alone(_padded_experts, tmp_path, colds) == [384, 384]
