"""What an engine does as it starts: it quantizes a checkpoint, and leaves room for syncs beside its KV cache."""

import json
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from fp8sync.adapters.checkpoint import CheckpointSource
from fp8sync.adapters.vllm import VllmLLM, engine_settings
from fp8sync.bridge import RefusedError, status_of
from tests.stack import zoo
from tests.support import oracle
from tests.support.stack import architectures, engines, rl, tiny
from tests.support.stack.engines import InProcess, assert_same_ranks
from tests.support.stack.format_syncs import Versions, write_bf16
from tests.support.stack.processes import alone
from tests.support.stack.refusals import assert_refused, sync, worker_of
from tests.support.stack.versions import tensors_of, two_versions

exhaustive = pytest.mark.exhaustive
GIB = 1 << 30


def start_from(folder, format=None, ignore=(), **changes):
    settings = engine_settings(folder, format, ignore=ignore) | {"load_format": "auto"}
    return InProcess(folder, all_formats=format is not None, **settings | changes)


def _blockwise(folder, tensors):
    engine = start_from(folder)
    oracle.assert_same(engines.served_tensors(engine, folder), rl.due_from(tensors))
    status = status_of(VllmLLM(engine.llm))
    assert (status.whole, status.dummy, status.version) == (True, False, 0)
    with pytest.raises(RefusedError, match="vLLM cannot reload"):
        engine.llm.collective_rpc("reload_weights")
    answer = engine.generate()
    assert sync(engine, CheckpointSource(folder)).verified
    assert engine.generate() == answer


@pytest.mark.oldest_versions
@pytest.mark.newest_vllm
def test_an_engine_serves_a_bf16_checkpoint_quantized(tmp_path):
    alone(_blockwise, tmp_path / "model", tiny.write(tmp_path / "model", "qwen3"))


def _as_after_a_sync(folder, format, changes):
    engine = start_from(folder, format, **changes)
    bits, answer = engine.inspect("bits"), engine.generate()
    engine.inspect("poison")
    sync(engine, CheckpointSource(folder))
    assert_same_ranks(engine.inspect("bits"), bits)
    assert engine.generate() == answer


@pytest.mark.parametrize(
    ("format", "changes"),
    [
        ("fp8-tensor", {"tensor_parallel_size": 2}),  # each scale spans both workers
        pytest.param("nvfp4", {}, marks=pytest.mark.oldest_versions),
        pytest.param("fp8-channel", {"tensor_parallel_size": 2, "enable_expert_parallel": True}, marks=exhaustive),
        pytest.param("mxfp8", {}, marks=exhaustive),
        pytest.param("mxfp4", {}, marks=exhaustive),
    ],
    ids=str,
)
def test_it_starts_with_the_bytes_that_a_sync_gives(tmp_path, format, changes):
    write_bf16(tmp_path / "bf16")
    save_file(Versions(tmp_path, {}).plain("a"), tmp_path / "bf16/model.safetensors")
    alone(_as_after_a_sync, tmp_path / "bf16", format, changes)


def _which_are_converted(folder):
    from fp8sync.adapters.vllm.worker.checkpoint_start import loader_for

    def is_converted(name, quantization, load_format="auto", draft=None):
        overrides = {"quantization_config": quantization} if quantization else {}
        model = SimpleNamespace(model=str(folder / name), revision=None, hf_overrides=overrides)
        load = SimpleNamespace(load_format=load_format, download_dir=None, device=None)
        config = SimpleNamespace(model_config=model, load_config=load, quant_config=object())
        stock = SimpleNamespace(load_config=load)
        return loader_for(stock, config, SimpleNamespace(model=draft or model.model)) is not stock

    def config_of(name, *format, **keywords):
        return engine_settings(folder / name, *format, **keywords)["hf_overrides"]["quantization_config"]

    assert is_converted("bf16", config_of("bf16"))
    assert is_converted("mislabelled", None)
    assert is_converted("a", config_of("a", "nvfp4"))
    assert is_converted("a", config_of("a", ignore=["model.layers.0.mlp.down_proj"]))
    assert not is_converted("a", config_of("a"))
    assert not is_converted("a", None)
    assert not is_converted("bf16", None)  # vLLM's own --quantization
    assert not is_converted("bf16", config_of("bf16"), "dummy")
    assert not is_converted("bf16", config_of("bf16"), draft="another/checkpoint")


def test_vllm_loads_a_checkpoint_only_in_the_engines_format(tmp_path):
    two_versions(tmp_path, "qwen3")
    tiny.save(tmp_path / "mislabelled", tmp_path / "bf16", tensors_of(tmp_path / "bf16"))
    config = json.loads((tmp_path / "bf16/config.json").read_text())
    config["quantization_config"] = engine_settings(tmp_path / "a")["hf_overrides"]["quantization_config"]
    (tmp_path / "mislabelled/config.json").write_text(json.dumps(config))
    alone(_which_are_converted, tmp_path)


def _unsound(folder, words):
    with pytest.raises(RefusedError, match=f"(?s)cannot start from .*{words}"):
        start_from(folder)


@pytest.mark.parametrize("fault", ["gets nothing", pytest.param("NaN", marks=exhaustive)])
def test_it_does_not_start_from_an_unsound_checkpoint(tmp_path, fault):
    tensors = tiny.write(tmp_path / "sound", "qwen3")
    if fault == "NaN":
        tensors["model.layers.1.mlp.down_proj.weight"][3, 5] = torch.nan
    else:
        del tensors["model.norm.weight"]
    tiny.save(tmp_path / "unsound", tmp_path / "sound", tensors)
    config = json.loads((tmp_path / "unsound/config.json").read_text())
    config.pop("quantization_config", None)
    (tmp_path / "unsound/config.json").write_text(json.dumps(config))
    alone(_unsound, tmp_path / "unsound", fault)


def _tower(folder):
    zoo.allow_on_cpu()
    architectures.write(folder, "qwen3_vl")
    quantization = engine_settings(folder)["hf_overrides"]["quantization_config"]
    engine = zoo.start_engine(folder, quantization, load_format="auto")
    bits = engine.inspect("bits")
    text = {name: tensor for name, tensor in tensors_of(folder).items() if "visual" not in name}
    assert "stay as loaded" in sync(engine, text).engines[0].notes[0]
    engine.inspect("poison")
    sync(engine, tensors_of(folder))
    assert engine.inspect("bits") == bits


@exhaustive
def test_it_keeps_the_checkpoints_tower_for_a_trainer_with_none(tmp_path):
    alone(_tower, tmp_path)


def _with_draft(folder):
    """vLLM's runner for the CPU does not speculate, so the draft is loaded here."""
    from vllm.config import SpeculativeConfig
    from vllm.model_executor.model_loader import get_model
    from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

    load = StandaloneCPUModelRunner.load_model

    def load_both(runner, *arguments, **keywords):
        load(runner, *arguments, **keywords)
        config = runner.vllm_config
        targets = {"target_model_config": config.model_config, "target_parallel_config": config.parallel_config}
        config.speculative_config = SpeculativeConfig(method="mtp", num_speculative_tokens=1, **targets)
        draft = get_model(vllm_config=config, model_config=config.speculative_config.draft_model_config)
        draft.model.embed_tokens = runner.model.model.embed_tokens
        draft.model.layers["2"].shared_head.head = runner.model.lm_head
        runner.get_draft_model = lambda: draft

    zoo.allow_on_cpu()
    StandaloneCPUModelRunner.load_model = load_both
    engine = start_from(folder)
    started_with = engine.inspect("draft_bits")
    sync(engine, tiny.randomize(tensors_of(folder), 5))
    assert engine.inspect("draft_bits") != started_with
    sync(engine, CheckpointSource(folder))
    assert engine.inspect("draft_bits") == started_with


@exhaustive
def test_a_draft_from_the_same_checkpoint_is_quantized_too(tmp_path):
    tiny.write(tmp_path, "glm4_moe", num_nextn_predict_layers=1)
    alone(_with_draft, tmp_path)


def _layer_needs(versions):
    engine = versions.dummy_engine()
    needs = worker_of(engine).weight_transfer_engine._sink.layer_needs
    experts = [tensor for name, tensor in versions.quantized("a").items() if ".experts." in name]
    assert needs.copy == pytest.approx(sum(tensor.nbytes for tensor in experts), rel=0.01)
    assert needs.peak > needs.copy

    empty = torch.empty

    def with_no_room(*shape, **keywords):
        if shape == (needs.copy,):
            raise torch.OutOfMemoryError
        return empty(*shape, **keywords)

    sync(engine, versions.plain("a"))
    answer = engine.generate()
    with mock.patch("torch.empty", with_no_room):
        assert_refused(engine, versions.plain("b"), "no memory left for a copy of one layer")
    assert engine.generate() == answer


def test_a_sync_with_no_room_for_a_layers_copy_is_refused_before_the_write(tmp_path):
    alone(_layer_needs, Versions.of(tmp_path, "mxfp8"))


def _left_free():
    from vllm.v1.worker.extensible_kv_cache import measure_kv_cache_bytes

    from fp8sync.adapters.serving.memory import LayerNeeds
    from fp8sync.adapters.vllm.worker.memory import set_aside

    def left_free(utilization, needs=None):
        """After vLLM has sized its cache, on a GPU of 80 GiB with 10 of weights."""
        worker = SimpleNamespace(requested_memory=int(80 * GIB * utilization))
        worker.init_snapshot = SimpleNamespace(free_memory=79 * GIB)
        if needs is not None:
            set_aside(worker, needs)
        measured = {"init_free_memory": 79 * GIB, "free_memory": 69 * GIB, "committed_bytes": 0}
        return 69 * GIB - measure_kv_cache_bytes(requested_memory=worker.requested_memory, **measured)

    assert left_free(1.0, LayerNeeds()) == left_free(1.0) + GIB
    assert left_free(1.0, LayerNeeds(copy=GIB, peak=2 * GIB, kept=GIB)) == left_free(1.0) + 4 * GIB
    assert left_free(0.5, LayerNeeds(copy=GIB, peak=2 * GIB)) == left_free(0.5)


def test_the_kv_cache_leaves_room_for_syncs_and_a_smaller_budget_stays():
    alone(_left_free)
