"""A GPU engine's life: long runs, sleep, dead trainers, other kernels."""

import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import psutil
import pytest
import requests
import torch

from fp8sync.adapters.checkpoint import CheckpointSource
from fp8sync.adapters.tensors import TensorSource
from fp8sync.adapters.vllm import VllmLLM, VllmServer, engine_settings
from fp8sync.bridge import Bridge, RefusedError, status_of
from fp8sync.bridge.sender.engine_update import EngineUpdate
from tests.support import oracle
from tests.support.stack import architectures, tiny
from tests.support.stack.engines import CUTLASS, InProcess, Server, assert_same_ranks, cold_loads
from tests.support.stack.gpu_weights import Weights
from tests.support.stack.processes import GPU, Ranks, alone
from tests.support.stack.versions import a_b_a, config_for, tensors_of, two_versions

MLA = {"attention_backend": "TRITON_MLA", "enforce_eager": True, "compilation_config": {"mode": 0}, **CUTLASS}


KEPT_CONNECTIONS = 4  # calls on a server overlap, so its handle may come to keep this many


def long_run(folder, server, syncs):
    weights, stop, expected, samples = Weights(folder), threading.Event(), set(), []

    def ask():
        return [str(server.generate([5, 6, 7], 1)) for _ in iter(stop.is_set, True)]

    def sample():
        own = psutil.Process()
        here = {"rss": own.memory_info().rss, "descriptors": own.num_fds(), "gpu": torch.cuda.memory_reserved()}
        samples.append([here, *server.inspect("resources")])

    with Bridge(TensorSource(weights), [VllmServer(server.url)]) as bridge, ThreadPoolExecutor() as pool:
        for name in "ab":
            weights.become(name)
            bridge.sync()
            expected.add(str(server.generate([5, 6, 7], 1)))
        sample()
        asking = pool.submit(ask)
        try:
            for step in range(syncs):
                weights.become("ab"[step % 2])
                report = bridge.sync()
        finally:
            stop.set()
        answers = asking.result()
        sample()
    print("MEASURED", syncs, "syncs,", len(answers), "requests; before and after:", samples, report.phases)
    assert set(answers) == expected
    (trainer_before, *workers_before), (trainer_after, *workers_after) = samples
    assert trainer_after["descriptors"] < trainer_before["descriptors"] + KEPT_CONNECTIONS
    for before, after in zip(workers_before, workers_after, strict=True):
        assert after["descriptors"] <= before["descriptors"]
    for before, after in zip(*samples, strict=True):
        assert after["gpu"] <= before["gpu"] + (4 << 20)
        assert after["rss"] <= before["rss"] + (32 << 20)


def die_after_the_copy(folder, server):
    weights = Weights(folder)
    with mock.patch.object(EngineUpdate, "_read_back", lambda *_: os.kill(os.getpid(), signal.SIGKILL)):
        Bridge(TensorSource(weights), [VllmServer(server.url)]).sync()


def test_a_server_through_a_long_run_sleep_and_a_dead_trainer(tmp_path):
    folders = two_versions(tmp_path, "qwen3_moe")
    with Server(tmp_path / "bf16", config_for(folders[0]), enable_sleep_mode=GPU or None, **CUTLASS) as server:
        colds = dict(zip("ab", cold_loads(folders, **CUTLASS), strict=True))
        engine, weights = VllmServer(server.ready().url), Weights(tmp_path)

        def sync(bridge, name, then=None):
            weights.become(name)
            report = bridge.sync()
            if then:
                assert server.paused
                server.post(then)
            assert_same_ranks(server.inspect("bits"), colds[name][0])
            assert server.generate() == colds[name][1]
            return report

        long_run(tmp_path, server, 1000 if GPU else 20)

        version = status_of(engine).version
        with pytest.raises(EOFError):
            Ranks(1, die_after_the_copy, tmp_path, server).results()
        assert not status_of(engine).whole
        server.post("/resume")
        with pytest.raises(requests.Timeout):
            server.generate(timeout=1)
        with Bridge(TensorSource(weights), [engine]) as bridge:
            assert sync(bridge, "b").version == version + 1
            for level, name in ((2, "a"), (1, "b")) if GPU else ():
                server.post(f"/sleep?level={level}")
                with pytest.raises(RefusedError, match="asleep"):
                    bridge.sync()
                server.post("/wake_up?tags=weights")
                sync(bridge, name, then="/wake_up?tags=kv_cache")
        with Bridge(TensorSource(weights), [engine], staged=True) as bridge:
            weights.become("a")
            future = bridge.start_sync()
            weights.become("b")
            assert future.result().exact and server.generate() == colds["a"][1]
            assert_same_ranks(server.inspect("bits"), colds["a"][0])
        with Bridge(TensorSource(weights), [VllmServer(server.url, reload=True)]) as bridge:
            assert "reload" in sync(bridge, "b").engines[0].notes[0]


def _deepgemm(folder):
    engine = InProcess(folder / "bf16", config_for(folder / "a"))
    assert "DeepGemm" in str(engine.inspect("kernels")) or not GPU
    with Bridge(TensorSource(Weights(folder)), [VllmLLM(engine.llm)]) as bridge:
        assert bridge.sync().engines[0].links == ("local",)
    return engine.inspect("bits"), engine.generate(tokens=1)


def test_deepgemm_reads_scales_that_are_not_powers_of_two(tmp_path):
    """Into an in-process LLM. Rounded scales beside these bytes would be off by up to a factor of two."""
    folders = two_versions(tmp_path, "qwen3")
    running = Ranks(1, _deepgemm, tmp_path)
    ((cold_bits, (cold_tokens, cold_logprobs)),) = cold_loads(folders[:1], **CUTLASS)
    bits, (tokens, logprobs) = running.results()[0]
    print(
        "MEASURED DeepGEMM in place against CUTLASS cold:", tokens, cold_tokens[0], abs(logprobs[0] - cold_logprobs[0])
    )
    assert_same_ranks(bits, cold_bits)
    assert tokens[0] == cold_tokens[0] and abs(logprobs[0] - cold_logprobs[0]) < 0.1


def test_mla_parameters_and_absorbed_weights_equal_a_cold_load(tmp_path):
    """It generates nothing, because MLA's prefill needs FlashAttention."""
    colds = cold_loads(two_versions(tmp_path, "deepseek_v3"), generate=False, **MLA)
    assert any("W_UK_T" in name for name in colds[0][0][0])
    assert not alone(a_b_a, tmp_path, colds, False, False, MLA).engines[0].notes


def _with_draft(folder, changes, cold):
    from vllm.v1.worker import gpu_worker

    gpu_worker.warmup_kernels = lambda *_, **__: None  # it would run MLA's prefill
    if cold:
        return InProcess(folder / "b", **changes).inspect("draft_bits")
    engine = InProcess(folder / "b", {}, **changes)
    with Bridge(CheckpointSource(folder / "b"), [VllmLLM(engine.llm)]) as bridge:
        report = bridge.sync()
    assert not report.left_out and not report.engines[0].notes
    return engine.inspect("draft_bits")


def test_an_mtp_draft_is_updated_with_its_target(tmp_path):
    two_versions(tmp_path, "deepseek_v3", num_nextn_predict_layers=1)
    speculation = {"method": "mtp", "num_speculative_tokens": 1, "attention_backend": "TRITON_MLA"}
    changes = {"speculative_config": speculation, **MLA}
    synced, cold = [Ranks(1, _with_draft, tmp_path, changes, cold) for cold in (False, True)]
    assert_same_ranks(synced.results()[0], cold.results()[0])


def _draft_that_the_trainer_lacks(folder, changes):
    from vllm.v1.worker import gpu_worker

    gpu_worker.warmup_kernels = lambda *_, **__: None
    engine = InProcess(folder / "b", {}, load_format="auto", enable_sleep_mode=True, **changes)
    target = {name: tensor for name, tensor in tensors_of(folder / "a").items() if ".layers.2." not in name}
    loaded = engine.inspect("draft_bits")
    with Bridge(TensorSource(target), [VllmLLM(engine.llm)]) as bridge:
        assert "draft model is left out" in bridge.sync().engines[0].notes[0]
        engine.llm.sleep(level=1), engine.llm.wake_up()
        bridge.sync()
        own = [name for name in loaded[0] if "mtp_block" in name]
        assert own and all(engine.inspect("draft_bits")[0][name] == loaded[0][name] for name in own)
        engine.llm.sleep(level=2), engine.llm.wake_up(tags=["weights"])
        with pytest.raises(RefusedError, match="sleep level 2 discards"):
            bridge.sync()


def test_a_draft_that_sleep_has_discarded_is_not_served(tmp_path):
    two_versions(tmp_path, "deepseek_v3", num_nextn_predict_layers=1)
    speculation = {"method": "mtp", "num_speculative_tokens": 1, "attention_backend": "TRITON_MLA"}
    alone(_draft_that_the_trainer_lacks, tmp_path, {"speculative_config": speculation, **MLA})


def _only_loading(folder, overrides):
    """These models' attention cannot run without FlashAttention."""
    from vllm.v1.worker.gpu_worker import Worker
    from vllm.v1.worker.worker_base import CompilationTimes

    Worker.compile_or_warm_up_model = lambda _: CompilationTimes(0.0, 0.0)
    Worker.determine_available_memory = lambda worker: worker.cache_config.kv_cache_memory_bytes
    options = {"enforce_eager": True, "compilation_config": {"mode": 0}, "kv_cache_memory_bytes": 1 << 28}
    if "expert_dtype" in json.loads((folder / "cold/config.json").read_text()):  # DeepSeek-V4 needs these, and DeepGEMM
        options |= {"attention_backend": None, "kv_cache_dtype": "fp8", "block_size": 256, "tokenizer_mode": "hf"}
    else:
        options |= CUTLASS | {"attention_backend": None}
    if overrides is None:
        return InProcess(folder / "cold", **options).inspect("bits")
    engine = InProcess(folder / "bf16", {}, hf_overrides=overrides, **options)
    with Bridge(CheckpointSource(folder / "bf16"), [VllmLLM(engine.llm)]) as bridge:
        report = bridge.sync()
    assert report.verified and not report.engines[0].notes
    return engine.inspect("bits")


def _write_both_checkpoints(folder, model_type):
    architectures.write(folder / "bf16", model_type)
    overrides = engine_settings(folder / "bf16")["hf_overrides"]
    listed = overrides["quantization_config"]["ignored_layers"]
    tensors = tensors_of(folder / "bf16")
    for name in [name for name, t in tensors.items() if t.dim() == 2 and name.endswith(".weight")]:
        if name.removesuffix(".weight") not in listed and "embed" not in name:
            tensors[name], tensors[name + "_scale_inv"] = oracle.quantize(tensors[name])
    config = tiny.save(folder / "cold", folder / "bf16", tensors) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | overrides))
    return overrides


@pytest.mark.parametrize("model_type", ["glm_moe_dsa", "deepseek_v4", "kimi_linear"])
def test_the_parameters_of_models_with_sparse_or_linear_attention_equal_a_cold_load(tmp_path, model_type):
    overrides = alone(_write_both_checkpoints, tmp_path, model_type)
    as_given = {"VLLM_USE_DEEP_GEMM_E8M0": "0", "VLLM_KIMI_K3_GEMM_AR": "0"}
    synced, cold = [Ranks(1, _only_loading, tmp_path, given, environment=as_given) for given in (overrides, None)]
    assert_same_ranks(synced.results()[0], cold.results()[0])
