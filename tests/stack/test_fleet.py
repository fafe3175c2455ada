"""Real vLLM servers as a fleet: relays between them, a store that they follow, and the doctor."""

import contextlib

import pytest
import requests

from fp8sync.adapters.store import Store
from fp8sync.adapters.tensors import TensorSource
from fp8sync.adapters.vllm import VllmServer
from fp8sync.bridge import Bridge
from fp8sync.bridge.sender import chains
from tests.support.commands import fp8sync
from tests.support.rigs import on_ranks
from tests.support.stack.engines import Server, assert_same_ranks, cold_loads
from tests.support.stack.versions import config_for, tensors_of, two_versions


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("versions")
    two_versions(folder, "qwen3")
    return folder


def test_three_servers_take_one_copy_from_the_trainer_and_each_equals_a_cold_load(folder, monkeypatch):
    monkeypatch.setattr(chains, "_OPEN_SECONDS", 60)
    monkeypatch.setattr(chains, "_PATIENCE_SECONDS", 30)
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(Server(folder / "bf16", config_for(folder / "a"))) for _ in range(3)]
        colds = cold_loads([folder / "a", folder / "b"])
        tensors = tensors_of(folder / "a")
        engines = [VllmServer(server.ready().url) for server in servers]
        bridge = stack.enter_context(Bridge(TensorSource(tensors), engines, link="tcp", staged="if_room", timeout=120))
        for name, (bits, answer) in zip("ab", colds, strict=True):
            tensors.update(tensors_of(folder / name))
            report = bridge.sync()
            assert report.verified and 3 * sum(report.bytes_by_rank) == report.bytes_sent
            for server in servers:
                assert_same_ranks(server.inspect("bits"), bits)
                assert server.generate() == answer

        (found,) = fp8sync("doctor", servers[0].url, "--json", "--timeout", 120).json()["engines"]
        assert found["about"]["engine"].startswith("vLLM 0.") and "fp8-block (8 layers)" in found["about"]["format"]
        assert "in place" in found["about"]["kernels"] and found["pairs"][0]["link"] == "shm"
        assert servers[0].generate() == answer and not bridge.disconnected()


def test_two_trainer_ranks_publish_and_a_server_of_two_ranks_follows_with_no_trainer_alive(folder, tmp_path):
    def publish(group):
        """Each rank has every other layer."""
        tensors = {
            name: tensor for name, tensor in tensors_of(folder / "a").items() if ("layers.1." in name) == group.rank()
        }
        with Bridge(TensorSource(tensors, group=group), [Store(tmp_path)]) as bridge:
            bridge.sync(step=10)
            tensors.update({name: tensor for name, tensor in tensors_of(folder / "b").items() if name in tensors})
            return bridge.sync(step=11).step

    with Server(folder / "bf16", config_for(folder / "a"), tensor_parallel_size=2) as server:
        assert on_ranks(2, publish) == [11, 11]
        colds = cold_loads([folder / "b", folder / "a"], tensor_parallel_size=2)
        server.ready()
        for flags, step, (bits, answer) in zip((["--versions=1"], ["--step=10"]), ("11", "10"), colds, strict=True):
            fp8sync("follow", tmp_path, "--to", server.url, "--timeout", 120, *flags)
            assert_same_ranks(server.inspect("bits"), bits)
            assert server.generate() == answer
            assert requests.get(f"{server.url}/weight_info", timeout=60).json() == {"weight_version": step}
