"""Weights that are quantized a bucket at a time, in a buffer that is much smaller than the model."""

import pytest
import torch
from safetensors.torch import save_file

from fp8sync.adapters.checkpoint import CheckpointSource, export_checkpoint
from fp8sync.adapters.tensors import TensorSource
from fp8sync.bridge import Bridge, InputError, Remote, kernels
from fp8sync.bridge.kernels import values
from fp8sync.bridge.memory import Room
from fp8sync.bridge.payload import routes
from fp8sync.transport import site
from tests.support import ipc_driver, oracle
from tests.support.bucketed import (
    REAL_SITE,
    SMALL_BUCKET,
    Rollout,
    assert_refused_until_mended,
    assert_two_engines_follow,
    weights,
)
from tests.support.commands import read_checkpoint

pytestmark = pytest.mark.usefixtures("a_gpu_and_a_machine_each", "small_buckets")


@pytest.mark.parametrize("method", ["sync", "start_sync"])
@pytest.mark.parametrize(
    "options", [{"link": "tcp"}, {"link": "nccl"}, {"link": "tcp", "delta": True}, {"staged": True}], ids=str
)
def test_two_engines_get_the_oracles_bytes(options, method):
    tensors = weights(0)
    assert_two_engines_follow(TensorSource(tensors), tensors, method, options)


@pytest.mark.parametrize(
    ("options", "spare", "copies"),
    [({}, 1 << 40, 1), ({"delta": True}, 0, 1), ({}, 0, 3)],
    ids=["room", "delta", "no room"],
)
def test_engines_that_want_the_same_bytes_have_them_quantized_once_if_a_copy_fits(monkeypatch, options, spare, copies):
    monkeypatch.setattr(site, "here", REAL_SITE)
    monkeypatch.setattr(routes, "room_on", lambda device: Room(spare, 0))
    counts, encode = [], values.encode
    monkeypatch.setattr(values, "encode", lambda rounded, *a: counts.append(rounded.numel()) or encode(rounded, *a))
    tensors = weights(0)
    with Rollout() as a, Rollout() as b, Rollout() as c:
        with Bridge(
            TensorSource(tensors), [Remote(each.address) for each in (a, b, c)], link="shm", **options
        ) as bridge:
            for seed in 1, 2:
                tensors.update(weights(seed))
                counts.clear()
                assert bridge.sync().verified
                assert sum(counts) == copies * sum(t.numel() for name, t in tensors.items() if "proj" in name)
                for rollout in a, b, c:
                    oracle.assert_same(rollout.tensors, oracle.quantize_all(tensors))


def test_a_copy_for_several_engines_stays_mapped_by_none_after_the_sync(monkeypatch):
    monkeypatch.setattr(site, "here", REAL_SITE)
    driver = ipc_driver.install(monkeypatch)
    tensors = weights(0)
    with (
        Rollout() as a,
        Rollout() as b,
        Bridge(TensorSource(tensors), [Remote(a.address), Remote(b.address)]) as bridge,
    ):
        for seed in 1, 2:
            for name, tensor in weights(seed).items():
                tensors[name].copy_(tensor)
            assert [engine.links for engine in bridge.sync().engines] == [("cuda_ipc",)] * 2
            assert "trainer" in driver.newly_mapped() and not driver.mapped
            oracle.assert_same(b.tensors, oracle.quantize_all(tensors))


def test_cuda_ipc_takes_from_the_buffer_what_no_kernel_can_make_in_its_slots(monkeypatch):
    monkeypatch.setattr(site, "here", REAL_SITE)
    ipc_driver.install(monkeypatch)
    with Rollout() as rollout:
        assert Bridge(TensorSource(weights(0)), [Remote(rollout.address)], link="cuda_ipc").sync().verified
    oracle.assert_same(rollout.tensors, oracle.quantize_all(weights(0)))


@pytest.mark.parametrize("link", ["local", "shm"])
@pytest.mark.parametrize("verify", [True, False])
def test_the_trainer_allocates_one_buffer_and_no_copy_of_the_model(monkeypatch, arenas, link, verify):
    monkeypatch.setattr(site, "here", REAL_SITE)
    with Rollout() as rollout:
        Bridge(TensorSource(weights(0)), [Remote(rollout.address)], link=link, verify=verify).sync()
    oracle.assert_same(rollout.tensors, oracle.quantize_all(weights(0)))
    allocated = sum(size for size, _ in arenas)
    assert 0 < allocated <= SMALL_BUCKET < sum(tensor.nbytes for tensor in rollout.tensors.values()) / 4


@pytest.mark.parametrize(
    ("name", "dtype", "compute_dtype", "bad", "largest_good"),
    [
        ("b.down_proj.weight", torch.bfloat16, None, torch.nan, 3.38e38),
        ("b.down_proj.weight", torch.bfloat16, None, -torch.inf, -3.38e38),
        ("b.down_proj.weight", torch.bfloat16, torch.float16, 65536, 65280),
        ("b.down_proj.weight", torch.float16, torch.bfloat16, torch.inf, 65504),
        ("b.down_proj.weight", torch.float32, None, 2.0**128 - 2.0**119, 2.0**128 - 2.0**119 - 2.0**104),
        ("b.down_proj.weight", torch.float32, torch.float16, 65520, 65519.996),
        ("embed.weight", torch.bfloat16, None, torch.nan, 3.38e38),
        ("embed.weight", torch.bfloat16, None, torch.inf, -3.38e38),
    ],
    ids=str,
)
def test_a_value_in_the_last_bucket_that_cannot_be_served_leaves_the_engine_untouched(
    name, dtype, compute_dtype, bad, largest_good
):
    tensors = weights(0, dtype)
    source = TensorSource(tensors, compute_dtype=compute_dtype)
    assert_refused_until_mended(source, tensors, name, bad, largest_good)


def test_a_checkpoint_that_is_written_while_its_buckets_are_read_is_not_committed(tmp_path):
    path = tmp_path / "model.safetensors"
    save_file(weights(0), path)

    def write_into_it(*_):
        with path.open("r+b") as file:
            file.seek(-2, 2)
            file.write(b"\0\0")

    with Rollout() as rollout:
        bridge = Bridge(CheckpointSource(tmp_path), [Remote(rollout.address)], link="tcp", progress=write_into_it)
        with pytest.raises(InputError, match="changed while"):
            bridge.sync()
        assert rollout.status.version == 0


def test_an_export_is_quantized_in_buckets_too(tmp_path):
    export_checkpoint(TensorSource(weights(0)), tmp_path / "out", ignore=["b.down_proj"])
    expected = oracle.quantize_all(weights(0), keep=lambda name: "down_proj" in name)
    oracle.assert_same(read_checkpoint(tmp_path / "out"), expected)


def test_where_kernels_compile_connecting_runs_them_all_and_writes_nothing(monkeypatch):
    monkeypatch.setattr(kernels, "compiles", lambda device: True)
    checks, digest = set(), kernels.backend(torch.device("cpu")).digest
    monkeypatch.setattr(kernels.backend(torch.device("cpu")), "digest", lambda *a: checks.add(a[4]) or digest(*a))
    tensors = weights(0)
    tensors["a.q_proj.weight"][0, 0] = torch.nan  # as before a checkpoint is loaded
    with Rollout() as rollout, Bridge(TensorSource(tensors), [Remote(rollout.address)], link="tcp") as bridge:
        assert checks == {True, False}
        oracle.assert_same(rollout.tensors, oracle.quantize_all(weights(99)))
        tensors.update(weights(1))
        bridge.sync()
    oracle.assert_same(rollout.tensors, oracle.quantize_all(weights(1)))
