"""vLLM's own weight version follows the syncs."""

import pytest
import requests

from fp8sync.adapters.tensors import TensorSource
from fp8sync.adapters.vllm import VllmServer
from fp8sync.bridge import Bridge
from tests.support.stack.engines import Server
from tests.support.stack.version_spans import IN_FLIGHT, assert_spans_match_the_weights
from tests.support.stack.versions import config_for, tensors_of, two_versions


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("versions")
    two_versions(folder, "qwen3")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder / "bf16", config_for(folder / "a")) as server:
        yield server.ready()


@pytest.mark.newest_vllm
@pytest.mark.parametrize(("in_flight", "pause"), [*((each, "bridge") for each in IN_FLIGHT), ("continue", "caller")])
def test_each_token_has_the_version_that_made_it(folder, server, in_flight, pause):
    assert_spans_match_the_weights(server, folder, in_flight, pause)


def test_syncs_with_no_step_are_counted_and_a_frameworks_own_label_stands_until_the_next(folder, server):
    def label():
        return requests.get(f"{server.url}/weight_info", timeout=60).json()["weight_version"]

    with Bridge(TensorSource(tensors_of(folder / "a")), [VllmServer(server.url)]) as bridge:
        bridge.sync()
        assert label() == "1"
        server.post("/update_weight_version", {"new_version": "mine"})
        assert label() == "mine"
        bridge.sync()
        assert label() == "2"
