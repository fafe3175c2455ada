"""PEFT's LoRA, merged on the way. The oracles are PEFT's own merge, and what the adapted model computes."""

import copy
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from fp8sync.adapters.checkpoint import export_checkpoint
from fp8sync.adapters.tensors import ShardSink, shards_of
from fp8sync.adapters.torch import ModuleSource
from fp8sync.adapters.vllm import VllmLLM
from fp8sync.bridge import Bridge, InputError, Receiver, RefusedError, Remote
from fp8sync.bridge.payload import buckets
from tests.support import oracle
from tests.support.commands import read_checkpoint
from tests.support.rigs import Collector
from tests.support.stack import architectures, tiny
from tests.support.stack.adapted import adapt, merged_by_peft
from tests.support.stack.engines import InProcess, served_tensors
from tests.support.stack.modules import deepspeed_engine, join_ranks, offered, saved
from tests.support.stack.processes import Ranks, alone

EVERYTHING = {
    "target_modules": ["q_proj", "o_proj", "down_proj", "embed_tokens"],
    "rank_pattern": {"o_proj": 2},
    "alpha_pattern": {"down_proj": 2},
    "modules_to_save": ["lm_head", "input_layernorm"],
}
CONFIGS = {
    "ranks by module, an embedding and saved modules": ("llama", EVERYTHING),
    "rsLoRA": ("llama", {"target_modules": "all-linear", "use_rslora": True}),
    "transposed weights": ("gpt2", {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True}),
    "stacked experts": ("qwen3_moe", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    "transposed experts": ("gpt_oss", {"target_modules": ["v_proj"], "target_parameters": ["experts.down_proj"]}),
}


@pytest.mark.parametrize("case", CONFIGS)
def test_the_offer_equals_pefts_merge_and_the_trainer_is_untouched(tmp_path, case):
    model_type, settings = CONFIGS[case]
    adapted = adapt(architectures.write(tmp_path, model_type), **settings)
    before = copy.deepcopy(adapted.state_dict())
    expected = merged_by_peft(adapted, tmp_path / "merged")
    with Collector() as collector, Bridge(ModuleSource(adapted), [collector.engine]) as bridge:
        report = bridge.sync()
    oracle.assert_same(collector.latest, expected)
    oracle.assert_same(offered(adapted.get_base_model()), expected)
    oracle.assert_same(adapted.state_dict(), before)
    changed = {name for name, tensor in saved(tmp_path).items() if not oracle.same_bits(tensor, expected[name])}
    saved_whole = {name for name in changed if "lm_head" in name or "layernorm" in name}
    assert report.converted == dict.fromkeys(changed - saved_whole, "merged")


def test_each_sync_follows_the_adapters_that_are_active(tmp_path):
    from peft import LoraConfig

    adapted = adapt(architectures.write(tmp_path, "llama").float(), **EVERYTHING)
    adapted.add_adapter("other", LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False))
    plain, tokens = architectures.load(tmp_path).float(), torch.arange(3, 40)[None]

    def assert_computes_alike():
        bridge.sync()
        plain.load_state_dict(collector.latest)
        torch.testing.assert_close(plain(tokens).logits, adapted(tokens).logits, atol=1e-3, rtol=1e-3)
        seen.add(str(plain(tokens).logits[0, -1, :4].round(decimals=2)))

    seen = set()
    with Collector() as collector, Bridge(ModuleSource(adapted.eval()), [collector.engine]) as bridge:
        assert_computes_alike()
        with adapted.disable_adapter():
            assert_computes_alike()
        assert_computes_alike()
        with mock.patch.object(adapted.base_model.model, "state_dict", side_effect=AssertionError("read in full")):
            assert_computes_alike()
        adapted.base_model.model.model.layers[0].self_attn.o_proj.set_scale("default", 3)
        assert_computes_alike()
        adapted.base_model.model.model.layers[0].self_attn.o_proj.set_scale("default", 1)
        adapted.set_adapter("other")
        assert_computes_alike()
        adapted.base_model.set_adapter("default")
        adapted.merge_adapter()
        assert_computes_alike()
    assert len(seen) == 4


def test_other_methods_are_refused_by_name(tmp_path):
    import peft

    architectures.write(tmp_path, "llama")
    targets = {"target_modules": ["q_proj"]}
    for config, reason in [
        (peft.LoraConfig(use_dora=True, **targets), "q_proj uses Dora"),
        (peft.LoraConfig(lora_bias=True, **targets), "q_proj uses lora_bias"),
        (peft.IA3Config(feedforward_modules=[], **targets), "IA3"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PROMPT_TUNING"),
    ]:
        with pytest.raises(InputError, match=reason):
            ModuleSource(peft.get_peft_model(architectures.load(tmp_path), config))


def test_an_update_on_a_dequantized_base_is_refused_where_quantizing_would_take_it_back(tmp_path):
    tiny.write(tmp_path, "qwen3")
    model = architectures.load(tmp_path)
    weight = model.model.layers[1].mlp.down_proj.weight
    weight.data = oracle.dequantize(*oracle.quantize(weight)).bfloat16()
    adapted = adapt(model, target_modules="all-linear")
    merged = merged_by_peft(adapted, tmp_path / "merged")
    lost = r"rounded away in model\.layers\.1\.mlp\.down_proj\.weight: .* ignore="

    def sync_into(served):
        with Receiver(ShardSink(shards_of(served))) as receiver:
            with Bridge(ModuleSource(adapted), [Remote(receiver.address)]) as bridge:
                bridge.sync()
        return served

    def is_ignored(name):
        return "layers.1.mlp.down_proj" in name

    with pytest.raises(RefusedError, match=lost):
        sync_into(oracle.quantize_all(copy.deepcopy(saved(tmp_path))))
    with pytest.raises(RefusedError, match=lost):
        export_checkpoint(ModuleSource(adapted), tmp_path / "exported")
    served = sync_into(oracle.quantize_all(copy.deepcopy(saved(tmp_path)), is_ignored))
    oracle.assert_same(served, oracle.quantize_all(merged, is_ignored))


def test_a_step_of_the_adapters_changes_the_revision(tmp_path):
    adapted = adapt(architectures.write(tmp_path, "llama"), target_modules="all-linear")
    revision = ModuleSource(adapted).layout().revision
    before = revision()
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data.mul_(2)
    assert revision() != before


def _with_fsdp1(adapted):
    from peft.utils.other import fsdp_auto_wrap_policy

    policy = fsdp_auto_wrap_policy(adapted)
    return FullyShardedDataParallel(adapted, device_id=torch.device("cpu"), auto_wrap_policy=policy)


def _with_fsdp2(adapted):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for layer in adapted.get_base_model().model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(adapted, mesh=mesh)


SHARDINGS = {"FSDP1": _with_fsdp1, "FSDP2": _with_fsdp2, "ZeRO-3": functools.partial(deepspeed_engine, stage=3)}
SHARDED = {"target_modules": "all-linear", "rank_pattern": {"o_proj": 2}, "modules_to_save": ["lm_head"]}


def _send_sharded(folder, addresses):
    join_ranks()
    buckets.BUCKET_BYTES = 1 << 16  # so that the shards are merged in buckets, as a real model's are
    for (kind, shard), address in zip(SHARDINGS.items(), addresses, strict=True):
        source = ModuleSource(shard(adapt(architectures.load(folder), **SHARDED).bfloat16()))
        with Bridge(source, [Remote(address)]) as bridge:
            assert set(bridge.sync().converted.values()) == {"merged"}
        export_checkpoint(source, folder / kind)


def test_shards_are_merged_and_quantized_on_their_ranks_and_exported(tmp_path):
    tiny.write(tmp_path, "qwen3")
    expected = oracle.quantize_all(merged_by_peft(adapt(architectures.load(tmp_path), **SHARDED), tmp_path / "merged"))
    served = {kind: oracle.quantize_all(copy.deepcopy(saved(tmp_path))) for kind in SHARDINGS}
    receivers = [Receiver(ShardSink(shards_of(tensors))).start() for tensors in served.values()]
    addresses = [receiver.address for receiver in receivers]
    Ranks(3, _send_sharded, tmp_path, addresses, environment={"DS_ACCELERATOR": "cpu"}).results()
    for (kind, tensors), receiver in zip(served.items(), receivers, strict=True):
        receiver.close()
        oracle.assert_same(tensors, expected)
        oracle.assert_same(read_checkpoint(tmp_path / kind), expected)


def _into_an_engine_that_ties_its_head(folder):
    from fp8sync.adapters.models.quantization import quantization_config

    adapted = adapt(architectures.load(folder), target_modules="all-linear")
    engine = InProcess(folder, quantization_config(ModuleSource(adapted)))
    with Bridge(ModuleSource(adapted), [VllmLLM(engine.llm)]) as bridge:
        assert bridge.sync().verified
    expected = oracle.quantize_all(merged_by_peft(adapted, folder / "merged"))
    for target in ("lm_head", "embed_tokens"):
        with pytest.raises(RefusedError, match=r"ties lm_head\.weight"):
            Bridge(
                ModuleSource(adapt(architectures.load(folder), target_modules=[target])), [VllmLLM(engine.llm)]
            ).sync()
    oracle.assert_same(served_tensors(engine, folder), expected)


def test_vllm_gets_the_merged_weights_and_no_head_that_an_adapter_has_untied(tmp_path):
    tiny.write(tmp_path, "qwen3", tie_word_embeddings=True)
    alone(_into_an_engine_that_ties_its_head, tmp_path)
