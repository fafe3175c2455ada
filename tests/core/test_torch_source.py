import itertools
from collections import OrderedDict
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrizations, prune

from examples import training_loop
from fp8sync.adapters.checkpoint import export_checkpoint
from fp8sync.adapters.tensors import ShardSink, named_tensors, shards_of
from fp8sync.adapters.torch import ModuleSource
from fp8sync.bridge import Bridge, InputError, Receiver, Remote
from tests.support import oracle
from tests.support.commands import read_checkpoint
from tests.support.rigs import Collector


def test_the_recipe_for_an_existing_loop():
    with Collector() as collector:
        model = training_loop.train(collector.address)
    oracle.assert_same(collector.versions[4], model.state_dict())


def network():
    torch.manual_seed(0)
    layers = {"down_proj": torch.nn.Linear(256, 512), "o_proj": torch.nn.Linear(512, 301, bias=False)}
    return torch.nn.Sequential(OrderedDict(layers)).bfloat16()


def _fsdp_rank(rank, folder, address):
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    model = fully_shard(network(), mesh=init_device_mesh("cpu", (2,)))
    source = ModuleSource(model)
    with Bridge(source, [Remote(address)]) as bridge:
        bridge.sync()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.mul_(-2)
            model(torch.ones(1, 256).bfloat16())  # leaves the parameters gathered
        converted = bridge.sync().converted
    assert converted == {"down_proj.weight": "quantized", "o_proj.weight": "quantized"}
    export_checkpoint(source, folder / "exported")
    dist.destroy_process_group()


def test_fsdp2_shards_are_quantized_at_the_source_and_exported(tmp_path):
    served = oracle.quantize_all(network().state_dict())
    with Receiver(ShardSink(shards_of(served))) as receiver:
        torch.multiprocessing.spawn(_fsdp_rank, (tmp_path, receiver.address), 2)
    final = {name: tensor * -2 for name, tensor in network().state_dict().items()}
    oracle.assert_same(served, oracle.quantize_all(final))
    oracle.assert_same(
        read_checkpoint(tmp_path / "exported"), oracle.quantize_all(final, lambda name: "o_proj" in name)
    )


def offered(model):
    return dict(named_tensors(ModuleSource(model).layout()))


@pytest.fixture
def one_rank(tmp_path):
    dist.init_process_group("gloo", f"file://{tmp_path}/rendezvous", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def compiled(model):
    return torch.compile(model, backend="eager")


def test_wrappers_in_any_order_leave_no_trace_in_the_names(one_rank):
    expected = network().state_dict()
    for wrappers in itertools.permutations([DistributedDataParallel, compiled, checkpoint_wrapper]):
        model = network()
        model.down_proj = checkpoint_wrapper(compiled(model.down_proj))
        model.o_proj = compiled(checkpoint_wrapper(model.o_proj))
        for wrap in wrappers:
            model = wrap(model)
        oracle.assert_same(offered(model), expected)


def test_a_child_that_is_really_called_module_keeps_its_name(one_rank):
    model = torch.nn.ModuleDict({"module": torch.nn.ModuleDict({"module": network()})})
    assert "module.module.o_proj.weight" in model.state_dict()
    oracle.assert_same(offered(DistributedDataParallel(compiled(model))), model.state_dict())


def test_a_value_head_goes_beside_the_models_own_names():
    head = torch.nn.Linear(301, 1)
    model = torch.nn.ModuleDict({"pretrained_model": compiled(network()), "v_head": compiled(head)})
    expected = network().state_dict() | head.state_dict(prefix="v_head.")
    oracle.assert_same(offered(model), expected)
    # TRL's wrapper leaves `pretrained_model` out of the keys itself.
    model.state_dict = lambda **options: (
        model.pretrained_model.state_dict(**options) | head.state_dict(prefix="v_head.")
    )
    oracle.assert_same(offered(model), expected)


def test_tied_weights_go_once_and_only_while_they_share_memory():
    model = torch.nn.ModuleDict({"embed": torch.nn.Embedding(8, 4), "head": torch.nn.Linear(4, 8, bias=False)})
    model.head.weight.data = model.embed.weight.data
    source = ModuleSource(model)
    with Collector() as collector, Bridge(source, [Remote(collector.address)]) as bridge:
        bridge.sync()
        model.head.weight.data = model.embed.weight.data + 1
        bridge.sync()
    oracle.assert_same(collector.versions[1], {"embed.weight": model.embed.weight})
    oracle.assert_same(collector.versions[2], model.state_dict())


def test_the_layout_is_one_object_while_only_values_and_addresses_change():
    model = network()
    source = ModuleSource(model)
    layout = source.layout()
    model.o_proj.weight.data = model.o_proj.weight.data * 2
    assert source.layout() is layout
    oracle.assert_same(dict(named_tensors(layout)), model.state_dict())


@pytest.mark.parametrize("stage", ["made", "connected", "synced"])
def test_an_offload_frees_the_old_storage(stage):
    model = network()
    model.register_buffer("counts", torch.arange(4.0))
    source = ModuleSource(model)
    with Collector() as collector, Bridge(source, [Remote(collector.address)]) as bridge:
        if stage != "made":
            bridge.connect()
        if stage == "synced":
            bridge.sync()
        storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in model.state_dict().values()]
        for parameter in model.parameters():
            parameter.data = parameter.data * 2
        model.counts = model.counts * 2
        assert all(storage.expired() for storage in storages)
        version = bridge.sync().version
    oracle.assert_same(collector.versions[version], model.state_dict())


@pytest.mark.parametrize("is_trained", [False, True])
def test_weights_that_were_kept_over_an_offload_are_read_unless_the_model_has_changed(is_trained):
    model = network()
    source = ModuleSource(model)
    with Collector() as collector, Bridge(source, [collector.engine]) as bridge:
        source.keep_weights()
        storages = [StorageWeakRef(parameter.untyped_storage()) for parameter in model.parameters()]
        for parameter in model.parameters():
            parameter.data = parameter.data * (1 + is_trained)
        bridge.sync()
        oracle.assert_same(collector.latest, model.state_dict())
        assert all(storage.expired() == is_trained for storage in storages)
        source.let_go()
        assert all(storage.expired() for storage in storages)


def _swap_children(model):
    model.other, model.down_proj = model.down_proj, model.other


CHANGES = {
    "nothing": lambda model: None,
    "a new parameter": lambda model: setattr(model.other, "weight", torch.nn.Parameter(model.other.weight * 2)),
    "new data": lambda model: setattr(model.other.weight, "data", model.other.weight.data * 2),
    "another type": lambda model: model.other.float(),
    "a new module": lambda model: setattr(model, "other", torch.nn.Linear(256, 512).bfloat16()),
    "swapped modules": _swap_children,
    "a further buffer": lambda model: model.other.register_buffer("count", torch.ones(3)),
    "a dropped bias": lambda model: setattr(model.other, "bias", None),
    "a transposed weight": lambda model: setattr(model.other.weight, "data", model.other.weight.data.T.contiguous().T),
    "a hook": lambda model: model.register_state_dict_post_hook(
        lambda _, state, *rest: state.__delitem__("other.bias")
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_warm_sync_reads_no_state_dict_and_still_follows_every_change(change):
    model = network()
    model.other = torch.nn.Linear(256, 512).bfloat16()
    with Collector() as collector, Bridge(ModuleSource(model), [collector.engine]) as bridge:
        bridge.sync()
        CHANGES[change](model)
        bridge.sync()
        oracle.assert_same(collector.latest, model.state_dict())
        model.down_proj.bias.data += 1
        with mock.patch.object(model, "state_dict", wraps=model.state_dict) as state_dict:
            bridge.sync()
    assert state_dict.called == (change == "a hook")
    oracle.assert_same(collector.latest, model.state_dict())


def test_a_buffer_whose_strides_change_at_the_same_address_is_read_anew():
    model = network()
    model.register_buffer("table", torch.arange(16.0).view(4, 4))
    source = ModuleSource(model)
    before = source.layout()
    with Collector() as collector, Bridge(source, [Remote(collector.address)]) as bridge:
        bridge.sync()
        model.table.t_()
        bridge.sync()
    oracle.assert_same(collector.versions[2], model.state_dict())
    with pytest.raises(InputError, match="table has changed"):
        before.locate()


class Packed(torch.Tensor):
    """As a quantization library's tensors are: their storage is not their values."""


def _on_meta(layer):
    layer.to("meta")


def _emptied(layer):
    layer.weight.data = torch.empty(0)


def _freed(layer):
    layer.weight.untyped_storage().resize_(0)


def _packed(layer):
    layer.weight = torch.nn.Parameter(layer.weight.detach().as_subclass(Packed))


def _with_lora(layer):
    layer.lora_A = torch.nn.Parameter(torch.ones(2, 512))


def _pruned(layer):
    prune.random_unstructured(layer, "weight", 0.5)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (_on_meta, "meta device"),
        (_emptied, "empty"),
        (_freed, "freed"),
        (_packed, "Packed"),
        (_with_lora, "LoRA"),
        (_pruned, "parametrized"),
        (parametrizations.weight_norm, "parametrized"),
    ],
)
def test_weights_that_cannot_be_read_are_refused_by_name(spoil, reason):
    model = network()
    earlier = ModuleSource(model)
    spoil(model.o_proj)
    with pytest.raises(InputError, match=f"o_proj.*{reason}"):
        ModuleSource(model)
    with pytest.raises(InputError, match="o_proj"):
        earlier.layout().locate()


def _refuse_part_of_fsdp1(rank):
    for use_orig_params in (False, True):
        model = FullyShardedDataParallel(network(), device_id=torch.device("cpu"), use_orig_params=use_orig_params)
        if rank == 0:  # the other rank would never join a collective
            for part in (model.module, model.module.o_proj):
                with pytest.raises(InputError, match="FSDP1"):
                    ModuleSource(part)


def _read_the_compute_type(rank):
    mesh = init_device_mesh("cpu", (2,))
    model = network().float()
    fully_shard(model.o_proj, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.float16))
    fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.float32))
    assert ModuleSource(compiled(model)).compute_dtype == torch.float16  # most of the weights'
    assert ModuleSource(model, compute_dtype=torch.bfloat16).compute_dtype == torch.bfloat16
    assert ModuleSource(fully_shard(network(), mesh=mesh)).compute_dtype is None


def stacks():
    """Sizes that two ranks share unevenly, or that leave one of them nothing."""
    generator = torch.Generator().manual_seed(0)
    shapes = {"odd": (3, 5, 7), "single": (1, 1, 1), "deep": (2, 3, 4, 5)}
    return torch.nn.ParameterDict({name: torch.randn(shape, generator=generator) for name, shape in shapes.items()})


def _send_shards_of_each_dimension(address):
    mesh = init_device_mesh("cpu", (2,))
    for dimension in range(3):
        model = stacks()
        for name, whole in model.items():
            model[name] = distribute_tensor(whole.detach(), mesh, [Shard(dimension)])
        with Bridge(ModuleSource(model), [Remote(address)]) as bridge:
            bridge.sync()


def _two_ranks(rank, folder, address):
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    _refuse_part_of_fsdp1(rank)
    _read_the_compute_type(rank)
    _send_shards_of_each_dimension(address)
    dist.destroy_process_group()


def test_on_two_ranks_a_part_of_fsdp1_is_refused_and_dtensors_go_however_they_are_cut(tmp_path):
    with Collector() as collector:
        torch.multiprocessing.spawn(_two_ranks, (tmp_path, collector.address), 2)
    assert len(collector.versions) == 3
    for tensors in collector.versions.values():
        oracle.assert_same(tensors, stacks().state_dict())


def test_a_compute_type_that_is_no_float_is_refused():
    with pytest.raises(InputError, match="compute_dtype"):
        ModuleSource(network(), compute_dtype=torch.int8)
