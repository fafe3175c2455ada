from collections import OrderedDict

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from examples import training_loop
from fp8sync.adapters.checkpoint import export_checkpoint
from fp8sync.adapters.tensors import ShardSink, shards_of
from fp8sync.adapters.torch import ModuleSource
from fp8sync.bridge import Bridge, Receiver, Remote
from tests import oracle
from tests.commands import read_checkpoint
from tests.rigs import Collector


def test_the_recipe_for_an_existing_loop():
    with Collector() as collector:
        model = training_loop.train(collector.address)
    oracle.assert_same(collector.versions[3], model.state_dict())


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
    assert converted == {"down_proj.weight": "quantized", "o_proj.weight": "quantized on arrival"}
    export_checkpoint(source, folder / "exported")
    dist.destroy_process_group()


def test_fsdp2_shards_are_quantized_without_a_gather(tmp_path):
    served = oracle.quantize_all(network().state_dict())
    with Receiver(ShardSink(shards_of(served))) as receiver:
        torch.multiprocessing.spawn(_fsdp_rank, (tmp_path, receiver.address), 2)
    final = {name: tensor * -2 for name, tensor in network().state_dict().items()}
    oracle.assert_same(served, oracle.quantize_all(final))
    oracle.assert_same(
        read_checkpoint(tmp_path / "exported"), oracle.quantize_all(final, lambda name: "o_proj" in name)
    )
