"""Syncs that send only the bytes that have changed."""

from unittest import mock

import numpy as np
import pytest
import torch

from fp8sync.adapters.tensors import ShardSink, TensorSource, shards_of
from fp8sync.bridge import Bridge, PeerError, Receiver, Remote, VerificationError
from fp8sync.bridge.kernels import delta
from fp8sync.bridge.links.slots import HostPacker
from tests.support import oracle, tables
from tests.support.rigs import Collector


def model(seed=0):
    data = torch.randint(0x70, (3000, 2000), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
    return oracle.small_model(seed) | {"big": data.view(oracle.E4M3), "big_scale_inv": torch.ones(24, 16)}


def change(tensors, share, seed=0):
    """Flip the top bit of about this share of the bytes, which never makes a NaN of these weights."""
    generator = torch.Generator().manual_seed(seed)
    for tensor in tensors.values():
        if tensor.dtype in (oracle.E4M3, torch.bfloat16):
            raw = tensor.view(torch.uint8)
            raw ^= (torch.rand(raw.shape, generator=generator) < share).to(torch.uint8) << 7


def test_frames_that_are_read_ahead_as_on_a_gpu_are_never_those_of_the_sync_before(monkeypatch):
    use = HostPacker.use

    def with_a_buffer_ahead(packer, memory, slots):
        use(packer, memory, slots)
        packer._on_gpu = torch.empty_like(memory)

    monkeypatch.setattr(HostPacker, "use", with_a_buffer_ahead)
    monkeypatch.setitem(delta._CHUNK_BYTES, "cpu", 1 << 18)
    tensors = model()
    with (
        Collector() as collector,
        Bridge(TensorSource(tensors), [collector.engine], delta=True, link="shm", staging_bytes=1 << 20) as bridge,
    ):
        for seed, rows in enumerate([slice(None), slice(1000, 1300), slice(1000, 1300), slice(900, 2900)]):
            tensors["big"][rows] = model(seed + 1)["big"][rows]  # too many changes for a patch
            assert bridge.sync().bytes_sent >= tensors["big"][rows].numel() * 0.8
            oracle.assert_same(collector.latest, tensors)


@pytest.mark.parametrize("options", [{"link": "tcp"}, {"link": "shm"}, {"link": "tcp", "staged": True}], ids=str)
def test_few_changes_cost_little_and_many_cost_no_more_than_a_full_sync(options):
    tensors = model()
    served = model(1)
    strided = torch.zeros(3000, 2100, dtype=oracle.E4M3)
    served["big"] = strided[:, 3:2003]
    with (
        Receiver(ShardSink(shards_of(served))) as receiver,
        Bridge(
            TensorSource(tensors), [Remote(receiver.address)], delta=True, staging_bytes=1 << 20, **options
        ) as bridge,
    ):
        full = bridge.sync().bytes_sent
        assert full == sum(tensor.nbytes for tensor in tensors.values())
        # The share of the bytes that change, and the most that may be sent, as a share of a full sync.
        steps = [(0.003, 0.015), (0, 0.001), (1, 1.02), (0.003, 0.015), (0.16, 1.02)]
        for seed, (share, most) in enumerate(steps):
            change(tensors, share, seed)
            assert bridge.sync().bytes_sent <= most * full
            oracle.assert_same(served, tensors)
    assert not strided.view(torch.uint8)[:, :3].any()
    assert not strided.view(torch.uint8)[:, 2003:].any()


def test_a_receiver_on_another_base_gets_a_full_sync():
    tensors = model()
    served = model(1)
    with Receiver(ShardSink(shards_of(served))) as receiver, Collector() as steady, Collector() as late:
        with Bridge(TensorSource(tensors), [Remote(receiver.address), steady.engine], link="tcp", delta=True) as bridge:
            full = bridge.sync().engines[0].bytes_received
            served["norm.weight"][5] += 1
            change(tensors, 0.003)
            bridge.add(late.engine)
            to_altered, to_steady, to_late = (engine.bytes_received for engine in bridge.sync().engines)
    assert to_altered == to_late == full
    assert 60 * to_steady < full
    for got in (served, steady.latest, late.latest):
        oracle.assert_same(got, tensors)


def test_a_patch_that_is_lost_fails_verification_and_the_next_sync_heals():
    tensors = model()
    with Collector() as collector, Bridge(TensorSource(tensors), [collector.engine], link="tcp", delta=True) as bridge:
        bridge.sync()
        change(tensors, 0.003)
        with mock.patch.object(delta, "apply") as lose_patch, pytest.raises(VerificationError):
            bridge.sync()
        assert lose_patch.called
        assert list(collector.versions) == [1]
        assert bridge.sync().version == 2
    oracle.assert_same(collector.latest, tensors)


def test_no_patch_writes_outside_its_tiles():
    """Patches of two random changes, some cut short, to the first four rectangles of a buffer."""
    buffer, tiles, table, views = tables.scatter(0, "cpu", aligned=False)
    before = buffer.clone()
    chance = np.random.default_rng(0)
    applied = 0
    refused = 0
    for _ in range(400):
        offsets = chance.integers(0, 700, 2).astype(np.uint16)
        patch = np.array([2], np.uint32).tobytes() + offsets.tobytes() + chance.bytes(2)
        length = chance.choice([10, 10, 10, 7, 3])
        try:
            delta.apply(memoryview(patch[:length]), range(4), tiles, table)
            applied += 1
        except PeerError:
            refused += 1
    assert applied > 20
    assert refused > 20
    assert not torch.equal(buffer, before)
    # With those four put back, nothing may differ.
    for view, original in zip(views()[:4], views(before), strict=False):
        view.copy_(original)
    assert torch.equal(buffer, before)
