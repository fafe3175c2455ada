"""ModuleSource against the real transformers, accelerate, PEFT and DeepSpeed. The oracle is the saved checkpoint."""

import json

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

from fp8sync.adapters.models.config import ModelConfig
from fp8sync.adapters.models.parallel import RolloutSizes, TrainerSizes
from fp8sync.adapters.preview.check import check
from fp8sync.adapters.tensors import ShardSink, shards_of
from fp8sync.adapters.torch import ModuleSource
from fp8sync.adapters.transformers import saved_specs
from fp8sync.bridge import Bridge, InputError, Receiver, Remote
from tests.support import oracle
from tests.support.rigs import Collector
from tests.support.stack import architectures, tiny
from tests.support.stack.modules import deepspeed_engine, join_ranks, offered, save, saved
from tests.support.stack.processes import Ranks, alone

CONVERTED = [
    "mixtral",  # renamed, with its experts split
    "minimax_m2",  # a renamed buffer
    "qwen3_vl_moe",  # experts transposed
    "gpt_oss",  # experts stacked as they are
    "gemma4",  # tied, with persistent buffers
    "glm5_next",  # a convolution split
    "hrm_text",  # projections joined
]
# Each with the dimension along which its stacked experts are cut.
SHARDINGS = [("hrm_text", 0), ("qwen3_vl_moe", 0), ("qwen3_vl_moe", 1), ("mixtral", 0), ("mixtral", 1), ("mixtral", 2)]


@pytest.mark.parametrize("model_type", CONVERTED)
def test_a_model_is_offered_as_its_checkpoint_has_it(tmp_path, model_type):
    built = architectures.write(tmp_path, model_type)
    checkpoint = saved(tmp_path)
    oracle.assert_same(offered(built), checkpoint)

    # Loading may widen a tensor to FP32.
    model = architectures.load(tmp_path)
    loaded = offered(model)
    oracle.assert_same({name: tensor.to(checkpoint[name].dtype) for name, tensor in loaded.items()}, checkpoint)

    # With a tensor that the checkpoint lacks, the way back is found from the checkpoint's own names.
    model.score = torch.nn.Linear(4, 1, bias=False)
    oracle.assert_same(offered(model), loaded | {"score.weight": model.score.weight})

    with torch.device("meta"):
        empty = architectures.build(architectures.tiny_config(model_type))
    shapes = {name: tuple(tensor.shape) for name, tensor in checkpoint.items()}
    assert {spec.name: spec.shape for spec in saved_specs(empty)} == shapes

    own = {tensor.data_ptr() for tensor in built.state_dict().values()}
    assert {buffer.data_ptr() for buffer in ModuleSource(built).layout().locate().buffers} == own, "a copy was made"


def test_square_experts_are_transposed_like_any_others(tmp_path):
    model = architectures.write(tmp_path, "qwen3_vl_moe", moe_intermediate_size=256)
    name = "model.language_model.layers.0.mlp.experts.down_proj"
    assert oracle.same_bits(offered(model)[name], model.get_parameter(name).transpose(1, 2))


def test_the_specs_of_a_full_size_model_take_seconds():
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("deepseek_v3"))
    shapes = {spec.name: spec.shape for spec in saved_specs(model)}
    assert shapes["model.layers.60.mlp.experts.255.up_proj.weight"] == (2048, 7168)


def test_a_text_half_goes_under_the_names_of_the_checkpoint_that_it_came_from(tmp_path):
    from transformers import Qwen3_5MoeForCausalLM

    architectures.write(tmp_path, "qwen3_5_moe")
    text = {name: tensor for name, tensor in saved(tmp_path).items() if "visual" not in name}
    oracle.assert_same(offered(Qwen3_5MoeForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)), text)


def test_a_towers_prefix_comes_back(tmp_path):
    architectures.write(tmp_path, "gemma3")
    oracle.assert_same(offered(architectures.load(tmp_path)), saved(tmp_path))


def test_wrappers_inside_a_model_do_not_hide_its_rules(tmp_path):
    model = architectures.write(tmp_path, "qwen3_5_moe")
    text = model.model.language_model
    for index, layer in enumerate(text.layers):
        layer.mlp.experts = torch.compile(layer.mlp.experts, backend="eager")
        text.layers[index] = checkpoint_wrapper(layer)
    model.model.language_model = checkpoint_wrapper(text)
    model.model = checkpoint_wrapper(model.model)
    oracle.assert_same(offered(model), saved(tmp_path))


def test_a_value_head_goes_beside_a_converted_model(tmp_path):
    head = torch.nn.Linear(256, 1)
    model = torch.nn.ModuleDict({"pretrained_model": architectures.write(tmp_path, "mixtral"), "v_head": head})
    oracle.assert_same(offered(model), saved(tmp_path) | head.state_dict(prefix="v_head."))
    assert json.loads(ModuleSource(model).files()["config.json"])["model_type"] == "mixtral"


def test_a_head_that_came_untied_is_offered(tmp_path):
    model = architectures.write(tmp_path, "llama", tie_word_embeddings=True)
    oracle.assert_same(offered(model), saved(tmp_path))
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight * 2)
    oracle.assert_same(offered(model), saved(tmp_path) | {"lm_head.weight": model.lm_head.weight})


def test_the_files_are_the_current_ones(tmp_path):
    architectures.write(tmp_path, "llama")
    model = architectures.load(tmp_path)
    source = ModuleSource(model)
    on_disk = json.loads((tmp_path / "config.json").read_text())
    assert on_disk.items() <= json.loads(source.files()["config.json"]).items()
    model.config.rms_norm_eps = 0.5
    (tmp_path / "tokenizer.json").write_text("{}")
    assert json.loads(source.files()["config.json"])["rms_norm_eps"] == 0.5
    assert source.files()["tokenizer.json"] == b"{}"


def test_what_is_no_move_of_rectangles_is_computed_on_each_sync(tmp_path):
    from transformers.core_model_loading import Interleave, WeightConverter

    model = architectures.write(tmp_path, "llama")
    model._weight_conversions = [WeightConverter("mlp.mixed.weight", "mlp.up_proj.weight", [Interleave(dim=0)])]
    with Collector() as collector, Bridge(ModuleSource(model), [collector.engine]) as bridge:
        for seed in (1, 2):
            architectures.randomize(model, seed)
            bridge.sync()
            oracle.assert_same(collector.latest, save(model, tmp_path / str(seed)))
    assert "model.layers.0.mlp.mixed.weight" in collector.latest


def _send_sharded(folder, address):
    from transformers.core_model_loading import Interleave, WeightConverter

    join_ranks()
    mesh = init_device_mesh("cpu", (2,))
    for model_type, dimension in SHARDINGS:
        model = architectures.load(folder / model_type)
        fully_shard(model, mesh=mesh, shard_placement_fn=lambda p, d=dimension: Shard(d if p.dim() == 3 else 0))
        with Bridge(ModuleSource(model), [Remote(address)]) as bridge:
            bridge.sync()
    model._weight_conversions = [WeightConverter("mixed.weight", "lm_head.weight", [Interleave(dim=0)])]
    with pytest.raises(InputError, match=r"lm_head\.weight is sharded"):
        ModuleSource(model)


def test_fsdp2_shards_go_as_the_checkpoint_has_them(tmp_path):
    for model_type in dict(SHARDINGS):
        architectures.write(tmp_path / model_type, model_type)
    with Collector() as collector:
        Ranks(2, _send_sharded, tmp_path, collector.address).results()
    for (model_type, _), received in zip(SHARDINGS, collector.versions.values(), strict=True):
        oracle.assert_same(received, saved(tmp_path / model_type))


def _offer_sharded_from_a_config(folder):
    join_ranks()
    for model_type in ("mixtral", "qwen2_5_vl"):  # rules that are found by the model's type, and by its class
        model = architectures.build(architectures.tiny_config(model_type))
        checkpoint = save(model, folder / model_type)
        for part in (model.model, model):
            fully_shard(part, mesh=init_device_mesh("cpu", (1,)))
        oracle.assert_same(offered(model), checkpoint)


def test_the_classes_that_fsdp2_makes_do_not_hide_a_models_rules(tmp_path):
    alone(_offer_sharded_from_a_config, tmp_path)


def _quantize_stack(experts, name):
    """Makes a stack of experts FP8, as transformers holds one. Returns its data and scales."""
    pairs = [oracle.quantize(matrix) for matrix in getattr(experts, name)]
    data, scales = map(torch.stack, zip(*pairs, strict=True))
    setattr(experts, name, torch.nn.Parameter(data, requires_grad=False))
    experts.register_buffer(name + "_scale_inv", scales)
    return data, scales


def test_fp8_experts_take_their_scales_along_when_split_or_transposed(tmp_path):
    model = architectures.write(tmp_path / "split", "mixtral")
    _quantize_stack(model.model.layers[0].mlp.experts, "gate_up_proj")
    name = "model.layers.0.block_sparse_moe.experts.2.w3.weight"
    data, scales = oracle.quantize(saved(tmp_path / "split")[name])
    tensors = offered(model)
    assert oracle.same_bits(tensors[name], data) and oracle.same_bits(tensors[name + "_scale_inv"], scales)

    model = architectures.write(tmp_path / "transposed", "qwen3_vl_moe")
    data, scales = _quantize_stack(model.model.language_model.layers[0].mlp.experts, "gate_up_proj")
    name = "model.language_model.layers.0.mlp.experts.gate_up_proj"
    with Collector() as collector, Bridge(ModuleSource(model), [collector.engine]) as bridge:
        bridge.sync()
    assert oracle.same_bits(collector.latest[name], data.mT)
    assert oracle.same_bits(collector.latest[name + "_scale_inv"], scales.mT)


def test_a_model_that_was_dequantized_on_loading_goes_as_the_trainer_has_it(tmp_path):
    architectures.write(tmp_path, "qwen3_moe")
    quantized = oracle.quantize_all({name: tensor.clone() for name, tensor in saved(tmp_path).items()})
    save_file(quantized, tmp_path / "model.safetensors", {"format": "pt"})
    quantization = {"quant_method": "fp8", "weight_block_size": [128, 128], "dequantize": True}
    config = json.loads((tmp_path / "config.json").read_text()) | {"quantization_config": quantization}
    (tmp_path / "config.json").write_text(json.dumps(config))
    expected = {name: tensor for name, tensor in quantized.items() if not name.endswith("_scale_inv")}
    for name, tensor in expected.items():
        if tensor.dtype == oracle.E4M3:
            expected[name] = oracle.dequantize(tensor, quantized[name + "_scale_inv"]).bfloat16()
    oracle.assert_same(offered(architectures.load(tmp_path)), expected)


def _accelerate_compute_types(folder):
    from accelerate import Accelerator

    join_ranks()
    model = architectures.load(folder).float()
    before = ModuleSource(model).compute_dtype
    return before, ModuleSource(Accelerator(mixed_precision="bf16", cpu=True).prepare(model)).compute_dtype


def test_the_compute_type_is_accelerates(tmp_path):
    architectures.write(tmp_path, "llama")
    assert alone(_accelerate_compute_types, tmp_path) == (None, torch.bfloat16)


def _under_deepspeed(folder, address):
    """Also saves the weights after a step at stage 3, as DeepSpeed gathers them."""
    import deepspeed

    join_ranks()
    engine = deepspeed_engine(architectures.load(folder), stage=2)
    source = ModuleSource(torch.compile(engine, backend="eager"), group=dist.group.WORLD)
    assert source.compute_dtype == torch.bfloat16
    with Bridge(source, [Remote(address)]) as bridge:
        bridge.sync()
    engine = deepspeed_engine(architectures.load(folder), stage=3)
    with Bridge(ModuleSource(engine), [Remote(address)]) as bridge:
        bridge.sync()
        tokens = torch.arange(3, 40)[None]
        engine.backward(engine(tokens, labels=tokens).loss)
        engine.step()
        bridge.sync()
    whole = architectures.load(folder)
    with deepspeed.zero.GatheredParameters(engine.parameters()):
        whole.load_state_dict(engine.module.state_dict())
    whole.save_pretrained(folder / "stepped")


def test_deepspeed_is_read_at_stages_two_and_three(tmp_path):
    architectures.write(tmp_path, "mixtral", tie_word_embeddings=True)
    with Collector() as collector:
        Ranks(2, _under_deepspeed, tmp_path, collector.address, environment={"DS_ACCELERATOR": "cpu"}).results()
    stepped = saved(tmp_path / "stepped")
    oracle.assert_same(collector.versions[1], saved(tmp_path))
    oracle.assert_same(collector.versions[2], saved(tmp_path))
    oracle.assert_same(collector.versions[3], stepped)
    assert not oracle.same_bits(stepped["model.embed_tokens.weight"], saved(tmp_path)["model.embed_tokens.weight"])


def _bytes_sent_by_fsdp2(folder, address):
    join_ranks()
    model = fully_shard(architectures.load(folder), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    with Bridge(ModuleSource(model), [Remote(address)]) as bridge:
        return bridge.sync().bytes_by_rank


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_check_predicts_the_bytes_of_each_fsdp2_rank(tmp_path, family):
    tensors = tiny.write(tmp_path, family)
    served = oracle.quantize_all({name: torch.zeros_like(tensor) for name, tensor in tensors.items()})
    with Receiver(ShardSink(shards_of(served))) as receiver:
        sent = Ranks(3, _bytes_sent_by_fsdp2, tmp_path, receiver.address).results()[0]
    oracle.assert_same(served, oracle.quantize_all(tensors))
    assert check(ModelConfig.read(tmp_path), TrainerSizes(fsdp=3), RolloutSizes()).bytes_sent == list(sent)
