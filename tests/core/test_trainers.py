"""What trainers do around a sync: replicate a model, offload on one rank, step meanwhile, or fake-quantize."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.ao.nn import qat
from torch.ao.quantization import disable_fake_quant, enable_fake_quant, get_default_qat_qconfig
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

from fp8sync.adapters import stream
from fp8sync.adapters.lora import lies_on_grid
from fp8sync.adapters.stream import StreamSource
from fp8sync.adapters.torch import ModuleSource
from fp8sync.bridge import Bridge, InputError, Remote
from fp8sync.bridge.formats import Format
from tests.support import oracle, oracle_formats
from tests.support.rigs import Collector, on_ranks

CPU = torch.device("cpu")


def layer():
    """Two ranks cut its rows inside a block."""
    torch.manual_seed(0)
    return torch.nn.Linear(256, 384, bias=False)


def _sync_under_ddp(address):
    model = DistributedDataParallel(layer())
    with Bridge(ModuleSource(model), [Remote(address)]) as bridge:
        assert all(all(bridge.sync().bytes_by_rank) for _ in range(3))
        assert len(bridge.sync().bytes_by_rank) == 2


@contextlib.contextmanager
def _freed_on_the_second_rank(shard):
    storage = shard.untyped_storage()
    saved = storage.clone()
    if dist.get_rank() == 1:
        storage.resize_(0)
    with pytest.raises(InputError, match=r"rank 1.*weight.* freed"):
        yield
    storage.resize_(saved.nbytes()).copy_(saved)


def _offload_on_one_rank(model, shard, address):
    with _freed_on_the_second_rank(shard):
        bridge = Bridge(ModuleSource(model), [Remote(address)], timeout=20)
        bridge.connect()
    with bridge:
        for call in (bridge.connect, bridge.sync, bridge.start_sync):
            with _freed_on_the_second_rank(shard):
                call()
        bridge.sync()


def _step_during_a_sync(model, address):
    """The fused optimizer counts no write. It steps once the source's collectives are over."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    model(torch.ones(1, 256)).sum().backward()
    source = ModuleSource(model)
    with Bridge(source, [Remote(address)]) as bridge:
        layout = source.layout()
        exchange = layout.exchange
        with mock.patch.object(layout, "exchange", lambda: (exchange(), optimizer.step())):
            with pytest.raises(InputError, match="changed during the sync"):
                bridge.sync()
        bridge.sync()


def _two_ranks(rank, folder, address, other_address):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    _sync_under_ddp(address)
    fsdp2 = fully_shard(layer(), mesh=init_device_mesh("cpu", (2,)))
    _offload_on_one_rank(fsdp2, fsdp2.weight.to_local(), address)
    fsdp1 = FullyShardedDataParallel(layer(), device_id=CPU)
    _offload_on_one_rank(fsdp1, next(fsdp1.parameters()), address)
    for model in (fsdp2, fsdp1, DistributedDataParallel(layer())):
        _step_during_a_sync(model, other_address)
    dist.destroy_process_group()


def test_two_ranks_sync_together_by_default_and_fail_together(tmp_path):
    with Collector() as collector, Collector() as stepped:
        torch.multiprocessing.spawn(_two_ranks, (tmp_path, collector.address, stepped.address), 2)
    assert len(collector.versions) == 6 and len(stepped.versions) == 3
    for tensors in collector.versions.values():
        oracle.assert_same(tensors, layer().state_dict())


def test_the_revision_shows_writes_and_nothing_else():
    model = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(40)))
    revision = ModuleSource(model).layout().revision
    before = revision()
    model(torch.ones(128)).sum().backward()
    assert revision() == before
    for parameter in model.parameters():
        parameter.data.mul_(1.001)
    assert revision() != before
    before = revision()
    with torch.no_grad():
        model[1].bias[7] = 0  # in no sample
    assert revision() != before


def test_a_layer_is_refused_for_as_long_as_it_fake_quantizes():
    model = torch.nn.ModuleDict({"o_proj": qat.Linear(8, 8, qconfig=get_default_qat_qconfig())})
    model.apply(disable_fake_quant)
    source = ModuleSource(model)
    model.apply(enable_fake_quant)
    with pytest.raises(InputError, match=r"o_proj is a Linear that fake-quantizes"):
        source.layout()


@pytest.mark.parametrize("format", oracle_formats.NAMES)
def test_a_dequantized_weight_lies_on_its_formats_grid_and_a_trained_one_on_none(format):
    weight = (torch.randn(256, 512, generator=torch.Generator().manual_seed(0)) * 0.02).bfloat16()
    values = oracle_formats.dequantize(format, oracle_formats.quantize(format, weight))
    dequantized = torch.as_tensor(values).bfloat16()
    assert lies_on_grid(dequantized, Format.named(format))
    assert not lies_on_grid(weight, Format.named(format))
    assert not lies_on_grid(torch.zeros_like(weight), Format.named(format))
    if format == "mxfp4":
        assert lies_on_grid(dequantized.T[None], Format.named(format).transposed())
    if format in ("mxfp4", "nvfp4"):  # only the first has nothing but values that FP8 has too
        assert lies_on_grid(dequantized, Format.named("fp8-block")) == (format == "mxfp4")


@pytest.mark.parametrize(
    ("pairs", "reason"),
    [
        (lambda: ((f"w{n}", torch.ones(1)) for n in itertools.count()), "100 tensors or 2 TiB at w100:"),
        (lambda: itertools.repeat(("w", torch.ones(1))), "w twice"),
        (lambda: itertools.repeat(("w", None)), "not a plain tensor"),
        (lambda: [("w" * 2000, torch.ones(1))], "2,000 characters"),
    ],
)
def test_a_stream_is_stopped_at_the_limits_in_any_pass(monkeypatch, pairs, reason):
    monkeypatch.setattr(stream, "MAX_TENSORS", 100)
    with pytest.raises(InputError, match=reason):
        StreamSource(pairs).layout()
    passes = iter([[("first", torch.ones(1))], pairs()])
    with Collector() as collector, pytest.raises(InputError, match=reason):
        with Bridge(StreamSource(passes.__next__), [collector.engine]) as bridge:
            bridge.sync()
    assert not collector.versions


def test_a_rank_with_a_bad_pair_goes_on_gathering_and_all_raise():
    def sync(group):
        def gathered():
            for name in "abc":
                tensor = torch.ones(4)
                group.allreduce(tensor).wait()
                yield name, None if (name, group.rank()) == ("a", 1) else tensor

        Bridge(StreamSource(gathered, group=group), [collector.engine]).connect()

    with Collector() as collector:
        errors = on_ranks(2, sync)
    assert all(isinstance(error, InputError) and "rank 1: 'a' is a NoneType" in str(error) for error in errors)
