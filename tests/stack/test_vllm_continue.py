"""`in_flight="continue"` on engines of other kinds than the one in test_vllm_sessions.py."""

from unittest import mock

import pytest

from tests.support.stack import tiny
from tests.support.stack.engines import PROMPT, InProcess, cold_loads
from tests.support.stack.processes import alone
from tests.support.stack.sessions import Requests, assert_recomputed, computing, sync
from tests.support.stack.versions import config_for, kv_scales, tensors_of, two_versions

pytestmark = pytest.mark.exhaustive


def _run_on(engine, folder, cold):
    sync(engine, folder / "a")
    requests = Requests(engine)
    with computing(engine, tokens=len(PROMPT) + 39):
        requests.start("running", PROMPT, 40)
        sync(engine, folder / "b", in_flight="continue")
        requests.run()
    assert engine.generate() == cold[1] and engine.cached_tokens == 0
    engine.generate(PROMPT + requests.tokens("running"), 1)
    assert 0 < engine.cached_tokens <= len(PROMPT), "only the blocks of the request just before may be shared"


def _two_kinds_of_cache(folder, cold):
    engine = InProcess(folder / "bf16", config_for(folder / "a"))
    manager = engine.llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_manager
    assert type(manager.coordinator).__name__ == "HybridKVCacheCoordinator"
    _run_on(engine, folder, cold)


def test_a_hybrid_cache_with_a_sliding_window(tmp_path):
    window = {"sliding_window": 64, "layer_types": ["sliding_attention", "full_attention"]}
    _, second = two_versions(tmp_path, "llama", **window)
    alone(_two_kinds_of_cache, tmp_path, cold_loads([second])[0])


def _overlapping_batches(folder, cold):
    """vLLM turns this off on the CPU, since it gains nothing there."""
    from vllm.platforms.cpu import CpuPlatform

    check = CpuPlatform.check_and_update_config

    def allow(config):
        check(config)
        config.scheduler_config.async_scheduling = True

    with mock.patch.object(CpuPlatform, "check_and_update_config", staticmethod(allow)):
        engine = InProcess(folder / "bf16", config_for(folder / "a"))
    assert "Async" in type(engine.llm.llm_engine.engine_core.engine_core.scheduler).__name__
    _run_on(engine, folder, cold)


def test_asynchronous_scheduling_with_a_batch_under_way(tmp_path):
    _, second = two_versions(tmp_path, "qwen3")
    alone(_overlapping_batches, tmp_path, cold_loads([second])[0])


def _scales(folder):
    """Attention on an FP8 cache needs AVX-512 on the CPU, so it is left out. Only the scheduling is looked at."""
    with (
        mock.patch("vllm.v1.attention.backends.cpu_attn._get_attn_isa", return_value="vec"),
        mock.patch("vllm.v1.attention.backends.cpu_attn.CPUAttentionBackend.supports_kv_cache_dtype"),
        mock.patch("vllm.model_executor.layers.attention.Attention.forward", lambda _, query, *__, **___: query),
    ):
        engine = InProcess(folder / "bf16", config_for(folder / "a"), kv_cache_dtype="fp8")
        sync(engine, folder / "calibrated")
        requests = Requests(engine)
        with computing(engine, tokens=len(PROMPT) + 7):
            requests.start("same scales", PROMPT, 8)
            sync(engine, folder / "calibrated", in_flight="continue")
            requests.run()
        requests.start("other scales", PROMPT, 8)
        sync(engine, folder / "recalibrated", in_flight="continue")
        assert_recomputed(engine, requests)


def test_a_quantized_cache_is_kept_only_while_its_scales_stay(tmp_path):
    first, _ = two_versions(tmp_path, "qwen3")
    for name, scales in (("calibrated", kv_scales(0.25, 0.5)), ("recalibrated", kv_scales(0.25, 0.75))):
        tiny.save(tmp_path / name, tmp_path / "bf16", tensors_of(first) | scales)
    alone(_scales, tmp_path)
