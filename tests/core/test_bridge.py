"""A bridge and its receivers, on threads of one process."""

import contextlib
import itertools
import logging
import threading
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

from fp8sync.adapters.tensors import ShardSink, TensorSource, shards_of
from fp8sync.bridge import (
    Bridge,
    DivergedError,
    InputError,
    Network,
    PeerError,
    Receiver,
    RefusedError,
    Remote,
    SyncError,
    SyncTimeout,
    status_of,
)
from fp8sync.bridge.links import tcp
from fp8sync.bridge.links.slots import Unpacker
from fp8sync.transport import channel
from tests.support import oracle
from tests.support.commands import free_address
from tests.support.rigs import Collector, become, impatient_group, on_ranks

SECRET = Network(secret="correct horse battery staple")


@pytest.fixture
def collector():
    with Collector() as collector:
        yield collector


@pytest.mark.parametrize("link", ["local", "shm", "tcp"])
def test_each_version_arrives_bit_for_bit(collector, link):
    """The tensors change in place, then move, then change their shapes."""
    tensors = oracle.small_model(0)
    others = {"turned": torch.randn(40, 30).T, "every other": torch.arange(10)[::2], "none": torch.zeros(0, 4)}
    with Bridge(TensorSource(tensors), [collector.engine], link=link) as bridge:
        changes = (
            lambda: become(tensors, 1),
            lambda: tensors.update(oracle.small_model(2)),
            lambda: tensors.update(others),
        )
        for version, change in enumerate((*changes, lambda: others["turned"].add_(1)), 1):
            change()
            report = bridge.sync()
            oracle.assert_same(collector.versions[version], tensors)
            assert (report.version, report.exact, report.engines[0].links) == (version, True, (link,))
            assert report.bytes_sent == sum(tensor.nbytes for tensor in tensors.values())


def test_scale_padding_is_never_read(collector):
    data, scales = oracle.quantize(oracle.blocky(2048, 768, torch.Generator()))
    padded = torch.cat([scales, torch.full((16, 2), torch.nan)], 1)
    with Bridge(TensorSource({"w": data, "w_scale_inv": padded[:, :6]}), [collector.engine]) as bridge:
        bridge.sync()
    oracle.assert_same(collector.latest, {"w": data, "w_scale_inv": scales})


@pytest.mark.parametrize("link", ["shm", "tcp"])
def test_a_tensor_larger_than_the_staging_memory_is_split(collector, link):
    tensors, staging = {"embedding": torch.randn(4096, 1024)}, 4 << 20
    with Bridge(TensorSource(tensors), [collector.engine], link=link, staging_bytes=staging) as bridge:
        bridge.sync()
        (outlet,) = bridge._rank.connections.outlets()
        assert outlet.end._memory.nbytes <= staging
    oracle.assert_same(collector.latest, tensors)


@pytest.mark.parametrize("link", ["shm", "tcp"])
def test_a_slow_rank_still_reads_what_was_meant_for_it(link):
    tensors, unpack = {"w": torch.randn(2048, 1024)}, Unpacker.take
    copies = [{"w": torch.zeros(2048, 1024)} for _ in range(2)]
    with Receiver(ShardSink(shards_of(copies[0]))) as quick, Receiver(ShardSink(shards_of(copies[1]))) as slow:

        def dawdle(*arguments):
            time.sleep(0.01 * (threading.current_thread() is slow._thread))
            unpack(*arguments)

        options = {"link": link, "staging_bytes": 1 << 20, "verify": False}
        with (
            mock.patch.object(Unpacker, "take", dawdle),
            Bridge(TensorSource(tensors), [Remote(quick.address, slow.address)], **options) as bridge,
        ):
            bridge.sync()
    assert all(torch.equal(copy["w"], tensors["w"]) for copy in copies)


def test_a_transfer_may_outlast_the_timeout_while_it_makes_progress(collector):
    """Meanwhile the other rank, which has little to send, and the second engine wait."""
    pack = tcp._Sender.pack

    def slowly(*arguments):
        time.sleep(0.05)
        return pack(*arguments)

    def work(group):
        tensors = {f"w{group.rank()}": torch.ones(2048 if group.rank() else 1, 1024)}
        engines = [Remote(collector.address, link="tcp"), idle.engine]
        with Bridge(TensorSource(tensors, group=group), engines, timeout=0.8, staging_bytes=1 << 20) as bridge:
            return bridge.sync()

    with mock.patch.object(tcp._Sender, "pack", slowly), Collector() as idle:
        reports = on_ranks(2, work)
    assert all(report.seconds > 2 and not report.failed for report in reports)
    oracle.assert_same(collector.latest, {"w0": torch.ones(1, 1024), "w1": torch.ones(2048, 1024)})


def test_freed_storage_is_an_error_and_new_storage_is_followed(collector):
    tensors = oracle.small_model(0)
    with Bridge(TensorSource(tensors), [collector.engine]) as bridge:
        bridge.sync()
        storage = tensors["embed.weight"].untyped_storage()
        size = storage.nbytes()
        storage.resize_(0)
        with pytest.raises(InputError, match=r"embed.weight has been freed"):
            bridge.sync()
        storage.resize_(size)
        become(tensors, 1)
        assert bridge.sync().version == 2
    oracle.assert_same(collector.latest, oracle.small_model(1))


@pytest.mark.parametrize(
    ("name", "value"),
    [("a.q_proj.weight", torch.nan), ("norm.weight", torch.nan)]
    + [("a.q_proj.weight_scale_inv", value) for value in (torch.nan, torch.inf, -1.0)],
)
def test_a_diverged_rank_fails_the_sync_on_all_ranks_before_any_write(name, value):
    served = oracle.small_model(9)

    def work(group):
        tensors = {key: t for key, t in oracle.small_model(0).items() if (key[:3] == name[:3]) == (group.rank() == 1)}
        with Bridge(TensorSource(tensors, group=group), [Remote(receiver.address)]) as bridge:
            if group.rank() == 1:
                tensors[name].view(-1)[-1] = value
            return bridge.sync()

    with Receiver(ShardSink(shards_of(served))) as receiver:
        errors = on_ranks(3, work)
        assert status_of(Remote(receiver.address)).whole
    assert all(isinstance(error, DivergedError) for error in errors) and len(set(map(str, errors))) == 1
    assert "trainer rank 1" in str(errors[0]) and name.removesuffix("_scale_inv") in str(errors[0])
    oracle.assert_same(served, oracle.small_model(9))


def test_a_receivers_error_reaches_every_rank_and_the_next_sync_works(collector):
    collector.error = OSError("the disk is on fire")

    def work(group):
        with Bridge(TensorSource(oracle.small_model(0), group=group), [collector.engine], timeout=2) as bridge:
            with pytest.raises(SyncError, match="the disk is on fire"):
                bridge.sync()
            group.barrier().wait()
            collector.error = None
            return bridge.sync().version

    assert on_ranks(3, work) == [1, 1, 1]
    oracle.assert_same(collector.latest, oracle.small_model(0))


@impatient_group()
def test_a_rank_that_never_syncs_is_named_and_the_next_round_works(collector):
    first_rank_gave_up = threading.Event()

    def work(group):
        with Bridge(TensorSource(oracle.small_model(0), group=group), [collector.engine], timeout=1) as bridge:
            if group.rank() == 2:
                first_rank_gave_up.wait(60)
            with pytest.raises(SyncTimeout, match="trainer rank 2"):
                bridge.sync()
            if group.rank() == 0:
                first_rank_gave_up.set()
            group.barrier().wait()
            return bridge.sync().version

    assert on_ranks(3, work) == [1, 1, 1]
    oracle.assert_same(collector.latest, oracle.small_model(0))


@impatient_group()
def test_the_next_round_works_when_a_ranks_withdrawal_travels_slowly(collector):
    receive, delayed = channel.Listener.receive, {}

    def receive_halts_late(listener, timeout):
        if listener in delayed:
            due, _ = delayed[listener]
            return delayed.pop(listener)[1] if time.monotonic() > due else None
        envelope = receive(listener, timeout)
        if envelope and type(envelope.message).__name__ == "Halt":
            delayed[listener] = time.monotonic() + 0.2, envelope
            return None
        return envelope

    def work(group):
        with Bridge(TensorSource(oracle.small_model(0), group=group), [collector.engine], timeout=2) as bridge:
            if group.rank() == 1:
                with pytest.raises(SyncTimeout, match="trainer rank 0"):
                    bridge.sync()
            group.barrier().wait()
            return bridge.sync().version

    with mock.patch.object(channel.Listener, "receive", receive_halts_late):
        assert on_ranks(2, work) == [1, 1]
    oracle.assert_same(collector.latest, oracle.small_model(0))


@pytest.mark.parametrize("verdict", range(3))
def test_ranks_are_in_step_again_after_one_missed_a_verdict(collector, verdict):
    send, verdicts, lost = channel.Listener.send, itertools.count(), []

    def lossy(listener, peer, message):
        if type(message).__name__ == "Verdict" and message.call == 3 and next(verdicts) == verdict:
            lost.append(message)
        else:
            send(listener, peer, message)

    def work(group):
        tensors = oracle.small_model(0)
        with Bridge(TensorSource(tensors, group=group), [collector.engine], timeout=1) as bridge:
            with contextlib.suppress(PeerError):
                bridge.sync()
            group.barrier().wait()
            become(tensors, 1)
            return bridge.sync().exact

    with mock.patch.object(channel.Listener, "send", lossy):
        assert on_ranks(2, work) == [True, True]
    assert len(lost) == 1
    oracle.assert_same(collector.latest, oracle.small_model(1))


def test_engines_die_restart_join_and_leave(collector):
    tensors, address = oracle.small_model(0), free_address()
    with Collector(address) as other:
        bridge = Bridge(TensorSource(tensors), [other.engine, collector.engine], timeout=1)
        assert not bridge.sync().failed
    for version in (2, 3):
        report = bridge.sync()
        assert (
            list(report.failed) == [address]
            and report.version == version
            and report.metrics()["fp8sync/engines_failed"] == 1
        )
    become(tensors, 1)
    with Collector(address) as restarted, Collector() as late:
        bridge.add(late.engine)
        bridge.remove(collector.engine)
        assert [engine.version for engine in bridge.sync().engines] == [1, 1]
        bridge.close()
    oracle.assert_same(restarted.latest, tensors), oracle.assert_same(late.latest, tensors)
    assert max(collector.versions) == 3


def test_a_newer_sender_takes_over_and_the_late_frames_of_the_old_one_are_ignored():
    served, pack, frames = oracle.small_model(9), tcp._Sender.pack, []

    def overtaken(*arguments):
        frames.append(None)
        if len(frames) == 2:
            with Bridge(TensorSource(oracle.small_model(3)), [engine], link="local") as newer:
                assert newer.sync().version == 1
        return pack(*arguments)

    with Receiver(ShardSink(shards_of(served))) as receiver, mock.patch.object(tcp._Sender, "pack", overtaken):
        engine = Remote(receiver.address)
        with Bridge(TensorSource(oracle.small_model(5)), [engine], link="tcp", staging_bytes=1 << 20) as older:
            with pytest.raises(PeerError, match="taken over"):
                older.sync()
        assert status_of(engine).whole
    oracle.assert_same(served, oracle.small_model(3))


def test_training_goes_on_while_a_snapshot_travels(collector):
    tensors, go, pack = oracle.small_model(0), threading.Event(), tcp._Sender.pack
    with mock.patch.object(tcp._Sender, "pack", lambda *arguments: go.wait(10) and pack(*arguments)):
        with Bridge(TensorSource(tensors), [collector.engine], link="tcp") as bridge:
            future = bridge.start_sync()
            become(tensors, 1)
            assert not future.done()
            go.set()
            assert bridge.sync().version == 2 and future.result().version == 1
    oracle.assert_same(collector.versions[1], oracle.small_model(0))
    oracle.assert_same(collector.versions[2], oracle.small_model(1))


@pytest.mark.parametrize("link", ["local", "shm", "tcp"])
def test_memory_descriptors_and_threads_are_flat(link):
    """With a new session every tenth sync."""
    process, samples, tensors = psutil.Process(), [], oracle.small_model(0)
    with Receiver(ShardSink(shards_of(oracle.small_model(1)))) as receiver:
        for session in range(30):
            with Bridge(TensorSource(tensors), [Remote(receiver.address)], link=link) as bridge:
                for _ in range(10):
                    bridge.sync()
            if session in (1, 29):
                time.sleep(0.2)
                segments = [*Path("/dev/shm").glob(f"fp8sync-{'?' * 32}")]
                samples.append((process.memory_info().rss, process.num_fds(), process.num_threads(), len(segments)))
    assert samples[1][0] < samples[0][0] + (8 << 20) and all(
        a <= b for a, b in zip(samples[1][1:], samples[0][1:], strict=True)
    )


def test_a_secret_lets_in_only_those_who_have_it():
    tensors = oracle.small_model(0)
    with Collector(network=SECRET) as collector:
        for network in (Network(), Network(secret="another secret, as long")):
            with pytest.raises(PeerError, match="FP8SYNC_SECRET"):
                Bridge(TensorSource(tensors), [collector.engine], network=network, timeout=1).sync()
        with Bridge(TensorSource(tensors), [collector.engine], network=SECRET, link="tcp") as bridge:
            assert bridge.sync().version == 1
    oracle.assert_same(collector.latest, tensors)


def test_beyond_loopback_needs_a_secret_or_an_opt_out():
    """The check alone, so that nothing is bound or dialled."""
    for address in (
        "tcp://0.0.0.0:5555",
        "tcp://*:5555",
        "tcp://192.0.2.1:5555",
        "tcp://host.invalid:1",
        "tcp://[::]:1",
    ):
        with pytest.raises(ValueError, match="beyond loopback"):
            Network().check(address)
        SECRET.check(address), Network(insecure=True).check(address)
    for address in ("tcp://localhost:1", "tcp://127.8.8.8:1", "tcp://[::1]:1", "ipc:///tmp/x"):
        Network().check(address)


def test_two_receivers_never_share_an_address(tmp_path):
    (tmp_path / "file").write_text("precious")
    with Collector(f"ipc://{tmp_path}/socket") as by_path, Collector() as by_port:
        for address in (by_path.address, by_port.address, f"ipc://{tmp_path}/file"):
            with pytest.raises(InputError, match="cannot listen"):
                Collector(address)
    assert (tmp_path / "file").read_text() == "precious"


@pytest.mark.parametrize("older_side", ["trainer", "engine"])
def test_another_build_is_refused_at_once_with_both_versions(collector, older_side):
    frames, theirs = channel._frames, collector.receiver._thread

    def of_two_builds(*arguments):
        first, *rest = frames(*arguments)
        side = "engine" if threading.current_thread() is theirs else "trainer"
        return [first.replace(channel.PROTOCOL, b"fp8sync/1") if side == older_side else first, *rest]

    message = "speaks fp8sync/1 and this side fp8sync/2: upgrade both"
    with mock.patch.object(channel, "_frames", of_two_builds), pytest.raises(RefusedError, match=message):
        Bridge(TensorSource(oracle.small_model(0)), [collector.engine]).sync()
    assert not collector.versions


@pytest.mark.parametrize(
    "options",
    [{"timeout": 0}, {"timeout": float("nan")}, {"link": "rdma"}, {"staging_bytes": 5}, {"in_flight": "drop"}],
)
def test_bad_options_are_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Bridge(TensorSource(oracle.small_model(0)), [], **options)


def test_misuse_is_explained(collector):
    source = TensorSource(oracle.small_model(0))
    for match, misuse in (
        ("not a source", lambda: Bridge({}, [])),
        ("not an engine", lambda: Bridge(source, ["http://127.0.0.1:1"])),
        ("given twice", lambda: Bridge(source, [collector.engine] * 2)),
        ("no engine", lambda: Bridge(source, []).sync()),
        ("no tensors", lambda: Bridge(TensorSource({}), [collector.engine]).sync()),
        ("nccl link cannot", lambda: Bridge(source, [collector.engine], link="nccl").sync()),
        ("not a plain tensor", lambda: TensorSource({"w": [1]})),
    ):
        with pytest.raises(InputError, match=match):
            misuse()


def test_metrics_logging_and_prometheus(collector, caplog):
    from prometheus_client import CollectorRegistry

    from fp8sync.adapters.prometheus import Metrics

    registry = CollectorRegistry()
    metrics = Metrics(registry)
    with (
        caplog.at_level(logging.INFO, "fp8sync"),
        Bridge(TensorSource({"w": torch.ones(250)}), [collector.engine]) as bridge,
    ):
        for _ in range(2):
            metrics.observe(report := bridge.sync())
    flat = report.metrics()
    assert all(type(value) in (int, float) for value in flat.values()) and "version 2" in caplog.text
    assert (flat["fp8sync/version"], flat["fp8sync/bytes_sent"]) == (2, 1000) and flat["fp8sync/copy_seconds"] > 0
    labels = {"engine": collector.address}
    assert registry.get_sample_value("fp8sync_version", labels) == 2
    assert registry.get_sample_value("fp8sync_bytes_total", labels) == 2000
