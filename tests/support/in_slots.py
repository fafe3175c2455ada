"""Syncs whose pieces are quantized straight into CUDA IPC's slots or a snapshot, on any device that has Triton."""

import contextlib
from unittest import mock

import pytest
import torch

from fp8sync.adapters.tensors import Shard, ShardSink, ShardSource
from fp8sync.bridge import Bridge, DivergedError, Format, Receiver, Remote, VerificationError, kernels
from fp8sync.bridge.formats import dtype_name
from fp8sync.bridge.kernels.tiles import TILE_BYTES
from fp8sync.bridge.memory import Room
from fp8sync.bridge.payload import buckets, routes
from fp8sync.bridge.plan import planner
from tests.support import ipc_driver, oracle, oracle_formats
from tests.support.regions import region

BF16 = Format("bfloat16")
# The embedding is larger than a slot. `d` is cut into three pieces.
SHAPES = {"a": (128, 128), "b-norm": (1, 70), "c": (40, 96), "d": (384, 128), "e-embedding": (1100, 128)}
SHAPES |= {f"f{number}": (128, 128) for number in range(10)} | {"g-norm": (1, 128)}


class Rig:
    def __init__(self, device, format, dtype):
        self.format, self.generator = format, torch.Generator().manual_seed(0)
        self.weights = {name: torch.empty(shape, dtype=dtype, device=device) for name, shape in SHAPES.items()}
        self.weights["f3"] = self.weights["f3"].new_empty(128, 131)[:, 3:]  # not aligned, so in a launch of its own
        held = Format(dtype_name(dtype))
        self.trainer = [Shard(region(name, SHAPES[name], held), self.weights[name]) for name in SHAPES]
        self.engine = {
            name: Shard.empty(region(name, shape, BF16 if "-" in name else format), device)
            for name, shape in SHAPES.items()
        }

    def train(self):
        """New values, in new memory."""
        for weight in self.weights.values():
            weight.set_(weight.untyped_storage().clone(), weight.storage_offset(), weight.shape, weight.stride())
            weight.copy_(oracle_formats.varied(*weight.shape, self.generator))

    def assert_synced(self):
        for name, shard in self.engine.items():
            weight = self.weights[name].cpu().bfloat16()
            if "-" in name:
                expected = [weight]
            elif self.format == "fp8-block":
                expected = oracle.quantize(weight)
            else:
                expected = oracle_formats.quantize(self.format, weight)
            assert all(map(oracle.same_bits, [plane.cpu() for plane in shard.planes], expected)), name


@contextlib.contextmanager
def _connected(device, format, dtype=torch.bfloat16, *, has_room=False):
    rig = Rig(device, format, dtype)
    rig.train()
    with pytest.MonkeyPatch.context() as monkeypatch:
        driver = ipc_driver.install(monkeypatch, device)
        monkeypatch.setattr(buckets, "BUCKET_BYTES", 40_000)
        monkeypatch.setattr(routes, "room_on", lambda device: Room(has_room << 40, 0))
        monkeypatch.setattr(planner, "MOST_QUANTIZED_VALUES", 128 * 128)
        with (
            Receiver(ShardSink(list(rig.engine.values()))) as receiver,
            Bridge(ShardSource(rig.trainer), [Remote(receiver.address)]) as bridge,
        ):
            monkeypatch.setattr(
                buckets.Bucketed, "_make", mock.Mock(side_effect=AssertionError("went through the route's buffer"))
            )
            yield rig, driver, bridge


def check_syncs(device, format, dtype=torch.bfloat16):
    """Slots are a quarter of the free memory each, which changes between the syncs."""
    with _connected(device, format, dtype) as (rig, driver, bridge):
        for room in (4 * TILE_BYTES, 6 * TILE_BYTES):
            driver.room = room
            rig.train()
            report = bridge.sync()
            assert report.verified and report.engines[0].links == ("cuda_ipc",)
            assert report.bytes_sent > driver.last_size  # so that a slot was used again
            rig.assert_synced()


def check_syncs_in_one_pass(device, format, dtype=torch.bfloat16):
    """With room for all of the payload, no screen reads the weights, and a diverged trainer is found all the same."""
    with _connected(device, format, dtype, has_room=True) as (rig, driver, bridge):
        with mock.patch.object(kernels, "digest", side_effect=kernels.digest) as digest:
            assert bridge.sync().verified
        assert not any(call.kwargs.get("check") and len(call.args[0]) for call in digest.call_args_list)
        rig.assert_synced()
        assert not driver.mapped and not driver.slots
        for name in ("d", "e-embedding", "f3"):
            good = rig.weights[name][-1, -1].clone()
            rig.weights[name][-1, -1] = torch.inf
            with pytest.raises(DivergedError, match=rf"\b{name}$"):
                bridge.sync()
            rig.weights[name][-1, -1] = good
            rig.assert_synced()
        rig.train()
        assert bridge.sync().version == 2
        rig.assert_synced()


def check_a_lost_copy_is_noticed(device):
    """The tensors that are not quantized must be digested in the trainer's memory, not in the slot."""
    copy = kernels.copy

    def all_but_into_slots(source, target, span=None, source_base=0, target_base=0):
        if not target_base:
            copy(source, target, span, source_base)

    with (
        _connected(device, "fp8-block") as (_, _, bridge),
        mock.patch.object(kernels, "copy", all_but_into_slots),
        pytest.raises(VerificationError, match="b-norm, e-embedding, g-norm"),
    ):
        bridge.sync()
