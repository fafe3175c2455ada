"""Trainers whose stored tensors are not plain weights. Each is judged by its own forward pass."""

import contextlib

import pytest
import torch
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

from fp8sync.adapters.checkpoint import export_checkpoint
from fp8sync.adapters.models.quantization import quantization_config
from fp8sync.adapters.tensors import ShardSink, shards_of
from fp8sync.adapters.torch import ModuleSource
from fp8sync.adapters.vllm import VllmLLM
from fp8sync.bridge import Bridge, InputError, Receiver, Remote
from tests.support import oracle
from tests.support.commands import read_checkpoint
from tests.support.rigs import Collector
from tests.support.stack import tiny
from tests.support.stack.adapted import adapt
from tests.support.stack.engines import InProcess, served_tensors
from tests.support.stack.modules import join_ranks
from tests.support.stack.processes import Ranks, alone

TOKENS = torch.arange(20, 44)[None]


def load(folder, **more):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, **{"dtype": torch.float32} | more)


def logits(model):
    with torch.no_grad():
        return model(TOKENS).logits.float()


def distance(folder, tensors, due):
    """Between `due` and the logits of a plain model that holds `tensors`."""
    plain = load(folder)
    assert not plain.load_state_dict(tensors, strict=False).unexpected_keys
    return float((logits(plain) - due).norm() / due.norm())


def step(model):
    model(TOKENS, labels=TOKENS).loss.backward()
    torch.optim.Adam([each for each in model.parameters() if each.requires_grad], lr=0.02).step()


def assert_follows_the_training(folder, model, within=1e-4):
    """Returns the last report, and what was sent."""
    with Collector() as collector, Bridge(ModuleSource(model), [collector.engine]) as bridge:
        bridge.sync()
        assert distance(folder, collector.latest, logits(model)) < within
        step(model)
        assert distance(folder, collector.latest, logits(model)) > 3 * within
        report = bridge.sync()
        assert distance(folder, collector.latest, logits(model)) < within
    return report, collector.latest


def in_four_bits(folder, dtype=torch.float32, **settings):
    from transformers import BitsAndBytesConfig

    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=dtype, **settings)
    return load(folder, quantization_config=four_bits, device_map="cpu", dtype=dtype).train()


@pytest.mark.parametrize(
    "settings",
    [{}, {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": "bfloat16"}],
    ids=["fp4", "nf4 with quantized scales"],
)
def test_qlora_goes_dequantized_and_merged(tmp_path, settings):
    tensors = tiny.write(tmp_path, "qwen3")
    model = adapt(in_four_bits(tmp_path, **settings), target_modules=["q_proj", "down_proj"])
    report, sent = assert_follows_the_training(tmp_path, model, within=0.02)
    assert sent.keys() == tensors.keys()
    assert report.converted["model.layers.0.self_attn.q_proj.weight"] == "merged"
    assert report.converted["model.layers.0.mlp.up_proj.weight"] == "dequantized"


def _qlora_into_vllm(folder):
    model = adapt(in_four_bits(folder, torch.bfloat16, bnb_4bit_quant_type="nf4"), target_modules="all-linear")
    source = ModuleSource(model)
    engine = InProcess(folder, quantization_config(source))
    with Collector() as collector, Bridge(source, [VllmLLM(engine.llm), collector.engine]) as bridge:
        assert bridge.sync().verified
    assert distance(folder, collector.latest, logits(model)) < 0.05
    expected = oracle.quantize_all(collector.latest)
    oracle.assert_same(served_tensors(engine, folder), expected)
    export_checkpoint(source, folder / "exported")
    oracle.assert_same(read_checkpoint(folder / "exported"), expected)


@pytest.mark.exhaustive
def test_qlora_reaches_vllm_and_an_export(tmp_path):
    tiny.write(tmp_path, "qwen3")
    alone(_qlora_into_vllm, tmp_path)


def test_a_part_of_a_four_bit_weight_is_refused(tmp_path):
    tiny.write(tmp_path, "qwen3")
    model = in_four_bits(tmp_path)
    weight = model.model.layers[1].mlp.up_proj.weight
    weight.data = weight.data[: len(weight) // 2]
    with pytest.raises(InputError, match=r"layers\.1\.mlp\.up_proj\.weight is in 4 bits, and sharded"):
        ModuleSource(model)


@pytest.mark.parametrize("is_tied", [False, True], ids=["untied", "tied"])
def test_trainable_tokens_replace_their_rows_and_keep_a_tie(tmp_path, is_tied):
    tensors = tiny.write(tmp_path, "qwen3", tie_word_embeddings=is_tied)
    model = adapt(load(tmp_path), target_modules=["q_proj"], trainable_token_indices=[22, 999, 21])
    _, sent = assert_follows_the_training(tmp_path, model)
    assert sent.keys() == tensors.keys()
    name = "model.embed_tokens.weight"
    assert (sent[name] != tensors[name]).any(1).nonzero().flatten().tolist() == [21, 22, 999]


def in_float8(model):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    return convert_to_float8_training(model, config=config, module_filter_fn=lambda _, name: name != "lm_head")


def test_float8_training_offers_the_weights_that_it_trains(tmp_path):
    tiny.write(tmp_path, "qwen3")
    assert_follows_the_training(tmp_path, in_float8(load(tmp_path)), within=0.2)  # its products are in FP8


def _fsdp_over_tp(model):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    plan = dict.fromkeys(("q_proj", "k_proj", "v_proj"), ColwiseParallel()) | {"o_proj": RowwiseParallel()}
    for layer in model.model.layers:
        parallelize_module(layer.self_attn, mesh["tp"], plan)
    return fully_shard(model, mesh=mesh["dp"])


def _fsdp_over_ep(model):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "ep"))
    for layer in model.model.layers:
        experts = layer.mlp.experts
        for name, stack in list(experts.named_parameters()):
            setattr(experts, name, torch.nn.Parameter(distribute_tensor(stack.data, mesh["ep"], [Shard(0)])))
        fully_shard(experts, mesh=mesh["dp"])
    return fully_shard(model, mesh=init_device_mesh("cpu", (4,)))


def _fsdp(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (4,)))


def _with_tokens(model):
    return adapt(model, target_modules=["q_proj"], trainable_token_indices=[22, 999, 21])


def _send_sharded(folder, addresses):
    from transformers.distributed import DistributedConfig

    join_ranks()
    models = {
        "FSDP2 over TP": _fsdp_over_tp(load(folder)),
        "FSDP2 over EP": _fsdp_over_ep(load(folder)),
        "transformers' TP": load(folder, distributed_config=DistributedConfig(tp_size=4)),
        "float8 over TP": _fsdp_over_tp(in_float8(load(folder))),
        "trainable tokens": _fsdp(_with_tokens(load(folder))),
    }
    for kind, model in models.items():
        source = ModuleSource(model)
        with Bridge(source, [Remote(address) for address in addresses[kind]]) as bridge:
            bridge.sync()
        export_checkpoint(source, folder / kind, format="bf16")
    return {kind: logits(models[kind]) for kind in ("FSDP2 over TP", "transformers' TP", "trainable tokens")}


def test_shards_of_several_kinds_of_parallelism_sync_and_export(tmp_path):
    tensors = tiny.write(tmp_path, "qwen3_moe", num_key_value_heads=4)
    kinds = ["FSDP2 over TP", "FSDP2 over EP", "transformers' TP", "float8 over TP", "trainable tokens"]
    with contextlib.ExitStack() as stack:
        collectors = {kind: stack.enter_context(Collector()) for kind in kinds}
        served = {kind: oracle.quantize_all({name: each * 0 for name, each in tensors.items()}) for kind in kinds}
        in_fp8 = {kind: stack.enter_context(Receiver(ShardSink(shards_of(served[kind])))) for kind in kinds}
        addresses = {kind: [collectors[kind].address, in_fp8[kind].address] for kind in kinds}
        computed, *_ = Ranks(4, _send_sharded, tmp_path, addresses).results()
    for kind in kinds[:-1]:
        oracle.assert_same(collectors[kind].latest, {name: each.float() for name, each in tensors.items()})
        oracle.assert_same(served[kind], oracle.quantize_all(dict(tensors)))
        exported = read_checkpoint(tmp_path / kind)
        assert all(torch.equal(exported[name].float(), each.float()) for name, each in tensors.items())
    for kind, due in computed.items():
        save_file(collectors[kind].latest, tmp_path / "model.safetensors", {"format": "pt"})
        torch.testing.assert_close(logits(load(tmp_path)), torch.as_tensor(due), atol=1e-3, rtol=1e-3)


def _send_uneven(address):
    """The oracle is torch's own placing of a known tensor."""
    join_ranks()
    mesh, model = init_device_mesh("cpu", (2, 2)), torch.nn.Module()
    for name, placements in STRIDED.items():
        model.register_buffer(name, distribute_tensor(COUNTING, mesh, placements, src_data_rank=None))
    with Bridge(ModuleSource(model), [Remote(address)]) as bridge:
        bridge.sync()


COUNTING = torch.arange(5 * 7 * 11.0).reshape(5, 7, 11)
STRIDED = {
    "twice": [_StridedShard(0, split_factor=2), Shard(0)],
    "rows": [Shard(0), _StridedShard(1, split_factor=2)],
    "columns": [_StridedShard(2, split_factor=3), _StridedShard(1, split_factor=2)],
    "alone": [Replicate(), _StridedShard(2, split_factor=2)],
}


def test_uneven_strided_shards_land_where_torch_took_them():
    with Collector() as collector:
        Ranks(4, _send_uneven, collector.address).results()
    oracle.assert_same(collector.latest, dict.fromkeys(STRIDED, COUNTING))
