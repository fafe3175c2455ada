"""Megatron settings and additions that Megatron-Bridge's mappings do not know: each is undone or refused by name."""

import functools
import json
import os
import re
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

from fp8sync.adapters.megatron import MegatronSource, load_hf_weights
from fp8sync.adapters.megatron.settings import EFFECTS, FIXED_BY_THE_MODEL, REFUSALS
from fp8sync.adapters.tensors import ShardSink, shards_of
from fp8sync.bridge import Bridge, InputError, Receiver, RefusedError, Remote
from tests.support import oracle
from tests.support.rigs import Collector
from tests.support.stack import tiny
from tests.support.stack.processes import Ranks, alone
from tests.support.stack.trainer import Trainer


def sync_once(folder, settings, address):
    trainer = Trainer(folder, **settings)
    with Bridge(MegatronSource(trainer.model, trainer.bridge), [Remote(address)]) as bridge:
        return bridge.sync()


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (2, {"tp": 2, "fp8": False, "moe_mlp_glu_interleave_size": 32}),
        (1, {"fp8": True, "moe_mlp_glu_interleave_size": 128}),
    ],
    ids=str,
)
def test_interleaved_gate_and_up_rows_arrive_in_order(tmp_path, ranks, settings):
    tensors = tiny.write(tmp_path, "glm4_moe")
    with Collector() as collector:
        reports = Ranks(ranks, sync_once, tmp_path, settings, collector.address).results()
    oracle.assert_same(collector.latest, oracle.quantize_all(tensors) if settings["fp8"] else tensors)
    assert reports[0].exact


def _gate_and_up_share_blocks(folder, address):
    with pytest.raises(RefusedError, match=r"experts.0.gate_proj.weight: .* gate/up"):
        sync_once(folder, {"moe_mlp_glu_interleave_size": 32}, address)


def test_fp8_blocks_that_mix_gate_and_up_rows_are_refused(tmp_path):
    tiny.write(tmp_path, "qwen3_moe")
    with Collector() as collector:
        alone(_gate_and_up_share_blocks, tmp_path, collector.address)
    assert not collector.versions


def _interleaved_shared_expert(folder):
    from megatron.core.transformer.moe.shared_experts import FusedSharedExpertMLP

    settings = {"use_grouped_gemm_for_shared_expert": True, "moe_shared_expert_glu_interleave_size": 32}
    with mock.patch.object(FusedSharedExpertMLP, "_validate_fused_grouped_swiglu"):  # it asks for newer kernels
        trainer = Trainer(folder, fp8=False, **settings)
    return dict(MegatronSource(trainer.model, trainer.bridge))


def test_an_interleaved_shared_expert_is_put_in_order(tmp_path):
    tensors = tiny.write(tmp_path, "glm4_moe")
    oracle.assert_same(alone(_interleaved_shared_expert, tmp_path), tensors)


def _load_interleaved(folder):
    trainer = Trainer(folder, fp8=False, moe_mlp_glu_interleave_size=32)
    parameters = dict(trainer.model[0].module.named_parameters())
    expected = {name: parameter.detach().clone() for name, parameter in parameters.items()}
    optimizer = mock.Mock()
    load_hf_weights(trainer.bridge, trainer.model, optimizer)
    oracle.assert_same(parameters, expected)
    oracle.assert_same(optimizer.reload_model_params.call_args.kwargs["state_dict"]["model"], expected)


def test_loading_interleaves_the_parameters_and_the_masters(tmp_path):
    tiny.write(tmp_path, "qwen3_moe")
    alone(_load_interleaved, tmp_path)


def _fused_down_projections(folder, tp, address):
    separate = Trainer(folder, fp8=False, tp=tp)
    fused = Trainer(folder, fp8=False, tp=tp, load=False, mla_down_proj_fusion=True)
    values = dict(separate.model[0].state_dict())
    for name in [name for name in values if name.endswith(".linear_q_down_proj.weight")]:
        attention = name.removesuffix(".linear_q_down_proj.weight")
        norm = attention.replace("self_attention", "input_layernorm.weight")
        values[f"{attention}.linear_qkv_down_proj.layer_norm_weight"] = values[norm]
        parts = values[name], values[f"{attention}.linear_kv_down_proj.weight"]
        shards = [part.chunk(tp)[torch.distributed.get_rank()] for part in parts]
        values[f"{attention}.linear_qkv_down_proj.weight"] = torch.cat(shards)
    for name, tensor in fused.model[0].state_dict().items():
        if "_extra_state" not in name:
            tensor.copy_(values[name])
    with Bridge(source := MegatronSource(fused.model, fused.bridge), [Remote(address)]) as bridge:
        bridge.sync()
    assert any("linear_qkv_down_proj" in task.parameter for task in source.tasks)


def test_fused_down_projections_of_latent_attention_are_taken_apart(tmp_path):
    tensors = tiny.write(tmp_path, "deepseek_v3")
    with Collector() as collector:
        Ranks(2, _fused_down_projections, tmp_path, 2, collector.address).results()
    oracle.assert_same(collector.latest, tensors)


REFUSED = [  # the setting that is named, its value, and others that go with it
    ("moe_single_grouped_weight", True, {}),
    ("moe_single_grouped_bias", True, {}),
    ("tensor_parallel_num_weight_shards", 2, {}),
    ("expert_tensor_parallel_num_weight_shards", 2, {}),
    ("moe_mlp_glu_interleave_size", 32, {"moe_grouped_gemm": False}),
    ("moe_mlp_glu_interleave_size", 48, {}),  # no whole number of bands
    ("moe_shared_expert_glu_interleave_size", 32, {}),
    ("layernorm_zero_centered_gamma", True, {}),
    ("normalization", "LayerNorm", {}),
    ("layernorm_epsilon", 0.1, {}),
    ("gated_linear_unit", False, {}),
    ("attention_output_gate", True, {}),
    ("rotary_interleaved", True, {}),
    ("dsa_indexer_rope_interleaved", True, {}),
    ("apply_residual_connection_post_layernorm", True, {}),
    ("qk_l2_norm", True, {}),
    ("use_mup", True, {}),
    ("rotary_base", 123, {}),
    ("rotary_percent", 0.25, {}),
    ("activation_func", "relu", {}),
    ("moe_router_topk", 7, {}),
    ("moe_router_score_function", "softmax", {}),
]


def _refused_settings(folder):
    from megatron.core.extensions.transformer_engine import TEFusedMLPWithGroupedLinear

    trainer = Trainer(folder, fp8=False)
    config = trainer.model[0].config

    def assert_refused(words, **settings):
        with mock.patch.multiple(config, **settings), pytest.raises(InputError, match=words):
            MegatronSource(trainer.model, trainer.bridge)

    for setting, value, others in REFUSED:
        assert_refused(f"{setting}={value}", **{setting: value}, **others)
    assert_refused("activation_func=gelu, .* means silu", activation_func=torch.nn.functional.gelu)
    assert_refused(
        "silu with {'inplace': True}", activation_func=functools.partial(config.activation_func, inplace=True)
    )
    for setting in ("rope_scaling", "seq_len_interpolation_factor", "yarn_rotary_scaling_factor"):
        assert_refused(f"{setting}=4, .* other angles", **{setting: 4})
    with mock.patch.dict(os.environ, USE_ACT_FUSION_FOR_DENSE="1"):
        assert_refused("USE_ACT_FUSION_FOR_DENSE", moe_mlp_glu_interleave_size=32)
    MegatronSource(trainer.model, trainer.bridge)
    dense = trainer.model[0].module.decoder.layers[0].mlp
    dense.__class__ = TEFusedMLPWithGroupedLinear
    assert_refused("use_grouped_gemm_for_dense_mlp", use_grouped_gemm_for_dense_mlp=True)


def test_each_setting_that_cannot_be_undone_is_refused_by_name(tmp_path):
    """Patching a field that Megatron's config lacks fails, so this also holds the tables against the library."""
    assert {setting for setting, _, _ in REFUSED} == {*FIXED_BY_THE_MODEL, *(each.setting for each in REFUSALS)}
    tiny.write(tmp_path, "glm4_moe")
    alone(_refused_settings, tmp_path)


# Changes to Qwen3-MoE's provider, and whether the model then computes something else.
CHANGES = [
    ({"window_size": (3, 0)}, True),
    ({"window_size": [3, 0], "window_attn_skip_freq": 2}, True),
    ({"window_size": (3, 0), "window_attn_skip_freq": [0, 0]}, False),
    ({"moe_router_num_groups": 2, "moe_router_group_topk": 1}, True),
    ({"moe_router_num_groups": 2, "moe_router_group_topk": 2}, False),
    ({"moe_router_pre_softmax": True}, True),
    ({"moe_router_topk_scaling_factor": 2.5}, True),
    ({"moe_router_topk_scaling_factor": 1.0}, False),
    ({"activation_func_clamp_value": 7.0}, True),
    ({"glu_linear_offset": 1.0}, True),
]


def _routing(config):
    """What Megatron's own router makes of some logits."""
    from megatron.core.transformer.moe.moe_utils import topk_routing_with_score_function

    return topk_routing_with_score_function(
        torch.randn(64, config.num_moe_experts, generator=torch.Generator().manual_seed(0)),
        config.moe_router_topk,
        use_pre_softmax=config.moe_router_pre_softmax,
        num_groups=config.moe_router_num_groups,
        group_topk=config.moe_router_group_topk,
        scaling_factor=config.moe_router_topk_scaling_factor,
        score_function=config.moe_router_score_function,
    )[0]


def _changed_providers(folder):
    trainer = Trainer(folder, fp8=False)
    config = trainer.model[0].config
    unchanged = _routing(config)
    for changes, matters in CHANGES:
        setting, value = next(iter(changes.items()))
        with mock.patch.multiple(config, **changes):
            if setting.startswith("moe_router"):
                assert torch.allclose(_routing(config), unchanged) != matters, changes
            with pytest.raises(InputError, match=re.escape(f"{setting}={value}")) if matters else nullcontext():
                MegatronSource(trainer.model, trainer.bridge)


def test_a_window_a_router_or_an_activation_is_refused_only_if_the_model_computes_something_else(tmp_path):
    assert {name for changes, _ in CHANGES for name in changes} == {name for each in EFFECTS for name in each.settings}
    tiny.write(tmp_path, "qwen3_moe")
    alone(_changed_providers, tmp_path)


def _state_without_a_name(folder):
    trainer = Trainer(
        folder, fp8=False, moe_router_enable_expert_bias=True, moe_router_score_function="sigmoid", load=False
    )
    trainer.model[0].config.moe_router_score_function = "softmax"  # or the setting would be refused first
    with pytest.raises(InputError, match=r"no Hugging Face name for decoder.layers.0.mlp.router.expert_bias"):
        MegatronSource(trainer.model, trainer.bridge)
    trainer = Trainer(folder, fp8=False)
    trainer.model[0].module.decoder.layers[1].gain = torch.nn.Parameter(torch.ones(3))
    with pytest.raises(InputError, match=r"no Hugging Face name for decoder.layers.1.gain"):
        MegatronSource(trainer.model, trainer.bridge)


def test_a_buffer_or_parameter_in_the_decoder_that_has_no_name_is_refused(tmp_path):
    tiny.write(tmp_path, "qwen3_moe")
    alone(_state_without_a_name, tmp_path)


def _with_a_value_head(folder, address):
    trainer = Trainer(folder, fp8=False)
    head = trainer.model[0].module.value_head = torch.nn.Linear(384, 1)
    source = MegatronSource(trainer.model, trainer.bridge)
    assert oracle.same_bits(dict(source)["value_head.weight"], head.weight)
    with Bridge(source, [Remote(address)]) as bridge:
        return bridge.sync()


def test_a_value_head_is_left_out_under_its_megatron_name(tmp_path):
    tensors = tiny.write(tmp_path, "qwen3")
    shards = shards_of({name: torch.full_like(tensor, torch.nan) for name, tensor in tensors.items()})
    with Receiver(ShardSink(shards), f"ipc://{tmp_path}/receiver") as receiver:
        report = alone(_with_a_value_head, tmp_path, receiver.address)
    assert sorted(report.left_out) == ["value_head.bias", "value_head.weight"]
    oracle.assert_same({shard.region.spec.name: shard.data for shard in shards}, tensors)


def _head_and_config(folder, tied):
    trainer = Trainer(folder, fp8=False, load=False, share_embeddings_and_output_weights=tied)
    trainer.model[0].config.share_embeddings_and_output_weights = True  # the forward pass does not read this
    source = MegatronSource(trainer.model, trainer.bridge)
    return "lm_head.weight" in dict(source), json.loads(source.files()["config.json"])["tie_word_embeddings"]


@pytest.mark.parametrize("tied", [False, True])
def test_the_head_and_the_config_follow_the_trainer_where_the_checkpoint_ties_otherwise(tmp_path, tied):
    tiny.write(tmp_path, "qwen3", tie_word_embeddings=not tied)
    has_head, config_ties = alone(_head_and_config, tmp_path, tied)
    assert has_head is not tied
    assert config_ties is tied


def _compute_types(folder):
    trainer = Trainer(folder, fp8=False)
    masters = {"bf16": False, "params_dtype": torch.float32}
    for settings, expected in [
        ({"bf16": True}, torch.bfloat16),
        ({"bf16": False, "fp16": True, "params_dtype": torch.float16}, torch.float16),
        (masters, torch.float32),
        (masters | {"enable_autocast": True, "autocast_dtype": torch.bfloat16}, torch.bfloat16),
    ]:
        with mock.patch.multiple(trainer.model[0].config, **settings):
            assert MegatronSource(trainer.model, trainer.bridge).compute_dtype == expected
    assert MegatronSource(trainer.model, trainer.bridge, compute_dtype=torch.float32).compute_dtype == torch.float32
    with pytest.raises(InputError, match="compute_dtype"):
        MegatronSource(trainer.model, trainer.bridge, compute_dtype=torch.int8)


def test_the_compute_type_is_that_of_the_forward_pass_unless_given(tmp_path):
    tiny.write(tmp_path, "qwen3")
    alone(_compute_types, tmp_path)
