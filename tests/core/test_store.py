"""Publishing to a store and following it, on a folder and on S3."""

import contextlib
import errno
import hashlib
import json
import os
import random
import struct
import threading
from unittest import mock

import pytest
import torch

from fp8sync.adapters.store import Follower, Store, parts
from fp8sync.adapters.store.records import DamagedError
from fp8sync.adapters.store.storage import Folder, storage_at
from fp8sync.adapters.store.versions import Versions
from fp8sync.adapters.tensors import CallbackSink, ShardSink, ShardSource, TensorSource, allocate_as_in_files, shards_of
from fp8sync.bridge import (
    BF16,
    Box,
    Bridge,
    Format,
    InputError,
    Receiver,
    RefusedError,
    Region,
    Remote,
    SyncError,
    TensorSpec,
    status_of,
)
from tests.support import layouts, oracle
from tests.support.commands import fp8sync, free_address
from tests.support.rigs import Collector, on_ranks
from tests.support.stores import Publisher, assert_gives, at_step, fetch, model_bytes, stored_bytes


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(parts, "CHUNK_BYTES", 1 << 17)


def test_five_steps_take_little_more_than_one_model_and_each_can_be_had(url):
    with Publisher(url) as publisher:
        assert publisher.publish(*range(5)).verified
    assert model_bytes() < stored_bytes(url) < 1.2 * model_bytes()
    assert_gives(url, 4)
    for step in range(5):
        assert_gives(url, step, step)
    with pytest.raises(InputError, match="no step 7; it has 4, 3, 2, 1, 0"):
        fetch(url, 7)


def test_a_follower_downloads_only_the_changes_and_skips_to_the_newest(url):
    totals = []
    with Publisher(url) as publisher, Collector() as collector:
        follower = Follower(
            url, [collector.engine], progress=lambda done, total: done == total and totals.append(total)
        )
        with contextlib.closing(follower):
            for steps in (0,), (1,), (2, 3, 4):
                publisher.publish(*steps)
                assert follower.sync().step == status_of(collector.engine).step == steps[-1]
                oracle.assert_same(collector.latest, at_step(steps[-1]))
    assert len(collector.versions) == 3 and totals[0] >= model_bytes() and sum(totals[1:]) < model_bytes() / 20


def test_old_versions_go_and_the_kept_ones_stay_whole(url):
    with Publisher(url, keep=2, whole_every=3) as publisher:
        for step in range(10):
            publisher.publish(step)
            assert stored_bytes(url) < 2.2 * model_bytes()
            assert_gives(url, max(0, step - 1), max(0, step - 1))
    with pytest.raises(InputError, match=r"it has 9, 8, 7, 6$"):
        fetch(url, 5)


@pytest.mark.parametrize("may_write", [True, False])
def test_a_follower_that_is_reading_outlasts_the_dropping_of_its_version(url, may_write):
    with Publisher(url, keep=1, whole_every=1) as publisher, Collector() as collector:
        publisher.publish(0)
        later = [1, 2]

        def progress(done, total):
            while later:
                publisher.publish(later.pop(0))

        with contextlib.closing(Follower(url, [collector.engine], progress=progress)) as follower:
            if not may_write:
                follower._versions.storage.put = mock.Mock(side_effect=PermissionError)
            step = follower.sync().step
        assert step == (0 if may_write else 2)
        oracle.assert_same(collector.latest, at_step(step))
        publisher.publish(3)
    assert stored_bytes(url) < 1.1 * model_bytes()


@pytest.mark.parametrize("seed", range(4))
def test_each_rank_publishes_its_shards_and_an_engine_of_another_layout_follows(url, seed):
    chance = random.Random(seed)
    specs = layouts.random_specs(chance)
    trainer, engine = layouts.random_layout(chance, specs, 2 + seed % 2), layouts.random_layout(chance, specs, 2)
    versions = [layouts.random_values(specs, step) for step in range(2)]

    def publish(group):
        live = {name: tensor.clone() for name, tensor in versions[0].items()}
        shards = [layouts.sliced(live, region) for region in trainer[group.rank()]]
        with Bridge(ShardSource(shards, group=group), [Store(url)]) as bridge:
            for tensors in versions:
                for name, tensor in tensors.items():
                    live[name].copy_(tensor)
                report = bridge.sync()
        return report

    assert [report.weight_version for report in on_ranks(len(trainer), publish)] == [2] * len(trainer)
    held = [[layouts.poisoned(region) for region in rank] for rank in engine]
    with contextlib.ExitStack() as stack:
        addresses = [stack.enter_context(Receiver(ShardSink(shards))).address for shards in held]
        follower = stack.enter_context(contextlib.closing(Follower(url, [Remote(*addresses)])))
        for step, tensors in enumerate(versions, 1):
            assert follower.sync(step).exact
            for shard in (shard for rank in held for shard in rank):
                layouts.assert_same_shard(shard, layouts.sliced(tensors, shard.region))


@pytest.mark.parametrize("format", ["fp8-block", "nvfp4", "fp8-tensor"])
@pytest.mark.parametrize("cut", [128, 100])
def test_a_store_with_a_format_holds_what_a_sync_into_an_engine_would_bring(tmp_path, format, cut):
    generator = torch.Generator().manual_seed(0)
    names = [f"model.layers.0.mlp.{kind}_proj.weight" for kind in ("gate", "up", "down")]
    tensors = {name: oracle.blocky(256, 256, generator).bfloat16() for name in names}

    def publish(group):
        box = Box(cut, 0, 256, 256) if group.rank() else Box(0, 0, cut, 256)
        shards = [layouts.sliced(tensors, Region(TensorSpec(name, (256, 256), BF16), box)) for name in names]
        with contextlib.closing(Bridge(ShardSource(shards, group=group), [Store(tmp_path, format=format)])) as bridge:
            return bridge.sync().version

    assert on_ranks(2, publish) == [1, 1]
    specs = [TensorSpec(name, (256, 256), Format.named(format)) for name in names]
    layout, direct = allocate_as_in_files(specs, torch.device("cpu"))
    layout.fused = [names[:2]]
    sink = CallbackSink(lambda *_: None)
    sink.layout = lambda *_: layout
    sink._tensors = direct
    with Receiver(sink) as receiver, Bridge(TensorSource(tensors), [Remote(receiver.address)]) as bridge:
        bridge.sync()
    oracle.assert_same(fetch(tmp_path)[1], direct)


def test_fp32_masters_are_stored_as_the_trainer_computes_with_them(tmp_path):
    names = ["model.layers.0.mlp.up_proj.weight", "model.layers.0.mlp.gate.weight", "model.norm.weight"]
    tensors = dict(zip(names, (torch.randn(256, 128), torch.randn(8, 128), torch.randn(128)), strict=True))
    with Bridge(TensorSource(tensors, compute_dtype=torch.bfloat16, power_of_two=False), [Store(tmp_path)]) as bridge:
        bridge.sync()
    oracle.assert_same(fetch(tmp_path)[1], tensors | {names[0]: tensors[names[0]].bfloat16()})

    expected = oracle.quantize_all({names[0]: tensors[names[0]].bfloat16()}, pow2=False)
    served = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
    with Receiver(ShardSink(shards_of(served))) as receiver:
        with contextlib.closing(Follower(tmp_path, [Remote(receiver.address)])) as follower:
            follower.sync()
    oracle.assert_same(served, expected)


def test_training_goes_on_while_a_version_is_written(tmp_path):
    may_finish, put = threading.Event(), Folder.put
    with mock.patch.object(Folder, "put", lambda *a, **k: may_finish.wait(60) and put(*a, **k)):
        with Publisher(tmp_path) as publisher:
            future = publisher.bridge.start_sync(step=0)
            publisher.tensors["steps"] += 1
            assert not future.done() and not Versions(str(tmp_path)).numbers()
            may_finish.set()
            future.result()
    assert_gives(tmp_path, 0)


def test_a_run_that_restarts_at_an_earlier_step_is_followed_and_the_older_publisher_is_refused(url):
    with Publisher(url) as first, Publisher(url) as second, Collector() as collector:
        with contextlib.closing(Follower(url, [collector.engine])) as follower:
            first.publish(5, 6)
            assert follower.sync().step == 6
            second.publish(2)
            for _ in range(2):
                with pytest.raises(RefusedError, match="another trainer has taken over this store"):
                    first.publish(7)
            second.publish(3)
            assert follower.sync().step == 3
    oracle.assert_same(collector.latest, at_step(3))


@pytest.mark.parametrize("harm", ["flip", "cut", "delete"])
def test_harm_to_any_object_gives_the_last_sound_version_or_a_clear_error(url, harm):
    with Publisher(url) as publisher:
        publisher.publish(0, 1, 2)
    storage, outcomes = storage_at(url), set()
    for key in [*storage.list("versions"), *storage.list("objects")]:
        sound = bytes(storage.get(key))
        middle = len(sound) // 2
        if harm == "delete":
            storage.delete(key)
        else:
            storage.put(key, sound[:middle] + (bytes([sound[middle] ^ 1]) + sound[middle + 1 :]) * (harm == "flip"))
        try:
            step, tensors = fetch(url)
            oracle.assert_same(tensors, at_step(step))
            outcomes.add(step)
        except DamagedError as error:
            assert key in str(error)
            outcomes.add(None)
        storage.put(key, sound)
    assert outcomes == {None, 0, 1}


def test_a_full_store_fails_that_sync_and_loses_nothing(tmp_path):
    with Publisher(tmp_path, whole_every=2) as publisher:
        publisher.publish(0, 1)
        before, put = stored_bytes(str(tmp_path)), Folder.put

        def until_full(folder, key, data, **options):
            if stored_bytes(str(tmp_path)) + len(data) > 1.5 * before:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            put(folder, key, data, **options)

        with mock.patch.object(Folder, "put", until_full), pytest.raises(SyncError, match="No space left"):
            publisher.publish(2)
        assert stored_bytes(str(tmp_path)) == before
        assert_gives(tmp_path, 1)
        publisher.publish(3)
    assert_gives(tmp_path, 3)


def test_a_store_that_is_emptied_gets_a_whole_version_and_is_followed(url):
    storage = storage_at(url)
    with Publisher(url) as publisher, Collector() as collector:
        with contextlib.closing(Follower(url, [collector.engine])) as follower:
            publisher.publish(0, 1, 2)
            follower.sync()
            for key in [*storage.list("versions"), *storage.list("objects")]:
                storage.delete(key)
            with pytest.raises(SyncError, match="were deleted"):
                publisher.publish(3)
            publisher.publish(4)
            assert follower.sync().step == 4
    oracle.assert_same(collector.latest, at_step(4))


def test_an_engine_that_restarts_gets_the_current_version_again(tmp_path):
    address = free_address()
    with Publisher(tmp_path) as publisher:
        publisher.publish(3)
    with contextlib.closing(Follower(tmp_path, [Remote(address)])) as follower:
        reports = follower.follow()
        for _ in range(2):
            with Collector(address) as collector:
                assert next(reports).step == 3
            oracle.assert_same(collector.latest, at_step(3))


def test_the_command(url):
    with Publisher(url) as publisher:
        publisher.publish(0, 1, 2)
    with Collector() as collector:
        done = fp8sync("follow", url, "--to", collector.address, "--step", 1, "--versions", 2, "--json")
        assert [json.loads(line)["step"] for line in done.out.splitlines()] == [1, 2]
        assert fp8sync("follow", url, "--to", collector.address, "--step", 0).out.startswith("step 0: version 3")
    for version, step in enumerate([1, 2, 0], 1):
        oracle.assert_same(collector.versions[version], at_step(step))


def test_a_follower_waits_in_an_empty_store_but_not_for_ever_for_a_folder(tmp_path):
    with Collector() as collector:
        with pytest.raises(InputError, match="is that where the trainer publishes"):
            next(Follower(tmp_path / "slip", [collector.engine], timeout=0.1).follow())
        with pytest.raises(InputError, match="is that where the trainer publishes"):
            Follower(tmp_path, [collector.engine], timeout=0.1).sync()
        with contextlib.closing(Follower(tmp_path, [collector.engine])) as follower, Publisher(tmp_path) as publisher:
            publishing = threading.Timer(1, publisher.publish, [3])
            publishing.start()
            assert next(follower.follow()).step == 3
            publishing.join()


def test_what_cannot_be_a_store_is_named(tmp_path):
    (tmp_path / "file").touch()
    for url, settings, words in [
        (tmp_path / "file", {}, "is a file"),
        ("", {}, "needs a folder or a URL"),
        ("nosuch://bucket", {}, "not the URL of a store"),
        (tmp_path, {"keep": 0}, "at least 1"),
    ]:
        with pytest.raises(InputError, match=words):
            Store(url, **settings)

    def on_the_first_rank_only(group):
        engines = [] if group.rank() else [Store(tmp_path)]
        return Bridge(TensorSource(at_step(0), group=group), engines).sync()

    assert all("pass it on each" in str(error) for error in on_ranks(2, on_the_first_rank_only))


def test_format_1_opens_as_the_docs_describe_it(tmp_path):
    """This writes a store without fp8sync. It must never be changed to suit the code."""

    def blob(name, data):
        (tmp_path / "objects/a").mkdir(parents=True, exist_ok=True)
        (tmp_path / "objects/a" / name).write_bytes(data)
        return {"key": f"objects/a/{name}", "size": len(data), "sha256": hashlib.sha256(data).hexdigest()}

    def manifest(number, base, data, format=1, **how):
        chunk = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest(), **how}
        content = {"number": number, "step": 10 * number, "publisher": "p", "base": base, "power_of_two": True}
        content |= {"compute_dtype": None, "files": {}, "parts": [{"regions": regions, "chunks": [chunk]}]}
        text = json.dumps(content)
        sealed = f'{{"format":{format},"sha256":"{hashlib.sha256(text.encode()).hexdigest()}","content":{text}}}'
        (tmp_path / "versions").mkdir(exist_ok=True)
        (tmp_path / f"versions/{number:012d}.json").write_text(sealed)

    region = {"name": "w.weight", "shape": [2, 8], "dtype": "float8_e4m3fn", "box": [0, 0, 2, 8], "offsets": [0, 16]}
    regions = blob("regions", json.dumps([region | {"block": [128, 128], "scale": "float32"}]).encode())
    first = bytes(range(16)) + struct.pack("<f12x", 0.5)
    second = first[:3] + b"\x40" + first[4:]
    manifest(1, None, first, whole=blob("whole", first))
    manifest(2, 1, second, patch=blob("patch", struct.pack("<IHB", 1, 3, 0x40)))
    step, tensors = fetch(tmp_path)
    assert step == 20 and tensors["w.weight_scale_inv"].tolist() == [[0.5]]
    assert bytes(tensors["w.weight"].view(torch.uint8).flatten().tolist()) == second[:16]
    manifest(3, 2, second, format=2)
    with pytest.raises(InputError, match="upgrade fp8sync"):
        fetch(tmp_path)
