"""Weights that are quantized a band at a time, in a window that is much smaller than the model."""

import pytest
import torch
from safetensors.torch import save_file

from fp8sync.adapters.checkpoint import CheckpointSource, export_checkpoint
from fp8sync.adapters.tensors import ShardSink, TensorSource, shards_of
from fp8sync.bridge import Bridge, DivergedError, InputError, Receiver, Remote, kernels, status_of
from fp8sync.bridge.payload import buckets
from fp8sync.bridge.plan import planner
from fp8sync.transport import site
from tests import ipc_driver, oracle
from tests.commands import read_checkpoint
from tests.core.test_nccl_rounds import a_gpu_and_a_machine_each  # noqa: F401

REAL_SITE = site.here
WINDOW = 200_000
SHAPES = {"a.q_proj.weight": (1024, 384), "b.down_proj.weight": (384, 1000), "embed.weight": (300, 64)}


@pytest.fixture(autouse=True)
def small_bands(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", WINDOW)
    monkeypatch.setattr(planner, "MOST_QUANTIZED_VALUES", 128 * 384)


def weights(seed, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(seed)
    return {name: oracle.blocky(*shape, generator).to(dtype) for name, shape in SHAPES.items()}


class Rollout(Receiver):
    def __init__(self, dtype=torch.bfloat16):
        self.tensors = oracle.quantize_all(weights(99, dtype))
        super().__init__(ShardSink(shards_of(self.tensors)), "tcp://127.0.0.1:0")


def assert_two_engines_follow(source, tensors, method, options):
    """`source` offers `tensors`, which change before each of two syncs."""
    with Rollout() as one, Rollout() as other:
        engines = [Remote(one.address), Remote(other.address)]
        with Bridge(source, engines, staging_bytes=1 << 20, **options) as bridge:
            for seed in (1, 2):
                tensors.update(weights(seed))
                report = bridge.sync() if method == "sync" else bridge.start_sync().result()
                assert report.verified and not report.failed
                oracle.assert_same(one.tensors, oracle.quantize_all(tensors))
                oracle.assert_same(other.tensors, oracle.quantize_all(tensors))


def assert_refused_until_mended(source, tensors, name, bad, good):
    """With `bad` as the last value of one of `tensors`, the engine is not touched. With `good`, it is synced."""
    dtype = tensors[name].dtype
    with Rollout(dtype) as rollout, Bridge(source, [Remote(rollout.address)], link="tcp") as bridge:
        tensors[name][-1, -1] = bad
        with pytest.raises(DivergedError, match=name):
            bridge.sync()
        assert status_of(Remote(rollout.address)).whole
        oracle.assert_same(rollout.tensors, oracle.quantize_all(weights(99, dtype)))
        tensors[name][-1, -1] = good
        assert bridge.sync().version == 1


@pytest.mark.parametrize("method", ["sync", "start_sync"])
@pytest.mark.parametrize(
    "options", [{"link": "tcp"}, {"link": "nccl"}, {"link": "tcp", "delta": True}, {"staged": True}], ids=str
)
def test_two_engines_get_the_oracles_bytes(options, method):
    tensors = weights(0)
    assert_two_engines_follow(TensorSource(tensors), tensors, method, options)


def test_cuda_ipc_takes_from_the_window_what_no_kernel_can_make_in_its_slots(monkeypatch):
    monkeypatch.setattr(site, "here", REAL_SITE)
    ipc_driver.install(monkeypatch)
    with Rollout() as rollout:
        assert Bridge(TensorSource(weights(0)), [Remote(rollout.address)], link="cuda_ipc").sync().verified
    oracle.assert_same(rollout.tensors, oracle.quantize_all(weights(0)))


@pytest.mark.parametrize("link", ["local", "shm"])
@pytest.mark.parametrize("verify", [True, False])
def test_the_trainer_allocates_one_window_and_no_copy_of_the_model(monkeypatch, arenas, link, verify):
    monkeypatch.setattr(site, "here", REAL_SITE)
    with Rollout() as rollout:
        Bridge(TensorSource(weights(0)), [Remote(rollout.address)], link=link, verify=verify).sync()
    oracle.assert_same(rollout.tensors, oracle.quantize_all(weights(0)))
    allocated = sum(size for size, _ in arenas)
    assert 0 < allocated <= WINDOW < sum(tensor.nbytes for tensor in rollout.tensors.values()) / 4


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
def test_a_value_in_the_last_band_that_cannot_be_served_leaves_the_engine_untouched(
    name, dtype, compute_dtype, bad, largest_good
):
    tensors = weights(0, dtype)
    source = TensorSource(tensors, compute_dtype=compute_dtype)
    assert_refused_until_mended(source, tensors, name, bad, largest_good)


def test_a_checkpoint_that_is_written_while_its_bands_are_read_is_not_committed(tmp_path):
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


def test_an_export_is_quantized_in_bands_too(tmp_path):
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
