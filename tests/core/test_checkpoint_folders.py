"""Which files of a folder `CheckpointSource` reads, and how it follows a folder that is saved again."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import save, save_file

from fp8sync.adapters.checkpoint import CheckpointSource
from fp8sync.bridge import Bridge, InputError, SyncError, kernels
from tests.support import oracle
from tests.support.commands import write_checkpoint
from tests.support.rigs import Collector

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


def save_over(folder, tensors, numbers):
    """Replace some of a folder's three shards, a while after it was last written."""
    time.sleep(0.02)  # longer than a tick of the file system's clock
    for number in numbers:
        names = list(tensors)[number - 1 :: 3]
        save_file({name: tensors[name] for name in names}, folder / f"model-{number:05}-of-00003.safetensors")


def touch(*paths):
    time.sleep(0.02)
    for path in paths:
        path.touch()


@pytest.mark.parametrize("index", ["last", "first", "none"])
@pytest.mark.parametrize("done", [[1], [2, 3]])
def test_a_save_that_has_stopped_halfway_is_refused_until_it_ends(tmp_path, done, index):
    folder = write_checkpoint(tmp_path / "model", OLD, shards=3)
    if index == "none":
        (folder / INDEX).unlink()
    with Collector() as collector, Bridge(CheckpointSource(folder), [collector.engine]) as bridge:
        bridge.sync()
        if index == "first":
            touch(folder / INDEX)
        save_over(folder, NEW, done)
        for _ in range(2):
            with pytest.raises(InputError, match=f"half saved: it has new model-0000{done[0]}-of-00003"):
                bridge.sync()
        save_over(folder, NEW, {1, 2, 3} - set(done))
        assert bridge.sync().version == 2
    oracle.assert_same(collector.latest, NEW)


def test_a_save_may_skip_frozen_shards_if_it_ends_with_the_index(tmp_path):
    folder = write_checkpoint(tmp_path / "model", OLD, shards=3)
    source = CheckpointSource(folder)
    (folder / "model-00003-of-00003.safetensors").chmod(0o400)
    source.layout()
    save_over(folder, NEW, [1])
    touch(folder / INDEX)
    with Collector() as collector, Bridge(source, [collector.engine]) as bridge:
        bridge.sync()
    oracle.assert_same(collector.latest, OLD | {name: NEW[name] for name in list(NEW)[::3]})


def with_times(folder, seconds):
    """Date the three shards, in seconds after the index."""
    for path, offset in zip([*sorted(folder.glob("model-*")), folder / INDEX], [*seconds, 0], strict=True):
        os.utime(path, (1e9 + offset, 1e9 + offset))
    return folder


def test_a_half_saved_folder_is_told_at_first_sight_and_the_advice_works(tmp_path):
    folder = with_times(write_checkpoint(tmp_path / "model", OLD, shards=3), [600, -2, -1])
    with pytest.raises(InputError, match=r"new model-00001-of-00003.safetensors beside old model-00002.*`touch "):
        CheckpointSource(folder)
    touch(*folder.iterdir())
    oracle.assert_same(sent_from(folder), OLD)


@pytest.mark.parametrize(
    "seconds", [[-3, -2, -1], [0.5, -1, -0.5], [600, 900, 700], [-5, 600, 900], [600, -5, 900]], ids=str
)
def test_the_times_that_saves_copies_and_downloads_leave_are_accepted(tmp_path, seconds):
    folder = with_times(write_checkpoint(tmp_path / "model", OLD, shards=3), seconds)
    assert CheckpointSource(folder).specs == CheckpointSource(write_checkpoint(tmp_path / "plain", OLD)).specs


def test_shards_that_name_different_steps_are_refused(tmp_path):
    for number, step in ((1, "8"), (2, "7")):
        save_file({f"w{number}": torch.ones(2)}, tmp_path / f"model-0000{number}-of-00002.safetensors", {"step": step})
    with pytest.raises(InputError, match=r"00001-of-00002.safetensors is of step 8, .* is of step 7"):
        CheckpointSource(tmp_path)


def test_weights_for_other_frameworks_stay_behind_and_another_large_file_is_named(tmp_path):
    folder = write_checkpoint(tmp_path / "model", OLD)
    for name in ("rust_model.ot", "rollouts.jsonl"):
        with (folder / name).open("wb") as file:
            file.truncate(201 << 20)
    with pytest.raises(InputError, match=r"200 MiB beside its weights.*the largest are rollouts\.jsonl"):
        CheckpointSource(folder)
    (folder / "rollouts.jsonl").unlink()
    assert sorted(CheckpointSource(folder).files()) == ["config.json", "tokenizer.json"]


def test_a_clone_without_git_lfs_is_named(tmp_path):
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(InputError, match="git lfs pull"):
        CheckpointSource(tmp_path)


CUT_SHORT = """
import mmap, os, sys, torch
from pathlib import Path
from unittest import mock
from safetensors.torch import save_file
from fp8sync.adapters.checkpoint import CheckpointSource, export_checkpoint
from fp8sync.adapters.tensors import CallbackSink
from fp8sync.bridge import Bridge, Receiver, Remote, SyncError
from fp8sync.bridge.layout import Layout

folder = Path(sys.argv[1])
path = folder / "model.safetensors"
weights = {f"l{n}.down_proj.weight": torch.full((1024, 1024), n + 1.0).bfloat16() for n in range(16)}
locate = Layout.locate


def cut(*_):
    os.truncate(path, 0)


def locate_and_cut(layout, *arguments):
    memory = locate(layout, *arguments)
    cut()
    return memory


def fails(what, call):
    save_file(weights, path)
    try:
        call()
    except SyncError as error:
        print(what, error, flush=True)
    else:
        sys.exit(f"{what} succeeded")


for link, verify in (("tcp", True), ("shm", True), ("tcp", False)):
    save_file(weights, path)
    got = []
    hooks = [cut]
    with Receiver(CallbackSink(lambda _, tensors: got.append(tensors))) as receiver:
        options = {"link": link, "verify": verify, "staging_bytes": 1 << 20}
        progress = lambda *_: [hook() for hook in hooks]
        with Bridge(CheckpointSource(folder), [Remote(receiver.address)], progress=progress, **options) as bridge:
            fails(f"sending by {link}:", bridge.sync)
            hooks.clear()
            with mock.patch.object(Layout, "locate", locate_and_cut):
                fails("digesting:", bridge.sync)
            assert not got
            save_file(weights, path)
            bridge.sync()
            assert all(torch.equal(got[0][name], weight) for name, weight in weights.items())
with mock.patch.object(Layout, "locate", locate_and_cut):
    fails("exporting:", lambda: export_checkpoint(CheckpointSource(folder), folder / "out"))

save_file(weights, path)
guarded = CheckpointSource(folder).layout().locate()
with path.open("rb") as file:
    foreign = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
cut()
print("reading a map that is not fp8sync's", flush=True)
foreign[0]
"""


def test_a_file_that_is_cut_short_while_it_is_read_fails_that_call_only(tmp_path):
    command = ["prlimit", "--core=0", sys.executable, "-c", CUT_SHORT, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    lines = done.stdout.splitlines()
    assert lines[7:] == ["reading a map that is not fp8sync's"], done.stdout + done.stderr
    assert all("changed while it was being read" in line for line in lines[:7]), done.stdout
    assert done.returncode == -signal.SIGBUS
    assert not (tmp_path / "out").exists()
