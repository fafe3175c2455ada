"""Trainer and engine are upgraded apart, so this build and the released one sync to each other."""

import importlib
import subprocess

import pytest
import torch

from fp8sync.adapters.checkpoint import CheckpointSink, CheckpointSource
from fp8sync.adapters.tensors import ShardSink, TensorSource, named_tensors
from fp8sync.bridge import Bridge, Receiver, RefusedError, Remote, status_of
from tests import oracle, released
from tests.commands import read_checkpoint
from tests.core import test_compute_dtype as rounding
from tests.core import test_formats, test_spellings
from tests.core.test_bridge import become
from tests.core.test_planner import poisoned
from tests.serving import Served, assert_serves, engine_here

OPTIONS = [{"link": "tcp"}, {"link": "shm"}, {"link": "shm", "staged": True}, {"link": "tcp", "delta": True}]
IMPORTS = (
    "from pathlib import Path; from fp8sync.bridge import *; from fp8sync.adapters.tensors import *; "
    "from fp8sync.adapters.checkpoint import *; from tests import oracle, serving"
)


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    with released.peer(released.unpack(tmp_path_factory.mktemp("released"))) as run:
        run(IMPORTS)
        yield run


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_this_trainer_syncs_to_a_released_engine(old, tmp_path, options):
    address = old(f"held = oracle.small_model(9); print(serving.start_rank(held, Path({str(tmp_path)!r}), 0).address)")
    engine, tensors = Served(tmp_path, [address]), oracle.small_model(0)
    with Bridge(TensorSource(tensors), [engine], **options) as bridge:
        for seed in (1, 1, 2):
            become(tensors, seed)
            assert bridge.sync(step=5).exact and not engine.paused
            old(f"oracle.assert_same(held, oracle.small_model({seed}))")
        engine.paused = True
        bridge.sync()
    assert engine.paused and not engine.was_written_while_running and status_of(engine).version == 4


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_released_trainer_syncs_to_this_engine(old, tmp_path, options):
    with engine_here(tmp_path, ranks=2) as engine:
        old(f"engine = serving.Served(Path({str(tmp_path)!r}), {engine.addresses}); tensors = oracle.small_model(0)")
        old(f"bridge = Bridge(TensorSource(tensors), [engine], **{options})")
        for seed in (1, 1, 2):
            assert old(f"tensors.update(oracle.small_model({seed})); print(bridge.sync().exact)") == "True"
            assert_serves(engine, seed)
            assert not engine.paused
        assert old("bridge.close(); print(status_of(engine).version)") == "3"


def test_both_builds_store_versions_in_one_folder(old, tmp_path):
    address = old(
        f"sink = CheckpointSink({str(tmp_path)!r}); receiver = Receiver(sink).start(); print(receiver.address)"
    )
    Bridge(TensorSource(oracle.small_model(1), files={"config.json": b"{}"}), [Remote(address)]).sync()
    old("receiver.close(); sink.close()")
    oracle.assert_same(dict(named_tensors(CheckpointSource(tmp_path / "current").layout())), oracle.small_model(1))
    with Receiver(CheckpointSink(tmp_path)) as receiver:
        source = "TensorSource(oracle.small_model(2), files={'tokenizer.json': b'[]'})"
        assert old(f"print(Bridge({source}, [Remote({receiver.address!r})]).sync().version)") == "2"
    oracle.assert_same(read_checkpoint(tmp_path / "current"), oracle.small_model(2))
    assert (tmp_path / "version-000001/config.json").read_bytes() == b"{}"
    assert (tmp_path / "current/tokenizer.json").read_bytes() == b"[]"


def test_a_released_engine_gets_no_masters_that_it_would_quantize_unrounded(old):
    old(f"import torch; held = oracle.quantize_all({{{rounding.NAME!r}: torch.zeros(256, 384)}})")
    engine = Remote(old("print(Receiver(ShardSink(shards_of(held))).start().address)"))
    with pytest.raises(RefusedError, match="too old to round"):
        Bridge(rounding.cut_inside_a_block(rounding.masters()), [engine]).sync()
    Bridge(rounding.whole(rounding.masters()), [engine]).sync()
    expected = oracle.quantize(rounding.masters().bfloat16())[0].view(torch.uint8).sum().item()
    assert old(f"print(held[{rounding.NAME!r}].view(torch.uint8).sum().item())") == str(expected)


def test_each_module_of_the_released_build_still_imports():
    command = ["git", "ls-tree", "-r", "--name-only", released.COMMIT, "transport", "bridge", "adapters", "cli"]
    paths = subprocess.run(command, cwd=released.ROOT, capture_output=True, text=True, check=True).stdout.split()
    for path in (path for path in paths if path.endswith(".py")):
        try:
            importlib.import_module("fp8sync." + path.removesuffix(".py").removesuffix("/__init__").replace("/", "."))
        except ModuleNotFoundError as error:
            assert error.name in ("vllm", "triton"), path
    assert importlib.import_module("fp8sync.bridge.talk").background
    assert importlib.import_module("fp8sync.bridge.sender").Bridge is Bridge


def test_the_other_formats_are_refused_by_name_when_either_side_is_a_released_build(old):
    engine = Remote(old("print(Receiver(CallbackSink(print)).start().address)"))
    with pytest.raises(RefusedError, match=r"too old to take a\.weight in mxfp8"):
        Bridge(TensorSource(test_spellings.checkpoint("MXFP8")[0]), [engine]).sync()
    target = poisoned(test_formats.region("w", (128, 128), "mxfp8"))
    with Receiver(ShardSink([target])) as receiver:
        old("import torch, pytest; source = TensorSource({'w': torch.ones(128, 128).bfloat16()})")
        error = old(f"print(pytest.raises(RefusedError, Bridge(source, [Remote({receiver.address!r})]).sync).value)")
    assert "too old to quantize w to mxfp8" in error and test_formats.is_untouched([target])
