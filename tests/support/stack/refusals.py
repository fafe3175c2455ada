"""Engines in the test's own process, and the check that a refused sync changes nothing."""

import json

import pytest

from fp8sync.adapters.tensors import TensorSource
from fp8sync.adapters.vllm import VllmLLM
from fp8sync.bridge import Bridge, RefusedError
from tests.stack import zoo
from tests.support.stack import architectures


def sync(engine, source, reload=False, **options):
    source = TensorSource(source) if isinstance(source, dict) else source
    with Bridge(source, [VllmLLM(engine.llm, reload=reload)], **options) as bridge:
        return bridge.sync()


def assert_refused(engine, source, match, **options):
    before = engine.inspect("bits")
    with pytest.raises(RefusedError, match=match):
        sync(engine, source, **options)
    assert engine.inspect("bits") == before


def worker_of(engine):
    return engine.llm.llm_engine.model_executor.driver_worker


def start_engine(folder, model_type, changes=None, **options):
    zoo.allow_on_cpu()
    architectures.write(folder, model_type, **changes or {})
    return zoo.start_engine(folder, json.loads(zoo.run_config(folder)[1]), **options)
