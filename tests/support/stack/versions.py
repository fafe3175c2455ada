"""Two versions of a tiny model in blockwise FP8, and syncs of them into a real engine."""

from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from fp8sync.adapters.checkpoint import CheckpointSource
from fp8sync.adapters.models import families
from fp8sync.adapters.models.config import ModelConfig
from fp8sync.adapters.models.quantization import quantization_config
from fp8sync.adapters.tensors import TensorSource
from fp8sync.adapters.vllm import VllmLLM
from fp8sync.bridge import Bridge, RefusedError
from fp8sync.bridge.payload.route import Route
from tests.support import oracle
from tests.support.stack import tiny
from tests.support.stack.engines import InProcess, assert_same_ranks


def two_versions(folder, family, keep=lambda name: False, **changes):
    """A BF16 checkpoint, and two FP8 ones with scales that are not powers of two."""
    first = tiny.write(folder / "bf16", family, **changes)
    versions = (oracle.quantize_all(tensors, keep, pow2=False) for tensors in (first, tiny.randomize(first, 1)))
    return [tiny.save(folder / name, folder / "bf16", tensors) for name, tensors in zip("ab", versions, strict=True)]


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


def config_for(folder):
    return quantization_config(families.describe(ModelConfig.read(folder)).specs)


def a_b_a(folder, colds, generate, reload=False, changes=None):
    engine = InProcess(folder / "bf16", config_for(folder / "a"), **changes or {})
    engine.inspect("poison")
    addresses, live = engine.inspect("addresses"), tensors_of(folder / "a")
    with Bridge(TensorSource(live), [VllmLLM(engine.llm, reload=reload)]) as bridge:
        for version, name in enumerate("aba", 1):
            live.update(tensors_of(folder / name))
            report = bridge.sync()
            bits, output = colds["ab".index(name)]
            assert_same_ranks(engine.inspect("bits"), bits)
            assert_same_ranks(engine.inspect("addresses"), addresses)
            assert (report.version, report.exact, report.left_out) == (version, True, [])
            if generate:
                assert engine.generate() == output and engine.cached_tokens == 0
                assert engine.generate() == output and engine.cached_tokens > 0
    return report


def refused_at_connect(folder, quantization, match):
    engine = InProcess(folder / "bf16", quantization)
    with pytest.raises(RefusedError, match=match), Bridge(CheckpointSource(folder / "a"), [VllmLLM(engine.llm)]):
        pass


def wrong_digests():
    digests = Route.digests
    return mock.patch.object(Route, "digests", lambda route: bytes(len(digests(route))))


def learned_regions(worker):
    return [held.region for held in worker.weight_transfer_engine._sink._layout.held]


def kv_scales(key, value):
    scales = {"k_scale": key, "v_scale": value}
    return {
        f"model.layers.{layer}.self_attn.{name}": torch.tensor(scale + layer)
        for layer in range(2)
        for name, scale in scales.items()
    }
