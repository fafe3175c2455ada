"""The command, in processes of its own."""

import importlib.metadata
import json
import os
import resource
import shutil
import signal
import socket
import subprocess
from unittest import mock

import pytest
import torch
import zmq

from fp8sync.adapters.checkpoint import CheckpointSink, CheckpointSource
from fp8sync.adapters.compare import Comparison, FormatCost
from fp8sync.adapters.models.shapes import SHAPES
from fp8sync.adapters.tensors import TensorSource
from fp8sync.bridge import Bridge, InputError, Receiver, RefusedError, Remote, SyncError, status_of
from fp8sync.cli import chart
from fp8sync.cli.main import app
from tests.support import oracle
from tests.support.commands import COMMAND, fp8sync, free_address, read_checkpoint, running, write_checkpoint
from tests.support.rigs import Collector


@pytest.fixture
def two(tmp_path):
    """The checkpoints of two steps: the first in one file, the second in three."""
    return [
        write_checkpoint(tmp_path / f"step{seed}", oracle.small_model(seed), shards=1 + 2 * seed) for seed in (0, 1)
    ]


def test_the_demo_learns_and_both_sides_agree():
    assert "the engine serves the very bytes" in fp8sync("demo").out


def test_the_benchmark_reports_bytes_and_changed_values(tmp_path):
    result = fp8sync("bench", "--json", "--repeats=1", "--plot", tmp_path / "chart.svg").json()
    assert "BF16 round trip" in (tmp_path / "chart.svg").read_text()
    assert 1.7 < result["bf16_bytes"] / result["fp8_bytes"] < 2
    assert 0 < result["values_changed"] <= result["values"]
    assert min(result[f"{row}_seconds"] for row in ("fp8", "bf16", "floor")) > 0
    assert result["link"] == "tcp"
    assert "GB on cpu" in fp8sync("bench", "--shape=deepseek-v3", "--device=cpu", status=2).err


def test_a_comparison_is_drawn_with_each_format(tmp_path):
    costs = {
        "nvfp4": FormatCost(0.8, 10**8, 0.2, {"a.weight": 0.09, "b.weight": 0.1}, ["b"], 11 * 10**7, 0.1),
        "bf16": FormatCost(0.0, 3 * 10**8, 0.0, {}, [], 3 * 10**8, 0.0),
    }
    chart.draw_comparison(Comparison(costs, {}, 40), tmp_path / "chart.svg")
    assert all(name in (tmp_path / "chart.svg").read_text() for name in costs)


def test_checkpoints_arrive_whole_at_two_receivers_and_versions_survive_a_restart(tmp_path, two):
    addresses = [free_address(), f"ipc://{tmp_path}/socket"]
    outs = [tmp_path / "by-tcp", tmp_path / "by-ipc"]
    size = sum(tensor.nbytes for tensor in oracle.small_model(0).values())
    for first in (1, 3):
        with running("receive", "--listen", addresses[0], "--out", outs[0], "--versions=2") as one:
            with running("receive", "--listen", addresses[1], "--out", outs[1], "--versions=2") as other:
                lines = fp8sync("send", *two, "--to", addresses[0], "--to", addresses[1], "--json").lines()
                assert (one.wait(20), other.wait(20)) == (0, 0)
        assert [(line["version"], line["bytes_sent"]) for line in lines] == [(first, 2 * size), (first + 1, 2 * size)]
    for out in outs:
        oracle.assert_same(read_checkpoint(out / "current"), oracle.small_model(1))
        assert json.loads((out / "current/tokenizer.json").read_text()) == {"from": "step1"}
        assert sorted(path.name for path in out.glob("[!.]*")) == ["current", "version-000003", "version-000004"]


def test_status_shows_the_trainers_step_only_where_one_was_given():
    tensors = oracle.small_model(0)
    with Collector() as collector, Bridge(TensorSource(tensors), [collector.engine]) as bridge:
        bridge.sync()
        assert fp8sync("status", collector.address, "--json").json() == {"version": 1, "whole": True}
        bridge.sync(step=0)
        assert fp8sync("status", collector.address, "--json").json() == {"version": 2, "whole": True, "step": 0}
        assert fp8sync("status", collector.address).out == "version 2 (step 0), whole\n"
    oracle.assert_same(collector.latest, tensors)


def test_a_receiver_tells_its_status_outlives_garbage_and_then_takes_a_delta(tmp_path, two):
    tensors = oracle.small_model(1)
    address = free_address()
    tensors["b.down_proj.weight"].view(torch.uint8)[::50, ::9] ^= 0x80
    later = write_checkpoint(tmp_path / "later", tensors)
    with running("receive", "--listen", address, "--out", tmp_path / "out", stderr=subprocess.PIPE) as receiver:
        assert fp8sync("status", address, "--json", "--timeout=30").json() == {"version": 0, "whole": True}
        assert receiver.poll() is None, receiver.stderr.read()
        assert not os.path.lexists(tmp_path / "out/current")
        with socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2]))) as raw:
            raw.sendall(b"GET / HTTP/1.1\r\n\r\n" + os.urandom(5000))
        with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
            dealer.linger = 20_000  # closing waits until the garbage has left
            dealer.connect(address)
            for frames in ([b""], [b"x" * 99999], [b"fp8sync/2 0", b"\xc1"], [b"a"] * 9):
                dealer.send_multipart(frames)
        full, delta = fp8sync("send", two[1], later, "--to", address, "--delta", "--json").lines()
        receiver.terminate()
        assert receiver.wait(20) == 0
        log = receiver.stderr.read()
    assert b"dropped a message" in log
    assert b"Traceback" not in log
    assert delta["bytes_sent"] < 0.015 * full["bytes_sent"]
    oracle.assert_same(read_checkpoint(tmp_path / "out/current"), tensors)
    assert "timed out" in fp8sync("status", address, "--timeout=0.3", status=1).err


def test_a_full_disk_fails_one_sync_and_loses_nothing(tmp_path, two):
    """A limit on file sizes makes the same writes fail."""

    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2 << 20, 2 << 20))

    address = free_address()
    out = tmp_path / "out"
    large = write_checkpoint(tmp_path / "large", {"w": torch.ones(1 << 20)})
    with running(
        "receive",
        "--listen",
        address,
        "--out",
        out,
        preexec_fn=limit,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ):
        assert "File too large" in fp8sync("send", two[0], large, "--to", address, status=1).err
        oracle.assert_same(read_checkpoint(out / "current"), oracle.small_model(0))
        assert not (out / ".fp8sync-partial").exists()
        with Bridge(CheckpointSource(two[1]), [Remote(address)]) as bridge:
            assert bridge.sync().version == 2
        oracle.assert_same(read_checkpoint(out / "current"), oracle.small_model(1))


def test_a_disk_with_no_room_is_refused_at_once(tmp_path):
    with Receiver(CheckpointSink(tmp_path)) as receiver, mock.patch("shutil.disk_usage", lambda _: mock.Mock(free=5)):
        with pytest.raises(SyncError, match="no space left"):
            Bridge(TensorSource(oracle.small_model(0)), [Remote(receiver.address)]).sync()
    assert [path.name for path in tmp_path.iterdir()] == [".fp8sync-lock"]


def truncate(folder):
    os.truncate(folder / "model-00002-of-00003.safetensors", 3000)


def scramble(folder):
    with open(folder / "model-00002-of-00003.safetensors", "r+b") as file:
        file.write(b"\xff" * 30)


def lose_a_shard(folder):
    (folder / "model-00002-of-00003.safetensors").unlink()


def lose_a_shard_and_the_index(folder):
    lose_a_shard(folder)
    (folder / "model.safetensors.index.json").unlink()


@pytest.mark.parametrize(
    ("damage", "match"),
    [
        (truncate, "00002-of-00003.safetensors is damaged"),
        (scramble, "00002-of-00003.safetensors is damaged"),
        (lose_a_shard, "00002-of-00003.safetensors is missing"),
        (lose_a_shard_and_the_index, "2 of the 3 files"),
        (lambda folder: (folder / "model.safetensors.index.json").write_text("{"), "index.json is not valid JSON"),
        (lambda folder: (folder / "config.json").write_text("[1"), "config.json is not valid JSON"),
        (shutil.rmtree, "does not exist"),
    ],
)
def test_damage_is_named(two, damage, match):
    damage(two[1])
    with pytest.raises(InputError, match=match):
        CheckpointSource(two[1])


def test_nothing_is_sent_if_a_later_checkpoint_is_damaged(tmp_path, two):
    truncate(two[1])
    with Receiver(CheckpointSink(tmp_path / "out")) as receiver:
        assert "damaged" in fp8sync("send", *two, "--to", receiver.address, status=2).err
        assert status_of(Remote(receiver.address)).version == 0
    assert not read_checkpoint(tmp_path / "out/current")


@pytest.mark.parametrize(
    "name", ["../escape", "{root}/escape", "a/b", "..", "", "model.safetensors", "a\0b", ".fp8sync-lock"]
)
def test_a_sender_cannot_name_a_file_outside_the_version(tmp_path, name):
    source = TensorSource({"w": torch.ones(3)}, files={name.format(root=tmp_path): b"x"})
    with Receiver(CheckpointSink(tmp_path / "out")) as receiver, pytest.raises(RefusedError, match="not a name"):
        Bridge(source, [Remote(receiver.address)]).sync()
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == [".fp8sync-lock"]


def test_a_large_model_is_stored_in_shards_with_an_index(tmp_path):
    with Receiver(CheckpointSink(tmp_path, shard_bytes=200_000)) as receiver:
        Bridge(TensorSource(oracle.small_model(0)), [Remote(receiver.address)]).sync()
    listed = json.loads((tmp_path / "current/model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(listed.values())) > 2
    assert sorted(listed) == sorted(oracle.small_model(0))
    oracle.assert_same(read_checkpoint(tmp_path / "current"), oracle.small_model(0))


def test_a_folder_in_use_or_with_a_strangers_current_is_left_alone(tmp_path):
    (tmp_path / "theirs/current").mkdir(parents=True)
    first = CheckpointSink(tmp_path / "ours")
    for folder, match in (("ours", "another receiver"), ("theirs", "move it away")):
        with pytest.raises(InputError, match=match):
            CheckpointSink(tmp_path / folder)
    first.close()
    assert (tmp_path / "theirs/current").is_dir()


def test_bad_arguments_exit_with_2(tmp_path, two):
    assert "not an address" in fp8sync("send", two[0], "--to", "localhost:5555", status=2).err
    exposed = fp8sync("receive", "--listen", "tcp://0.0.0.0:5555", "--out", tmp_path / "x", status=2)
    assert "beyond loopback" in exposed.err
    assert not (tmp_path / "x").exists()


@pytest.fixture
def two_hosts():
    """Network namespaces joined by a cable."""
    names = [f"fp8sync-{os.getpid()}-{index}" for index in range(2)]

    def ip(command):
        return subprocess.run(["ip", *command.split()], capture_output=True).returncode == 0

    try:
        if not (shutil.which("ip") and all(ip(f"netns add {name}") for name in names)):
            pytest.skip("this machine does not allow network namespaces")
        assert ip(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
        for number, name in enumerate(names, 1):
            assert ip(f"-n {name} addr add 192.0.2.{number}/24 dev cable")
            assert ip(f"-n {name} link set cable up")
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        if shutil.which("ip"):
            for name in names:
                ip(f"netns del {name}")


def test_between_two_hosts_with_a_secret(tmp_path, two, two_hosts):
    address = "tcp://192.0.2.2:5555"
    environment = os.environ | {"FP8SYNC_SECRET": "a secret of the right length"}
    with running(
        "receive", "--listen", address, "--out", tmp_path / "out", "--versions=2", prefix=two_hosts[1], env=environment
    ) as receiver:
        subprocess.run(
            [*two_hosts[0], *COMMAND, "send", *two, "--to", address], env=environment, check=True, timeout=120
        )
        assert receiver.wait(20) == 0
    oracle.assert_same(read_checkpoint(tmp_path / "out/current"), oracle.small_model(1))


def test_the_version_is_printed():
    assert fp8sync("--version").out == f"fp8sync {importlib.metadata.version('fp8sync')}\n"


def serve(*arguments):
    """The flags and environment with which `fp8sync serve` would become vLLM."""
    with mock.patch("os.execve") as become, mock.patch("importlib.util.find_spec", return_value=object()):
        app(["serve", *map(str, arguments)], standalone_mode=False)
    _, command, environment = become.call_args.args
    return command[command.index("serve") + 2 :], environment


@pytest.mark.parametrize("host", [["--host", "0.0.0.0"], ["--host=::"], ["--host", ""], ["--hos", "10.0.0.1"]])
def test_serve_listens_beyond_loopback_only_with_a_key_a_secret_or_consent(tmp_path, monkeypatch, host):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["small-dense"]))
    for no_key in ([], ["--api-key", ""]):
        with pytest.raises(InputError, match=r"beyond loopback.*--api-key.*FP8SYNC_SECRET.*--insecure"):
            serve(tmp_path, *host, *no_key)
    assert serve(tmp_path, *host, "--api_key=k")[0][-1] == "--api_key=k"
    flags, environment = serve(tmp_path, *host, "--insecure")
    assert "--insecure" not in flags and environment["FP8SYNC_INSECURE"] == "1"
    for variable in ("VLLM_API_KEY", "FP8SYNC_SECRET"):
        with monkeypatch.context() as patch:
            patch.setenv(variable, "sixteen letters or more")
            assert serve(tmp_path, *host)[0][-len(host) :] == host


def test_serve_adds_its_settings_to_the_users_flags_and_gives_way_to_those(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["small-dense"]))
    own = ["-tp", "2", "--host=127.0.0.2", "--load_format", "auto"]
    flags, environment = serve(tmp_path, *own, "--ignore", "model.layers.0", "--hf-overrides", '{"rope_theta": 5}')
    assert flags[-len(own) :] == own and environment["VLLM_SERVER_DEV_MODE"] == "1"
    added = dict(zip(flags[: -len(own) : 2], flags[1 : -len(own) : 2], strict=True))
    assert list(added) == ["--hf-overrides", "--weight-transfer-config", "--scheduler-cls"]
    overrides = json.loads(added["--hf-overrides"])
    assert overrides["rope_theta"] == 5
    assert "model.layers.0.mlp.down_proj" in overrides["quantization_config"]["ignored_layers"]
    assert serve(tmp_path)[0][-2:] == ["--host", "127.0.0.1"]
    assert "W4A16_NVFP4" in "".join(serve(tmp_path, "--format", "nvfp4")[0])
    for arguments, reason in [
        (["--format", "int3"], "int3"),
        (["--only", "experts"], "no routed experts"),
        (["--hf-overrides", "{"], "not JSON"),
        (["--hf-overrides", "[1]"], "must be a dict"),
        (["--hf-overrides.rope_theta", "5"], "one JSON object"),
    ]:
        with pytest.raises(InputError, match=reason):
            serve(tmp_path, *arguments)
