"""A receiver's folder in format version 1, written here byte by byte, opens and is carried on."""

import contextlib
import json
import os
import struct

import pytest
import torch

from fp8sync.adapters.checkpoint import CheckpointSink, CheckpointSource
from fp8sync.adapters.tensors import TensorSource
from fp8sync.bridge import Bridge, Receiver, Remote
from tests.support import oracle
from tests.support.rigs import Collector

CONFIG = b'{"model_type": "test"}'
PROJECTION = '"a.weight":{"dtype":"F8_E4M3","shape":[128,128],"data_offsets":[%d,%d]}'
SCALE = '"a.weight_scale_inv":{"dtype":"F32","shape":[1,1],"data_offsets":[0,4]}'
NORM = '"norm.weight":{"dtype":"BF16","shape":[2],"data_offsets":[%d,%d]}'
CODES = bytes(range(64)) * 256
ONE_AND_MINUS_TWO = b"\x80\x3f\x00\xc0"


def tensors_of(step):
    return {
        "a.weight": torch.tensor(list(CODES), dtype=torch.uint8).view(torch.float8_e4m3fn).reshape(128, 128),
        "a.weight_scale_inv": torch.tensor([[float(step)]]),
        "norm.weight": torch.tensor([1.0, -2.0], dtype=torch.bfloat16),
    }


def safetensors(entries, data):
    """The header's length, the header with spaces up to a multiple of 64 bytes, and the tensors, widest type first."""
    header = ('{"__metadata__":{"format":"pt"},' + ",".join(entries) + "}").encode()
    header += b" " * (-(8 + len(header)) % 64)
    return struct.pack("<Q", len(header)) + header + data


def files_of(step, shards):
    scale = struct.pack("<f", step)
    if shards == 1:
        entries = [SCALE, NORM % (4, 8), PROJECTION % (8, 16392)]
        return {"config.json": CONFIG, "model.safetensors": safetensors(entries, scale + ONE_AND_MINUS_TWO + CODES)}
    first, second = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
    listed = {"a.weight_scale_inv": first, "a.weight": first, "norm.weight": second}
    index = {"metadata": {"total_size": 16392}, "weight_map": listed}
    return {
        "config.json": CONFIG,
        "model.safetensors.index.json": json.dumps(index, indent=2).encode(),
        first: safetensors([SCALE, PROJECTION % (4, 16388)], scale + CODES),
        second: safetensors([NORM % (0, 4)], ONE_AND_MINUS_TWO),
    }


def write_folder(folder, shards):
    """Versions 6 and 7, and what a receiver leaves that is killed while version 8 arrives."""
    for name, step in (("version-000006", 6), ("version-000007", 7), (".fp8sync-partial", 8)):
        (folder / name).mkdir()
        for file, content in files_of(step, shards).items():
            (folder / name / file).write_bytes(content[:100] if step == 8 else content)
    (folder / ".fp8sync-lock").touch()
    (folder / "current").symlink_to("version-000007")


def read_files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("shards", [1, 2])
def test_its_current_version_is_sent_as_it_was_stored(tmp_path, shards):
    write_folder(tmp_path, shards)
    with Collector() as collector, Bridge(CheckpointSource(tmp_path / "current"), [collector.engine]) as bridge:
        bridge.sync()
    oracle.assert_same(collector.latest, tensors_of(7))


@pytest.mark.parametrize(("shards", "shard_bytes"), [(1, 1 << 20), (2, 16388)])
def test_a_receiver_counts_on_in_it_and_writes_the_same_format(tmp_path, shards, shard_bytes):
    write_folder(tmp_path, shards)
    source = TensorSource(tensors_of(8), files={"config.json": CONFIG})
    with contextlib.closing(CheckpointSink(tmp_path, shard_bytes=shard_bytes)) as sink:
        assert sink.version == 7
        with Receiver(sink) as receiver, Bridge(source, [Remote(receiver.address)]) as bridge:
            assert bridge.sync().version == 8
    assert sorted(os.listdir(tmp_path)) == [".fp8sync-lock", "current", "version-000007", "version-000008"]
    assert os.readlink(tmp_path / "current") == "version-000008"
    assert read_files(tmp_path / "version-000007") == files_of(7, shards)
    assert read_files(tmp_path / "version-000008") == files_of(8, shards)
