"""Starting an engine: `fp8sync serve`, `engine_settings`, and what the plug-in does on other versions of vLLM."""

import json
import logging
import os
import socket
from unittest import mock

import pytest

from fp8sync.adapters.checkpoint import CheckpointSource, export_checkpoint
from fp8sync.adapters.torch import ModuleSource
from fp8sync.adapters.vllm import VllmLLM, VllmServer, engine_settings
from fp8sync.bridge import Bridge, RefusedError
from tests.support import oracle
from tests.support.commands import COMMAND, read_checkpoint
from tests.support.snippets import ROOT, snippets
from tests.support.stack import architectures, engines, rl, tiny
from tests.support.stack.processes import alone


class ServedByTheCommand(engines.Server):
    def command(self, folder, port):
        return [*COMMAND, "serve", str(folder), "--port", str(port)]


def _readmes_loop(folder, url):
    model = architectures.load(folder).float()
    (snippet,) = [each for each in snippets("README.md", "python") if "ModuleSource" in each]
    names = {"model": model, "data": [0, 1], "train_step": lambda _: model.model.norm.weight.data.mul_(2)}
    exec(snippet.replace("http://127.0.0.1:8000", url), names)
    return model.state_dict()


def test_the_command_starts_a_server_on_loopback_that_takes_the_readmes_syncs(tmp_path):
    tiny.write(tmp_path, "qwen3")
    environment = {"PYTHONPATH": engines.path_with_stand_ins(tmp_path / "site"), "VLLM_SERVER_DEV_MODE": "0"}
    with ServedByTheCommand(tmp_path, environment=environment, hf_overrides={"max_position_embeddings": 400}) as server:
        weights = alone(_readmes_loop, tmp_path, server.ready().url)
        oracle.assert_same(engines.served_tensors(server, tmp_path), rl.due_from(weights))
        assert server.generate([5, 6, 7], 2)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.2", int(server.url.rpartition(":")[2])))
        assert VllmServer(server.url).is_running(10)


@pytest.mark.exhaustive
def test_the_command_serves_a_models_own_config_that_is_too_long_for_an_argument(tmp_path):
    tensors = tiny.write(tmp_path / "bf16", "qwen3_moe", hidden_size=256)
    export_checkpoint(CheckpointSource(tmp_path / "bf16"), tmp_path / "out", format="mxfp4", only="experts")
    config = json.loads((tmp_path / "out/config.json").read_text())
    config["quantization_config"]["exclude"] += [f"mtp.layers.0.mlp.experts.{n}.down_proj" for n in range(4000)]
    (tmp_path / "out/config.json").write_text(json.dumps(config))
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nif 'serve' in sys.orig_argv:\n    import tests.support.stack.serve\n"
        "    from tests.support.stack import cpu_formats\n    cpu_formats.install()\n"
    )
    path = os.pathsep.join([str(tmp_path), str(ROOT), os.environ["PYTHONPATH"]])
    with ServedByTheCommand(tmp_path / "out", environment={"PYTHONPATH": path, "VLLM_SERVER_DEV_MODE": "0"}) as server:
        with Bridge(CheckpointSource(tmp_path / "bf16"), [VllmServer(server.ready().url)]) as bridge:
            converted = bridge.sync().converted
        assert {name for name, way in converted.items() if way == "quantized"} == {n for n in tensors if "experts" in n}
        assert server.generate([5, 6, 7], 2)


def _in_bf16(folder):
    """The engine starts from an FP8 release, and is then synced from a BF16 trainer."""
    export_checkpoint(CheckpointSource(folder / "bf16"), folder / "fp8")
    released = dict(read_checkpoint(folder / "fp8"))
    engine = engines.InProcess(folder / "fp8", **engine_settings(folder / "fp8", "bf16") | {"load_format": "auto"})
    name = "model.layers.0.mlp.down_proj.weight"
    dequantized = oracle.dequantize(released[name], released[f"{name}_scale_inv"]).bfloat16()
    assert oracle.same_bits(engines.served_tensors(engine, folder / "fp8")[name], dequantized)
    report = Bridge(CheckpointSource(folder / "bf16"), [VllmLLM(engine.llm)]).sync()
    assert report.exact and report.verified
    return engine.inspect("bits"), engine.generate()


@pytest.mark.oldest_versions
def test_an_engine_in_bf16_takes_exact_syncs_and_equals_a_cold_load(tmp_path):
    tiny.write(tmp_path / "bf16", "qwen3")
    assert [alone(_in_bf16, tmp_path)] == engines.cold_loads([tmp_path / "bf16"])


def _sync_fp32_masters(folder):
    model = architectures.load(folder).float()
    assert engine_settings(ModuleSource(model)) == engine_settings(folder)
    engine = engines.InProcess(folder, **engine_settings(folder))
    warned = []
    logging.getLogger("vllm").addHandler(mock.Mock(level=logging.WARNING, handle=warned.append))
    Bridge(ModuleSource(model), [VllmLLM(engine.llm)]).sync()
    oracle.assert_same(engines.served_tensors(engine, folder), rl.due_from(model.state_dict()))
    assert not warned, [record.getMessage() for record in warned]

    with mock.patch("importlib.metadata.version", return_value="0.99.0"):
        with mock.patch("fp8sync.adapters.vllm.worker.placement.in_place", side_effect=AttributeError("no x")):
            with pytest.raises(RefusedError, match=r"tested with vllm 0\.24 to 0\.36, and 0\.99\.0 is installed"):
                Bridge(ModuleSource(model.bfloat16()), [VllmLLM(engine.llm)]).sync()


@pytest.mark.oldest_versions
def test_an_llm_with_the_settings_takes_fp32_masters_with_no_warning_and_names_an_untested_version(tmp_path):
    tiny.write(tmp_path, "qwen3")
    alone(_sync_fp32_masters, tmp_path)
