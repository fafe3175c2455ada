"""Which files of a folder `CheckpointSource` reads, and how it follows a folder that is saved again."""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import save, save_file

from fp8sync.adapters.checkpoint import CheckpointSource
from fp8sync.bridge import Bridge, InputError, SyncError, kernels
from tests import oracle
from tests.commands import write_checkpoint
from tests.rigs import Collector

OLD = oracle.small_model(0)
NEW = oracle.small_model(1)
INDEX = "model.safetensors.index.json"


def sent_from(folder):
    with Collector() as collector, Bridge(CheckpointSource(folder), [collector.engine]) as bridge:
        bridge.sync()
    return collector.latest


def overwrite(folder, tensors, note=""):
    """Into the same file, which a map of it would show."""
    with open(folder / "model.safetensors", "r+b") as file:
        file.write(save(tensors, {"note": note}))
        file.truncate()


def with_a_longer_header(folder):
    overwrite(folder, NEW, note="x" * 999)


def by_replacing_the_file(folder):
    save_file(NEW, folder / ".next")
    (folder / ".next").replace(folder / "model.safetensors")


def in_shards(folder):
    shutil.rmtree(folder)
    write_checkpoint(folder, NEW, shards=3)


@pytest.mark.parametrize("save_again", [with_a_longer_header, by_replacing_the_file, in_shards])
def test_a_folder_that_is_saved_again_sends_its_new_weights(tmp_path, save_again):
    folder = write_checkpoint(tmp_path / "model", OLD)
    source = CheckpointSource(folder)
    with Collector() as collector, Bridge(source, [collector.engine]) as bridge:
        layout = source.layout()
        bridge.sync()
        assert source.layout() is layout
        assert str(folder) not in Path("/proc/self/maps").read_text()
        save_again(folder)
        bridge.sync()
    oracle.assert_same(collector.versions[1], OLD)
    oracle.assert_same(collector.versions[2], NEW)


def test_a_swapped_link_leads_to_other_tensors(tmp_path):
    link = tmp_path / "current"
    link.symlink_to(write_checkpoint(tmp_path / "first", OLD))
    other = {"w": torch.arange(6.0)}
    with Collector() as collector, Bridge(CheckpointSource(link), [collector.engine]) as bridge:
        bridge.sync()
        link.unlink()
        link.symlink_to(write_checkpoint(tmp_path / "second", other))
        bridge.sync()
    oracle.assert_same(collector.latest, other)


def test_side_files_are_followed_and_a_new_config_is_checked(tmp_path):
    folder = write_checkpoint(tmp_path / "model", OLD)
    source = CheckpointSource(folder)
    layout = source.layout()
    (folder / "train.log").write_text("step 2")
    assert source.files()["train.log"] == b"step 2"
    assert source.layout() is layout
    (folder / "config.json").write_text('{"model_type": "next"}')
    assert source.files()["config.json"] == b'{"model_type": "next"}'
    (folder / "config.json").write_text('{"quantization_config": {"quant_method": "awq"}}')
    with pytest.raises(InputError, match="awq"):
        source.layout()


def new_values(folder):
    overwrite(folder, NEW)


def new_config(folder):
    (folder / "config.json").write_text('{"model_type": "next"}')


@pytest.mark.parametrize("change", [new_values, by_replacing_the_file, new_config])
def test_a_change_while_the_weights_are_digested_fails_that_sync_only(tmp_path, change):
    folder = write_checkpoint(tmp_path / "model", OLD)
    overwrite(folder, OLD)
    finish = kernels.Digester.finish

    def change_and_finish(digester):
        change(folder)
        return finish(digester)

    with Collector() as collector, Bridge(CheckpointSource(folder), [collector.engine]) as bridge:
        with mock.patch.object(kernels.Digester, "finish", change_and_finish):
            with pytest.raises(SyncError, match="changed while it was being read"):
                bridge.sync()
        assert not collector.versions
        bridge.sync()
    oracle.assert_same(collector.latest, OLD if change is new_config else NEW)


def test_an_old_layout_does_not_map_new_files(tmp_path):
    folder = write_checkpoint(tmp_path / "model", OLD)
    layout = CheckpointSource(folder).layout()
    with_a_longer_header(folder)
    for use in (layout.locate, layout.require_unchanged):
        with pytest.raises(InputError, match="changed while"):
            use()


@pytest.mark.parametrize("shards_remain", [True, False])
def test_a_single_file_goes_before_a_stale_index(tmp_path, shards_remain):
    folder = write_checkpoint(tmp_path / "model", OLD, shards=2)
    for shard in [] if shards_remain else list(folder.glob("model-*")):
        shard.unlink()
    save_file(NEW, folder / "model.safetensors")
    oracle.assert_same(sent_from(folder), NEW)


def test_a_stale_single_file_beside_newer_shards_is_named(tmp_path):
    folder = write_checkpoint(tmp_path / "model", NEW, shards=2)
    save_file(OLD, folder / "model.safetensors")
    os.utime(folder / "model.safetensors", (0, 0))
    with pytest.raises(InputError, match=r"model\.safetensors, which transformers would load.*00001-of-00002"):
        CheckpointSource(folder)


@pytest.mark.parametrize("shards", [1, 2])
def test_other_weight_files_are_left_alone(tmp_path, shards):
    folder = write_checkpoint(tmp_path / "model", NEW, shards)
    for name in ("consolidated", "adapter_model", "model.fp16", "optimizer"):
        save_file({f"{name}.w": torch.ones(2)}, folder / f"{name}.safetensors")
    oracle.assert_same(sent_from(folder), NEW)


def test_the_config_can_name_the_weights(tmp_path):
    folder = write_checkpoint(tmp_path / "model", OLD)
    save_file(NEW, folder / "chosen.safetensors")
    (folder / "config.json").write_text(json.dumps({"transformers_weights": "chosen.safetensors"}))
    oracle.assert_same(sent_from(folder), NEW)


def test_an_adapter_that_transformers_would_apply_is_refused(tmp_path):
    folder = write_checkpoint(tmp_path / "model", OLD)
    (folder / "adapter_config.json").write_text("{}")
    CheckpointSource(folder)  # as a receiver stores it: the config travels, and the adapter's weights do not
    save_file({"lora_A.weight": torch.ones(2, 2)}, folder / "adapter_model.safetensors")
    with pytest.raises(InputError, match=r"adapter_model\.safetensors.*merge"):
        CheckpointSource(folder)


@pytest.mark.parametrize(
    "names",
    [
        ["consolidated.safetensors"],
        ["adapter_model.safetensors"],
        ["model.fp16.safetensors"],
        ["model-00001-of-00001.safetensors", "optimizer.safetensors"],
        ["model-00001-of-00001.safetensors", "model-00001-of-00002.safetensors"],
        ["value_head.safetensors", "pytorch_model.bin"],
    ],
)
def test_files_that_are_not_plainly_one_model_are_named(tmp_path, names):
    for name in names:
        save_file({name: torch.ones(2)}, tmp_path / name)
    with pytest.raises(InputError, match=", ".join(names)):
        CheckpointSource(tmp_path)


def test_a_whole_series_of_shards_needs_no_index(tmp_path):
    folder = write_checkpoint(tmp_path / "model", NEW, shards=3)
    (folder / INDEX).unlink()
    oracle.assert_same(sent_from(folder), NEW)


@pytest.mark.parametrize(
    "name", ["model.safetensors", INDEX, "model-00002-of-00002.safetensors", "config.json", "tokenizer.json"]
)
def test_a_dangling_link_is_named(tmp_path, name):
    folder = write_checkpoint(tmp_path / "model", OLD, shards=2)
    (folder / name).unlink(missing_ok=True)
    (folder / name).symlink_to("../blobs/lost")
    with pytest.raises(InputError, match=f"{name} -> ../blobs/lost"):
        CheckpointSource(folder)
