"""Sources whose weights are put together, brought from the host, merged or streamed on their way."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from fp8sync import CheckpointSource, compare_formats
from fp8sync.adapters.module import fetching
from fp8sync.adapters.stream import StreamSource
from fp8sync.adapters.tensors import ShardSink, TensorSource, shards_of
from fp8sync.adapters.torch import ModuleSource
from fp8sync.bridge import Bridge, Receiver, Remote
from fp8sync.bridge.payload import buckets
from tests.support import oracle
from tests.support.stack import architectures, rl, tiny
from tests.support.stack.adapted import adapt, merged_by_peft
from tests.support.stack.modules import saved
from tests.support.stack.processes import GPU, Ranks

DEVICE = torch.device("cuda:0" if GPU else "cpu")
KINDS = [
    "FSDP2",
    "FSDP2 on the host",
    "FSDP2 pinned",
    "FSDP2 kept",
    "FSDP1",
    "stream",
    "FSDP2 with LoRA",
    "FSDP2 with LoRA on the host",
]
BUCKET_SIZES = [buckets.BUCKET_BYTES, 1 << 16]  # the model fits the first


def _source(kind, folder):
    """Two ranks cut the 384 rows of most layers inside a block."""
    model = architectures.load(folder).float()
    if kind == "stream":
        return StreamSource(lambda: ((n, t.to(DEVICE)) for n, t in model.named_parameters()), group=dist.group.WORLD)
    if kind == "FSDP1":
        return ModuleSource(FullyShardedDataParallel(model, device_id=DEVICE))
    if "LoRA" in kind:
        model = adapt(model, target_modules="all-linear")
    fully_shard(model, mesh=init_device_mesh(DEVICE.type, (2,)))
    source = ModuleSource(model)
    if "kept" in kind:
        source.keep_weights()
    if kind.endswith(("host", "pinned", "kept")):
        model.to("cpu", non_blocking="host" not in kind)
    return source


def _sync_each(folder, addresses, window):
    buckets.BUCKET_BYTES = fetching.BAND_BYTES = window
    if GPU:
        torch.cuda.set_device(DEVICE)
    dist.init_process_group(
        "nccl" if GPU else "gloo", os.environ["RENDEZVOUS"], rank=int(os.environ["RANK"]), world_size=2
    )
    for kind, address in zip(KINDS, addresses, strict=True):
        source = _source(kind, folder)
        assert source.layout().device == DEVICE, kind
        assert bool(source.layout().feed.buffers) == (
            "LoRA" in kind or "stream" in kind or (GPU and kind.endswith(("host", "pinned")))
        )
        for bound in (1 << 20, None):  # without room for a snapshot, and with
            with Bridge(source, [Remote(address)], timeout=120, staging_bytes=bound) as bridge:
                bridge.sync()
                assert "quantized on arrival" not in bridge.sync().converted.values(), kind


@pytest.mark.parametrize("window", BUCKET_SIZES)
def test_each_kind_is_quantized_on_the_gpu_as_the_whole_model_would_be(tmp_path, window):
    tiny.write(tmp_path, "qwen3")
    merged = merged_by_peft(adapt(architectures.load(tmp_path), target_modules="all-linear"), tmp_path / "merged")
    blank = rl.due_from({name: torch.zeros_like(tensor) for name, tensor in merged.items()})
    served = {kind: copy.deepcopy(blank) for kind in KINDS}
    receivers = [Receiver(ShardSink(shards_of(tensors))).start() for tensors in served.values()]
    Ranks(2, _sync_each, tmp_path, [receiver.address for receiver in receivers], window).results()
    for (kind, tensors), receiver in zip(served.items(), receivers, strict=True):
        receiver.close()
        oracle.assert_same(tensors, rl.due_from(merged if "LoRA" in kind else saved(tmp_path)))


def test_formats_are_compared_on_the_gpu_as_on_the_cpu(tmp_path):
    rl.write_model(tmp_path, "qwen3_moe")
    on_gpu, on_cpu = (compare_formats(CheckpointSource(tmp_path), device=device).formats for device in (None, "cpu"))
    for name, cost in on_cpu.items():
        assert on_gpu[name].bytes == cost.bytes and on_gpu[name].kl == pytest.approx(cost.kl, rel=0.05, abs=1e-6)


def test_a_table_of_indices_is_narrowed_beside_a_weight_that_a_kernel_casts():
    tensors = {"table": torch.arange(600, device="cuda").view(300, 2) * 3_000_001, "w": torch.randn(256, 256).cuda()}
    served = {"table": torch.zeros_like(tensors["table"], dtype=torch.int32), "w": tensors["w"].bfloat16().zero_()}
    with Receiver(ShardSink(shards_of(served))) as receiver:
        with Bridge(TensorSource(tensors), [Remote(receiver.address)]) as bridge:
            assert bridge.sync().verified
    assert all(torch.equal(served[name], tensor.to(served[name].dtype)) for name, tensor in tensors.items())
