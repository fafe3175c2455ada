"""Real Megatron into real vLLM, both on the CPU."""

import json

import pytest

from fp8sync.adapters.checkpoint import CheckpointSource
from fp8sync.adapters.megatron import MegatronSource
from fp8sync.adapters.vllm import VllmServer
from fp8sync.bridge import Bridge, PeerError, status_of
from tests.support import oracle
from tests.support.commands import fp8sync
from tests.support.snippets import snippets
from tests.support.stack import tiny
from tests.support.stack.engines import Server, assert_same_ranks, cold_loads
from tests.support.stack.processes import Ranks, alone
from tests.support.stack.trainer import Trainer
from tests.support.stack.versions import config_for


def prepare(folder, family, **changes):
    """Write a BF16 model, and return the folder of its FP8 checkpoint for a cold load."""
    tensors = tiny.write(folder / "bf16", family, **changes)
    return tiny.save(folder / "cold", folder / "bf16", oracle.quantize_all(tensors))


def _sync(folder, settings, url):
    trainer = Trainer(folder / "bf16", **settings)
    with Bridge(MegatronSource(trainer.model, trainer.bridge), [VllmServer(url)]) as bridge:
        return bridge.sync()


def test_tied_embeddings_with_two_pipeline_stages_on_both_sides(tmp_path):
    """The last stage's head changes with the embedding, and nothing is reported missing."""
    cold = prepare(tmp_path, "qwen3", tie_word_embeddings=True)
    with Server(tmp_path / "bf16", config_for(cold), pipeline_parallel_size=2) as server:
        server.ready().inspect("poison")
        report = Ranks(2, _sync, tmp_path, {"pp": 2}, server.url).results()[0]
        bits = server.inspect("bits")
    assert report.exact
    assert not report.left_out
    assert_same_ranks(bits, cold_loads([cold], generate=False, pipeline_parallel_size=2)[0][0])


def _readme(folder, url):
    trainer = Trainer(folder / "bf16")
    (snippet,) = [each for each in snippets("README.md", "python") if "MegatronSource" in each]
    names = {"model": trainer.model, "auto_bridge": trainer.bridge, "data": [0, 1], "train_step": lambda _: None}
    exec(snippet.replace("http://127.0.0.1:8000", url), names)
    return names["report"]


def test_the_readmes_lines_reach_both_replicas_of_a_data_parallel_server(tmp_path):
    cold = prepare(tmp_path, "qwen3")
    with Server(tmp_path / "bf16", config_for(cold), data_parallel_size=2, api_server_count=1) as server:
        assert fp8sync("status", server.ready().url, "--json", "--timeout=60", status=1).json()["dummy"]
        server.inspect("mute_replica", 1)
        with pytest.raises(PeerError, match="only 1 of the engine's 2 workers"):
            Bridge(CheckpointSource(cold), [VllmServer(server.url)]).sync()
        report = alone(_readme, tmp_path, server.url)
        assert status_of(VllmServer(server.url)).version == report.version == 3
        server.inspect("save_by_replica", str(tmp_path))
    assert report.bytes_sent == pytest.approx(2 * (cold / "model.safetensors").stat().st_size, rel=0.01)
    (bits,), _ = cold_loads([cold], generate=False)[0]
    files = sorted(tmp_path.glob("replica-*.json"))
    assert [json.loads(path.read_text()) for path in files] == [bits, bits]
