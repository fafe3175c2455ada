"""What an engine derives from its weights follows each sync: scales, copies and caches."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from fp8sync.adapters.checkpoint import CheckpointSource
from fp8sync.adapters.vllm import VllmActor, VllmLLM
from fp8sync.bridge import Bridge, InputError
from tests.stack import zoo
from tests.support.stack import tiny
from tests.support.stack.engines import InProcess
from tests.support.stack.processes import alone
from tests.support.stack.refusals import assert_refused, start_engine, sync, worker_of
from tests.support.stack.versions import kv_scales, tensors_of, two_versions


def served_kv_scales(engine):
    found = {}
    for number, layer in enumerate(zoo.model_of(engine).model.layers):
        for name in ("k_scale", "v_scale"):
            scale = getattr(layer.self_attn.attn, f"_{name}")
            assert scale == getattr(layer.self_attn.attn, f"_{name}_float")
            found[f"model.layers.{number}.self_attn.{name}"] = scale.clone()
    return found


def _kv_scales(folder):
    zoo.allow_on_cpu()
    with mock.patch("vllm.v1.attention.backends.cpu_attn._get_attn_isa", return_value="vec"):  # FP8 needs AVX-512
        engine = InProcess(folder / "calibrated", {}, load_format="auto", kv_cache_dtype="fp8")
    tensors = tensors_of(folder / "b")
    assert_refused(engine, tensors, "k_scale.*vLLM's own reload would not keep", reload=True)
    sync(engine, tensors)
    assert served_kv_scales(engine) == kv_scales(0.25, 0.5)
    assert not sync(engine, tensors | kv_scales(0.125, 0.75)).engines[0].notes
    assert served_kv_scales(engine) == kv_scales(0.125, 0.75)
    sync(engine, tensors | kv_scales(0.375, 2.0), reload=True)
    assert served_kv_scales(engine) == kv_scales(0.375, 2.0)


def test_kv_scales_are_kept_or_written_in_place(tmp_path):
    first, _ = two_versions(tmp_path, "qwen3")
    tiny.save(tmp_path / "calibrated", tmp_path / "bf16", tensors_of(first) | kv_scales(0.25, 0.5))
    alone(_kv_scales, tmp_path)


def _unused_kv_scales(folder):
    engine = InProcess(folder / "calibrated", {}, load_format="auto")
    sync(engine, tensors_of(folder / "b"))
    expected = engine.inspect("bits"), engine.generate()
    for scales in {}, kv_scales(0.125, 0.75), {}:
        engine.inspect("poison")
        sync(engine, tensors_of(folder / "b") | scales, reload=True)
        assert (engine.inspect("bits"), engine.generate()) == expected
    assert sync(engine, tensors_of(folder / "b")).verified
    assert set(map(float, served_kv_scales(engine).values())) == {1.0}


@pytest.mark.oldest_versions
@pytest.mark.newest_vllm
def test_a_reload_needs_no_kv_scales_where_the_cache_uses_none(tmp_path):
    first, _ = two_versions(tmp_path, "qwen3")
    tiny.save(tmp_path / "calibrated", tmp_path / "bf16", tensors_of(first) | kv_scales(0.25, 0.5))
    alone(_unused_kv_scales, tmp_path)


def _sinks(folder):
    """FlashInfer needs a GPU. This back end does as it does, and keeps an FP32 copy."""
    engine = start_engine(folder, "gpt_oss")
    attention = zoo.model_of(engine).model.layers[0].attn
    backend = attention.attn.impl
    backend._sinks_source, backend.sinks = attention.sinks, attention.sinks.float()
    backend.process_weights_after_loading = lambda _: backend.sinks.copy_(backend._sinks_source)
    sync(engine, CheckpointSource(folder))
    assert torch.equal(backend.sinks, tensors_of(folder)["model.layers.0.self_attn.sinks"].float())


def test_an_attention_back_ends_own_hook_runs(tmp_path):
    alone(_sinks, tmp_path)


def _mamba(folder):
    engine = start_engine(folder, "mamba2")
    mixer = zoo.model_of(engine).backbone.layers[0].mixer
    mixer.D_bf16()
    report = sync(engine, CheckpointSource(folder))
    assert torch.equal(mixer.D_bf16(), tensors_of(folder)["backbone.layers.0.mixer.D"].bfloat16())
    assert torch.equal(mixer.A, -tensors_of(folder)["backbone.layers.0.mixer.A_log"].float().exp())
    assert report.engines[0].unverified == ("backbone.layers.0.mixer.A_log", "backbone.layers.1.mixer.A_log")
    assert not report.verified and "verification stops" in report.engines[0].notes[0]


def test_a_cache_that_is_keyed_on_a_parameters_version_is_dropped(tmp_path):
    alone(_mamba, tmp_path)


def actor_of(llm, *methods):
    """What Ray makes of an object with these methods of `llm`, for a `ray.get` that returns what it is given."""
    return SimpleNamespace(**{name: SimpleNamespace(remote=getattr(llm, name)) for name in methods})


def _caches(folder):
    engine = start_engine(folder, "qwen3_vl")
    core, worker = engine.llm.llm_engine.engine_core.engine_core, worker_of(engine)
    actor = VllmActor(actor_of(engine.llm, "collective_rpc", "reset_prefix_cache"))
    for handle in (VllmLLM(engine.llm), actor):
        with (
            mock.patch("ray.get", lambda value, timeout: value),
            mock.patch.object(worker.vllm_config, "kv_transfer_config", object()),
            mock.patch.object(core.scheduler, "reset_prefix_cache", return_value=True) as prefix,
            mock.patch.object(core.scheduler, "reset_encoder_cache") as scheduled_embeddings,
            mock.patch.object(worker.model_runner, "reset_encoder_cache") as embeddings,
        ):
            Bridge(CheckpointSource(folder), [handle]).sync()
            core.scheduler.schedule()
        assert prefix.call_args_list[0].args == (False, True), "the connector's blocks are not dropped"
        assert embeddings.called and scheduled_embeddings.called
    with mock.patch("ray.get", lambda value, timeout: value):
        with (  # as for a worker on another machine than its scheduler
            mock.patch("fp8sync.adapters.vllm.worker.sink.VllmSink.guarded", False),
            mock.patch.object(worker.weight_transfer_engine._sink, "is_first_worker", False),
        ):
            with pytest.raises(InputError, match="needs a method reset_encoder_cache"):
                Bridge(CheckpointSource(folder), [actor]).sync()


def test_each_handle_drops_embeddings_and_a_connectors_blocks(tmp_path):
    alone(_caches, tmp_path)
