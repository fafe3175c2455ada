"""Megatron-Bridge's LoRA, merged on the way. The oracle is Megatron-Bridge's own export, which gathers and merges."""

import functools
import os

import pytest
import torch

from fp8sync.adapters.checkpoint import export_checkpoint
from fp8sync.adapters.megatron import MegatronSource
from fp8sync.bridge import Bridge, InputError, RefusedError, Remote
from fp8sync.bridge.payload import buckets
from tests.support import oracle
from tests.support.commands import read_checkpoint
from tests.support.rigs import Collector
from tests.support.stack import tiny
from tests.support.stack.processes import Ranks, alone
from tests.support.stack.trainer import CudaMeansCpu, Trainer, blockwise_tensor


def adapted(folder, settings, method="lora.LoRA", **options):
    """A trainer whose factors have few bits, so that their product is the same in any order of summation."""
    import megatron.bridge.peft.canonical_lora
    import megatron.bridge.peft.dora
    import megatron.bridge.peft.lora

    trainer = Trainer(folder, fp8=False, **settings)
    kind = functools.reduce(getattr, method.split("."), megatron.bridge.peft)
    with CudaMeansCpu():
        trainer.model = kind(dim=4, alpha=8, **options)(trainer.model)
    trainer.factors = [each for name, each in trainer.model[0].named_parameters() if ".adapter." in name]
    generator = torch.Generator().manual_seed(int(os.environ["RANK"]))
    for factor in trainer.factors:
        factor.data = (torch.randint(-3, 4, factor.shape, generator=generator) / 32).to(factor.dtype)
    return trainer


def _offload_a_factor_on_the_last_rank(trainer, bridge):
    """The others must not be left waiting in the factors' gather."""
    storage = trainer.factors[-1].untyped_storage()
    saved = storage.clone()
    if int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
        storage.resize_(0)
    with pytest.raises(InputError, match=r"LoRA adapter of .* has been freed"):
        bridge.sync()
    storage.resize_(saved.nbytes()).copy_(saved)


def _sync_twice(folder, settings, options, address):
    buckets.BUCKET_BYTES = 1 << 16  # so that the shards are merged in buckets, as a real model's are
    trainer = adapted(folder, settings, **options)
    source = MegatronSource(trainer.model, trainer.bridge)
    with Bridge(source, [Remote(address)]) as bridge:
        bridge.sync()
        _offload_a_factor_on_the_last_rank(trainer, bridge)
        for factor in trainer.factors:
            factor.data.mul_(2)
        before = [each.clone() for each in trainer.model[0].parameters()]
        report = bridge.sync()
    assert all(map(torch.equal, before, trainer.model[0].parameters()))
    export_checkpoint(source, folder / "exported")
    return report.converted, trainer.export("bf16")


@pytest.mark.parametrize(
    ("family", "ranks", "settings", "options"),
    [
        ("qwen3", 2, {"tp": 2}, {}),
        ("qwen3", 2, {"pp": 2}, {"target_modules": ["linear_qkv"]}),
        ("qwen3_moe", 1, {}, {}),
        ("qwen3_moe", 2, {"tp": 2, "ep": 2, "etp": 1}, {"share_expert_adapters": False}),
    ],
    ids=str,
)
def test_shards_are_merged_as_megatron_bridge_merges_them(tmp_path, family, ranks, settings, options):
    base = tiny.write(tmp_path, family)
    with Collector() as collector:
        converted, expected = Ranks(ranks, _sync_twice, tmp_path, settings, options, collector.address).results()[0]
    oracle.assert_same(collector.latest, expected)
    oracle.assert_same(read_checkpoint(tmp_path / "exported"), oracle.quantize_all(expected))
    changed = [name for name in base if not oracle.same_bits(base[name], expected[name])]
    assert changed and converted == dict.fromkeys(changed, "merged")


def _with_an_fp8_base(folder):
    trainer = adapted(folder, {}, target_modules=["linear_fc2"])
    layer = trainer.model[0].module.decoder.layers[0].mlp.linear_fc2
    data, scales = oracle.quantize(layer.to_wrap.weight)
    layer.to_wrap._parameters["weight"] = blockwise_tensor(layer.to_wrap.weight)
    update = layer.adapter.linear_out.weight.float() @ layer.adapter.linear_in.weight.float()
    expected = (oracle.dequantize(data, scales) + 2 * update).bfloat16()
    offered = dict(MegatronSource(trainer.model, trainer.bridge))
    assert oracle.same_bits(offered["model.layers.0.mlp.down_proj.weight"], expected)
    with pytest.raises(RefusedError, match=r"rounded away in model\.layers\.0\.mlp\.down_proj\.weight: "):
        export_checkpoint(MegatronSource(trainer.model, trainer.bridge), folder / "exported")


@pytest.mark.newest_megatron
def test_an_fp8_base_is_dequantized_for_the_merge_and_not_quantized_again(tmp_path):
    tiny.write(tmp_path, "qwen3")
    alone(_with_an_fp8_base, tmp_path)


def _refusals(folder):
    for settings, method, options, reason in [
        ({"tp": 2}, "lora.LoRA", {}, "experts that are cut"),
        ({"tp": 2}, "dora.DoRA", {"target_modules": ["linear_proj"]}, "linear_proj has a DoRALinear"),
        ({"tp": 2}, "canonical_lora.CanonicalLoRA", {"target_modules": ["linear_q"]}, "LoRALinearSplitQKV"),
    ]:
        trainer = adapted(folder, dict(settings), method, **options)
        with pytest.raises(InputError, match=reason):
            MegatronSource(trainer.model, trainer.bridge)


def test_what_cannot_be_merged_is_refused_by_name(tmp_path):
    tiny.write(tmp_path, "qwen3_moe")
    Ranks(2, _refusals, tmp_path).results()
