"""Shards that end inside a block: FSDP2's rows and FSDP1's flat runs, on three ranks."""

import functools
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from fp8sync.adapters.checkpoint import export_checkpoint
from fp8sync.adapters.module import offer
from fp8sync.adapters.module.exchange import divide
from fp8sync.adapters.tensors import CallbackSink, ShardSink, shards_of
from fp8sync.adapters.torch import ModuleSource
from fp8sync.bridge import Bridge, InputError, Receiver, Remote, SyncError
from tests.support import oracle, oracle_formats
from tests.support.commands import read_checkpoint
from tests.support.stack import quantized

RANKS = 3
SHAPES = {"o_proj": (1000, 384), "down_proj": (128, 1024), "q_proj": (300, 128)}


class Network(torch.nn.Module):
    """FP32 masters. No shard ends on a block, one block lies on all ranks, and the head is tied."""

    def __init__(self):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.embed = torch.nn.Embedding(7, 5)
        self.head = torch.nn.Linear(5, 7, bias=False)
        self.head.weight = self.embed.weight
        self.layers = torch.nn.ModuleDict({name: torch.nn.Linear(*shape[::-1]) for name, shape in SHAPES.items()})
        self.stack = torch.nn.Parameter(torch.empty(2, 3, 5))
        self.register_buffer("counts", torch.arange(4))
        for parameter in self.parameters():
            parameter.data = torch.randn(parameter.shape, generator=generator)
        for name, shape in SHAPES.items():
            self.layers[name].weight.data = oracle.blocky(*shape, generator).float() * 1.001


def version(factor):
    tensors = {name: tensor for name, tensor in Network().state_dict().items() if name != "head.weight"}
    return oracle.quantize_all({name: t * factor if name != "counts" else t for name, t in tensors.items()})


def _fsdp2(model):
    mesh = init_device_mesh("cpu", (RANKS,))
    fully_shard(model.layers["o_proj"], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def _fsdp1(model, **options):
    model.layers["o_proj"] = FullyShardedDataParallel(model.layers["o_proj"], device_id=torch.device("cpu"), **options)
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)


SHARDINGS = {
    "FSDP2": _fsdp2,
    "FSDP1": _fsdp1,
    "FSDP1 with its original parameters": functools.partial(_fsdp1, use_orig_params=True),
    "FSDP1, unsharded": functools.partial(_fsdp1, sharding_strategy=ShardingStrategy.NO_SHARD),
    "FSDP2, offloaded": _fsdp2,
}


def _sync_each_sharding(folder, addresses):
    values = sum(rows * cols for rows, cols in SHAPES.values())
    for (kind, shard), address in zip(SHARDINGS.items(), addresses, strict=False):
        model = shard(Network())
        # On one device, an offload can only be played: each shard is taken to lie elsewhere.
        with (
            mock.patch.object(offer, "_is_on", lambda *_, kind=kind: "offloaded" not in kind),
            mock.patch.object(offer.fetching, "BAND_BYTES", 1),
        ):
            source = ModuleSource(model, group=dist.group.WORLD)
        with Bridge(source, [Remote(address)]) as bridge:
            bridge.sync()
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter.mul_(-3)
            report = bridge.start_sync().result() if kind == "FSDP1" else bridge.sync()
        assert set(report.converted.values()) == {"quantized"}, kind
        assert report.bytes_sent <= 1.05 * values, kind
        assert min(report.bytes_by_rank) > 0.15 * values, kind
        export_checkpoint(source, folder / kind, ignore=["q_proj"])


def _follow_fsdp1_through_a_step(address):
    """This strategy leaves the parameters gathered, and in the compute type, after a forward pass."""
    layers = torch.nn.Sequential(*(torch.nn.Linear(200, 200) for _ in range(2)))
    options = {"sharding_strategy": ShardingStrategy.SHARD_GRAD_OP, "mixed_precision": MixedPrecision(torch.bfloat16)}
    policy = ModuleWrapPolicy([torch.nn.Linear])
    model = FullyShardedDataParallel(layers, device_id=torch.device("cpu"), auto_wrap_policy=policy, **options)
    model(torch.ones(200)).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    with FullyShardedDataParallel.summon_full_params(model):
        expected = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    model(torch.ones(200))
    source = ModuleSource(model)
    assert source.compute_dtype == torch.bfloat16
    with Bridge(source, [Remote(address)]) as bridge:
        bridge.sync()
    return expected


def _fail_on_one_rank(address):
    """The others must not be left waiting in the exchange."""
    model = _fsdp1(Network(), use_orig_params=True)
    with Bridge(ModuleSource(model), [Remote(address)], timeout=20) as bridge:
        if dist.get_rank() == 1:
            weight = model.layers["o_proj"].weight
            weight.data = weight.data + 1
        with pytest.raises(SyncError, match=r"rank 1.*left FSDP1's flat buffer") as raised:
            bridge.sync()
    assert isinstance(raised.value, InputError)


def _join_the_group(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=RANKS)


def _rank(rank, folder, addresses):
    _join_the_group(rank, folder)
    _sync_each_sharding(folder, addresses)
    _fail_on_one_rank(addresses[0])
    expected = _follow_fsdp1_through_a_step(addresses[-1])
    if rank == 0:
        torch.save(expected, folder / "stepped.pt")
    dist.destroy_process_group()


def test_three_ranks_send_a_byte_a_value_and_the_engine_equals_the_whole_models_quantization(tmp_path):
    served = {kind: version(0) for kind in SHARDINGS}
    stepped = {}
    receivers = [Receiver(ShardSink(shards_of(tensors))).start() for tensors in served.values()]
    receivers.append(Receiver(CallbackSink(lambda _, tensors: stepped.update(tensors))).start())
    addresses = [receiver.address for receiver in receivers]
    torch.multiprocessing.spawn(_rank, (tmp_path, addresses), RANKS)
    for receiver in receivers:
        receiver.close()
    for kind, tensors in served.items():
        oracle.assert_same(tensors, version(-3))
        exported = read_checkpoint(tmp_path / kind)
        for name in ("layers.down_proj.weight", "layers.down_proj.weight_scale_inv", "embed.weight"):
            assert oracle.same_bits(exported[name], tensors[name]), (kind, name)
    oracle.assert_same(stepped, torch.load(tmp_path / "stepped.pt"))


def _export_each_format(rank, folder):
    _join_the_group(rank, folder)
    for kind in ("FSDP1", "FSDP2"):
        source = ModuleSource(SHARDINGS[kind](Network()), group=dist.group.WORLD)
        for format in oracle_formats.NAMES:
            export_checkpoint(source, folder / kind / format, format=format)
    dist.destroy_process_group()


def test_three_ranks_export_the_whole_models_quantization_in_each_other_format(tmp_path):
    torch.multiprocessing.spawn(_export_each_format, (tmp_path,), RANKS)
    weights = {f"layers.{name}.weight": layer.weight.detach().bfloat16() for name, layer in Network().layers.items()}
    for kind, format in itertools.product(("FSDP1", "FSDP2"), oracle_formats.NAMES):
        spelling = "mxfp4 Quark" if format == "mxfp4" else format
        expected, _ = quantized.quantize(weights, spelling)
        exported = read_checkpoint(tmp_path / kind / format)
        for name, plane in expected.items():
            assert oracle.same_bits(exported[name], plane), (kind, format, name)


@given(st.integers(1, 3), st.integers(1, 700), st.integers(1, 5), st.lists(st.floats(0, 1), max_size=12))
def test_the_ranks_parts_cover_a_tensor_once_and_cut_no_block(matrices, rows, cols, fractions):
    shape = torch.Size((matrices, rows, cols))
    cuts = [0, *sorted(int(fraction * shape.numel()) for fraction in fractions), shape.numel()]
    covered = []
    for start, stop in itertools.pairwise(cuts):
        inner, edges = divide(shape, start, stop)
        assert not inner or (start <= inner.start and inner.stop <= stop)
        for span in sorted(filter(None, [inner, *edges]), key=lambda span: span.start):
            assert span.start % (rows * cols) % (128 * cols) == 0
            covered += span
    assert covered == list(range(shape.numel()))
