"""Weight versions, syncing some engines, and probing them."""

import contextlib

import pytest
from safetensors.torch import save_file

from fp8sync.adapters.store import Store
from fp8sync.adapters.tensors import TensorSource
from fp8sync.bridge import Bridge, DivergedError, InputError, Remote, status_of
from fp8sync.bridge.sender import probing
from tests.support import oracle
from tests.support.commands import fp8sync, free_address
from tests.support.rigs import Collector, become, on_ranks
from tests.support.serving import assert_serves, engine_here


@pytest.fixture(autouse=True)
def short_probes(monkeypatch):
    monkeypatch.setattr(probing, "_MOST_TENSORS", 8)


def test_all_engines_get_the_step_or_else_the_count_of_syncs_as_their_weight_version():
    tensors = oracle.small_model(0)
    with Collector() as early, Collector() as late, Bridge(TensorSource(tensors), [early.engine]) as bridge:
        assert bridge.sync().weight_version == early.receiver.sink.weight_version == 1
        tensors["bias"][0] = float("nan")
        with pytest.raises(DivergedError):
            bridge.sync()
        become(tensors, 0)
        bridge.add(late.engine)
        for step, label in (None, 2), (-70, -70), (None, 4):
            assert bridge.sync(step=step).weight_version == label
            assert early.receiver.sink.weight_version == late.receiver.sink.weight_version == label


@pytest.mark.parametrize("method", ["sync", "start_sync"])
def test_only_the_chosen_engines_are_touched_and_the_others_keep_their_step_and_session(tmp_path, method):
    tensors = oracle.small_model(0)
    with engine_here(tmp_path / "a") as a, engine_here(tmp_path / "b") as b:
        with Bridge(TensorSource(tensors), [a, b]) as bridge:
            bridge.sync(step=0)
            for step, chosen in enumerate([[b], b.name, b], 1):
                become(tensors, step)
                a.calls.clear()
                report = getattr(bridge, method)(step=step, engines=chosen)
                report = report if method == "sync" else report.result()
                assert [engine.name for engine in report.engines] == [b.name] and not a.calls
                assert_serves(a, 0), assert_serves(b, step)
                assert (status_of(a).step, status_of(b).step) == (0, step)
            assert not bridge.disconnected()
            for chosen, words in ([], "names no engine"), (["tcp://127.0.0.1:1"], "not one of this bridge's engines"):
                with pytest.raises(InputError, match=words):
                    bridge.sync(engines=chosen)
            assert not bridge.sync().failed
            assert_serves(a, 3)


def test_any_rank_may_name_an_engine_but_all_must_choose():
    def train(group):
        own = [a.engine, b.engine][group.rank()]
        with Bridge(TensorSource(oracle.small_model(0), group=group), [own]) as bridge:
            report = bridge.sync(engines=[own] if group.rank() else [])
            with pytest.raises(InputError, match="rank 0 syncs all engines, and another only some"):
                bridge.sync(engines=[own] if group.rank() else None)
        return [engine.name for engine in report.engines]

    with Collector() as a, Collector() as b:
        assert on_ranks(2, train) == [[b.address]] * 2
    assert b.versions and not a.versions


def test_send_labels_its_folders(tmp_path):
    save_file(oracle.small_model(0), tmp_path / "model.safetensors")
    with Collector() as collector:
        fp8sync("send", tmp_path, tmp_path, "--to", collector.address, "--step", 7)
        assert status_of(collector.engine).step == collector.receiver.sink.weight_version == 8


def test_a_probe_measures_each_engine_and_disturbs_neither_weights_nor_sessions(tmp_path):
    tensors = oracle.small_model(1)
    with engine_here(tmp_path / "a", ranks=2) as engine, Collector() as collector:
        collector.engine.link = "tcp"
        engines = [engine, collector.engine, Store(tmp_path / "store")]
        with Bridge(TensorSource(tensors), engines, timeout=5) as bridge:
            bridge.sync()
            engine.calls.clear()
            bridge.add(Remote(free_address()))
            become(tensors, 2)
            first, second, store, absent = bridge.probe()
            assert not engine.calls and bridge.disconnected() == [absent.name]
        assert_serves(engine, 1)
        assert list(collector.versions) == [1] and status_of(engine).version == 1
    assert [(pair.receiver, pair.link) for pair in first.pairs] == [(each, "local") for each in engine.addresses]
    assert second.about["engine"] == "CallbackSink" and second.about["fp8sync"] and second.bytes_per_second > 0
    assert "link: tcp, for 1 of 1 pairs" in str(second) and store.about["versions"] == "1"
    assert "is it running?" in absent.error


def test_all_ranks_probe_together_and_get_the_same_figures():
    def train(group):
        with contextlib.closing(Bridge(TensorSource(oracle.small_model(0), group=group), [collector.engine])) as bridge:
            return bridge.probe()

    with Collector() as collector:
        ours, theirs = on_ranks(2, train)
    assert ours == theirs and [pair.trainer_rank for pair in ours[0].pairs] == [0, 1] and not collector.versions


@pytest.mark.usefixtures("a_gpu_and_a_machine_each")
@pytest.mark.parametrize(("delta", "link"), [(False, "nccl"), (True, "tcp")])
def test_a_probe_takes_the_link_that_a_sync_would(delta, link):
    with Collector() as collector:
        with contextlib.closing(Bridge(TensorSource(oracle.small_model(0)), [collector.engine], delta=delta)) as bridge:
            assert bridge.probe()[0].pairs[0].link == link == bridge.sync().engines[0].links[0]


def test_doctor():
    with Collector() as collector:
        (found,) = fp8sync("doctor", collector.address, "--json").json()["engines"]
        done = fp8sync("doctor", collector.address, free_address(), "--timeout", 1, status=1)
    assert found["pairs"][0]["link"] == "tcp" and found["bytes_per_second"] > 0 and not collector.versions
    assert "MB/s" in done.out and "FAILED" in done.out
