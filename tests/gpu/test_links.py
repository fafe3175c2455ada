"""GPU tensors over every link, into receivers in other processes."""

import contextlib
import os
import signal
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from fp8sync.adapters.checkpoint import export_checkpoint
from fp8sync.adapters.store import Follower, Store
from fp8sync.adapters.tensors import CallbackSink, ShardSink, TensorSource, shards_of
from fp8sync.bridge import Bridge, InputError, PeerError, Receiver, Remote, status_of
from fp8sync.bridge.links.nccl_rounds import Rounds
from fp8sync.bridge.payload import buckets
from fp8sync.bridge.protocol.peer import Peer
from fp8sync.transport import cuda_ipc
from tests.support import oracle
from tests.support.commands import free_address
from tests.support.stack.processes import GPU, Ranks, alone

DEVICE = "cuda" if GPU else "cpu"


def serve(address, folder):
    def keep(_, tensors):
        save_file({name: t.cpu().clone() for name, t in tensors.items() if name != "ballast"}, folder / address[-5:])

    Receiver(CallbackSink(keep, device=DEVICE), address).serve()


class Rollout(contextlib.AbstractContextManager):
    def __init__(self, folder):
        self.address = free_address()
        self._path, environment = Path(folder, self.address[-5:]), {"NCCL_HOSTID": self.address}
        self._ranks = Ranks(1, serve, self.address, folder, environment=environment)
        self._process = self._ranks.processes[0]
        self.pid = self._process.pid

    def __getstate__(self):
        return {key: value for key, value in vars(self).items() if key not in ("_process", "_ranks")}

    def holds(self, tensors):
        oracle.assert_same(load_file(self._path), {name: t for name, t in tensors.items() if name != "ballast"})

    def __exit__(self, *_):
        self._process.kill()


@pytest.fixture(scope="module")
def rollout(tmp_path_factory):
    with Rollout(tmp_path_factory.mktemp("rollout")) as rollout:
        yield rollout


def model(seed):
    return oracle.small_model(seed, DEVICE) | {"table": torch.randn(4096, 1024, device=DEVICE)}


def _three_syncs(rollout, links):
    for link in links:
        tensors = model(0)
        with Bridge(TensorSource(tensors), [Remote(rollout.address)], link=link, staging_bytes=4 << 20) as bridge:
            for seed in (1, 2, 3):
                for name, tensor in model(seed).items():  # in place, then in new storage
                    tensors[name] = tensors[name].copy_(tensor) if seed < 3 else tensor
                assert bridge.sync().engines[0].links == (link,)
                rollout.holds(tensors)


def test_each_link(rollout):
    """The table is four times the staging memory."""
    alone(_three_syncs, rollout, ["cuda_ipc", "nccl", "shm", "tcp"] if GPU else ["shm", "tcp"])


def _from_expandable_segments(rollout):
    _three_syncs(rollout, ["cuda_ipc"])
    assert all(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())


def test_expandable_segments_go_through_staging(rollout):
    alone(_from_expandable_segments, rollout, environment={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})


def _bf16_weights(seed):
    """In FP8 they are larger than a bucket, and than both slots."""
    generator = torch.Generator().manual_seed(seed)
    weights = {f"{layer}.up_proj.weight": oracle.blocky(512, 2048, generator) for layer in range(12)}
    return {name: weight.bfloat16() for name, weight in weights.items()} | {
        "norm.weight": torch.full((70,), 1.0 + seed)
    }


def _serve_in_fp8(address, path):
    tensors = {name: tensor.to(DEVICE) for name, tensor in oracle.quantize_all(_bf16_weights(0)).items()}
    Receiver(ShardSink(shards_of(tensors)), address).serve(versions=2)
    save_file(tensors, path)


def _quantize_into_slots(address):
    tensors = {name: tensor.to(DEVICE) for name, tensor in _bf16_weights(1).items()}
    with (
        mock.patch.object(buckets, "BUCKET_BYTES", 2 << 20),
        mock.patch.object(buckets.Bucketed, "_make") as through_window,
    ):
        bridge = Bridge(TensorSource(tensors), [Remote(address)], staging_bytes=10 << 20)
        assert bridge.sync().engines[0].links == ("cuda_ipc",)
        tensors.update({name: tensor.to(DEVICE) for name, tensor in _bf16_weights(2).items()})
        assert bridge.sync().verified
    assert not through_window.called


def test_bf16_weights_are_quantized_straight_into_shared_slots(tmp_path):
    address = free_address()
    engine = Ranks(1, _serve_in_fp8, address, tmp_path / "served")
    alone(_quantize_into_slots, address)
    engine.results()
    oracle.assert_same(load_file(tmp_path / "served"), oracle.quantize_all(_bf16_weights(2)))


def _quantize_once(addresses):
    tensors = {name: tensor.to(DEVICE) for name, tensor in _bf16_weights(1).items()}
    with (
        mock.patch.object(buckets, "BUCKET_BYTES", 2 << 20),
        mock.patch.object(cuda_ipc, "allocate", side_effect=cuda_ipc.allocate) as allocate,
        mock.patch.object(cuda_ipc, "free", side_effect=cuda_ipc.free) as free,
        Bridge(TensorSource(tensors), list(map(Remote, addresses))) as bridge,
    ):
        for seed in 1, 2:
            tensors.update({name: tensor.to(DEVICE) for name, tensor in _bf16_weights(seed).items()})
            allocate.reset_mock(), free.reset_mock()
            assert not bridge.sync().failed
            assert allocate.call_count == free.call_count == GPU


def test_two_engines_read_one_quantized_copy_which_is_freed_after_the_sync(tmp_path):
    addresses = [free_address(), free_address()]
    engines = [Ranks(1, _serve_in_fp8, address, tmp_path / address[-5:]) for address in addresses]
    alone(_quantize_once, addresses)
    for address, engine in zip(addresses, engines, strict=True):
        engine.results()
        oracle.assert_same(load_file(tmp_path / address[-5:]), oracle.quantize_all(_bf16_weights(2)))


def _fleet(rollouts, store):
    tensors = model(0)
    engines = [*(Remote(rollout.address, link="tcp") for rollout in rollouts), Store(store)]
    with Bridge(TensorSource(tensors), engines, staged="if_room", delta=True) as bridge:
        for _ in range(2):
            tensors["table"][::9, 0] += 1
            report = bridge.sync()
            assert not report.failed and sorted(bool(each.bytes_relayed) for each in report.engines) == [0, 0, 1]
            for rollout in rollouts:
                rollout.holds(tensors)
    with contextlib.closing(Follower(store, [Remote(rollouts[0].address)])) as follower:
        follower.sync(1), follower.sync(2)
    rollouts[0].holds(tensors)
    for link in ["cuda_ipc", "nccl", "shm", "tcp"] if GPU else ["shm"]:
        with contextlib.closing(Bridge(TensorSource(tensors), [Remote(rollouts[0].address)], link=link)) as bridge:
            (probe,) = bridge.probe()
        print("MEASURED", link, probe.bytes_per_second)
        assert probe.error is None and probe.pairs[0].link == link, probe
    rollouts[0].holds(tensors)


def test_relays_a_store_and_probes(rollout, tmp_path):
    with Rollout(tmp_path) as other:
        alone(_fleet, [rollout, other], tmp_path / "store")


def _blocking_nccl(rollout):
    tensors = model(0)
    with pytest.raises(InputError, match="NCCL_COMM_BLOCKING"):
        Bridge(TensorSource(tensors), [Remote(rollout.address)], link="nccl").connect()
    assert Bridge(TensorSource(tensors), [Remote(rollout.address)]).sync().engines[0].links == ("cuda_ipc",)
    rollout.holds(tensors)


def test_nccl_that_would_block_is_refused(rollout):
    alone(_blocking_nccl, rollout, environment={"NCCL_COMM_BLOCKING": "1"})


def _offload(rollout):
    size = 12 << 30  # well above what other tests on this GPU allocate at a time
    tensors = model(0) | {"ballast": torch.ones(size, dtype=torch.uint8, device="cuda")}
    storage = tensors["ballast"].untyped_storage()
    with Bridge(TensorSource(tensors), [Remote(rollout.address)]) as bridge:
        for explicit in (True, False):
            bridge.sync()
            before = torch.cuda.mem_get_info()[0]
            if explicit:
                bridge.release()
            storage.resize_(0)
            torch.cuda.empty_cache()
            time.sleep(0 if explicit else 1)
            print("MEASURED freed", explicit, (torch.cuda.mem_get_info()[0] - before) / size)
            assert torch.cuda.mem_get_info()[0] - before > size * 0.7
            with pytest.raises(InputError, match="ballast has been freed"):
                bridge.sync()
            storage.resize_(size)
        for fill in (2, 3):  # freed and allocated again at once, most likely at the same address
            bridge.sync()
            storage.resize_(0)
            torch.cuda.empty_cache()
            storage.resize_(size)
            tensors["ballast"].fill_(fill)
        bridge.sync()


def test_memory_that_the_trainer_frees_is_freed(rollout):
    """Verification would notice a stale mapping."""
    alone(_offload, rollout)


def _die_during_the_pull(rollout):
    def post_and_die(peer, request, payload=None):
        post(peer, request, payload)
        if type(request).__name__ == "Grant" and grants:
            time.sleep(0.001)
            os.kill(os.getpid(), signal.SIGKILL)

    tensors, post = model(0) | {"ballast": torch.ones(8 << 30, dtype=torch.uint8, device="cuda")}, Peer.post
    with (
        mock.patch.object(Peer, "post", post_and_die),
        Bridge(TensorSource(tensors), [Remote(rollout.address)]) as bridge,
    ):
        for grants in (0, 1):  # noqa: B007
            bridge.sync()


def test_a_receiver_outlives_a_trainer_that_dies_during_the_pull(rollout):
    with pytest.raises(EOFError):
        alone(_die_during_the_pull, rollout)
    assert not status_of(Remote(rollout.address)).whole
    alone(_three_syncs, rollout, ["cuda_ipc"])


def _relay_and_deaths(rollouts):
    tensors, send = model(0), Rounds.send
    engines = [Remote(rollout.address) for rollout in rollouts]

    def signal_during_exchange(rollout, number):
        def interrupted(*arguments):
            with contextlib.suppress(ProcessLookupError):
                os.kill(rollout.pid, number)
            send(*arguments)

        return mock.patch.object(Rounds, "send", interrupted)

    for engine in engines:
        status_of(engine)
    with Bridge(TensorSource(tensors), engines, link="nccl", staging_bytes=4 << 20, timeout=20) as bridge:
        report = bridge.sync()
        assert not report.failed and report.bytes_sent == 3 * report.bytes_by_rank[0]
        for rollout in rollouts:
            rollout.holds(tensors)
        tensors.update(model(1))
        with signal_during_exchange(rollouts[1], signal.SIGKILL):
            report = bridge.sync()
        print("MEASURED a sync with a killed relay", report.seconds, report.failed)
        assert list(report.failed) == [rollouts[1].address]
        rollouts[0].holds(tensors), rollouts[2].holds(tensors)
    with Bridge(TensorSource(tensors), engines[:1], link="nccl", timeout=6) as bridge:
        bridge.sync()
        began = time.monotonic()
        with signal_during_exchange(rollouts[0], signal.SIGSTOP), pytest.raises(PeerError, match="timed out"):
            bridge.sync()
        print("MEASURED a stopped NCCL peer at timeout 6", time.monotonic() - began)
        os.kill(rollouts[0].pid, signal.SIGCONT)
        tensors.update(model(2))
        bridge.sync()
        rollouts[0].holds(tensors)


def test_nccl_relays_to_replicas_and_outlives_dead_ones(tmp_path):
    with Rollout(tmp_path) as first, Rollout(tmp_path) as second, Rollout(tmp_path) as third:
        alone(_relay_and_deaths, [first, second, third])


def _deltas(rollout):
    for on_host in (False, True):
        tensors = model(0)
        with Bridge(
            TensorSource(tensors), [Remote(rollout.address)], link="tcp", delta=True, delta_base_on_host=on_host
        ) as bridge:
            full = bridge.sync().bytes_sent
            for _ in range(2):
                for name in ("table", "a.kv_proj.weight", "embed.weight"):
                    raw = tensors[name].view(torch.uint8)
                    raw ^= (torch.rand(raw.shape, device=DEVICE) < 0.003).to(torch.uint8) << 7
                assert bridge.sync().bytes_sent <= 0.015 * full
                rollout.holds(tensors)
            tensors.update(model(1))
            assert 0.9 * full < bridge.sync().bytes_sent <= 1.02 * full
            rollout.holds(tensors)


def test_deltas(rollout):
    alone(_deltas, rollout)


def _export(folder):
    tensors = model(0) | {"c.up_proj.weight": torch.zeros(128, 128, dtype=torch.bfloat16, device=DEVICE)}
    del tensors["a.kv_proj.weight"], tensors["a.kv_proj.weight_scale_inv"]
    export_checkpoint(TensorSource(tensors), folder)
    oracle.assert_same(load_file(folder / "model.safetensors"), tensors)


def test_a_checkpoint_is_exported_from_gpu_memory(tmp_path):
    alone(_export, tmp_path / "out")
