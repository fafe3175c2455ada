"""Syncing two versions of a model into an engine of any format, against vLLM's own cold loads of them."""

from typing import NamedTuple

import pytest
from safetensors.torch import load_file

from fp8sync.adapters.tensors import TensorSource
from fp8sync.adapters.vllm import VllmLLM, engine_settings
from fp8sync.bridge import Bridge
from tests.support.stack import quantized, tiny
from tests.support.stack.engines import InProcess, assert_same_ranks, cold_loads

SMALL = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 128, "num_attention_heads": 2}


def write_bf16(folder, family="qwen3_moe", **changes):
    """By default one layer is dense, and one has experts."""
    settings = SMALL | ({"mlp_only_layers": [0], "attention_bias": True} if family == "qwen3_moe" else {})
    tiny.write(folder, family, **settings | changes)


class Versions(NamedTuple):
    """The folder holds the BF16 checkpoint `bf16`, and the quantized `a` and `b`."""

    folder: object
    config: dict  # the quantization_config

    @classmethod
    def of(cls, folder, choice, family="qwen3_moe", **changes):
        """`choice` is as for `quantized.quantize`."""
        write_bf16(folder / "bf16", family, **changes)
        return cls.from_bf16(folder, lambda tensors: quantized.quantize(tensors, choice))

    @classmethod
    def as_started(cls, folder, format, only=None):
        """Checkpoints by the oracle, and the config with which fp8sync would start the installed vLLM for them."""
        write_bf16(folder / "bf16")
        config = engine_settings(folder / "bf16", format, only=only)["hf_overrides"]["quantization_config"]
        spelling = quantized.spelling_for(format, config)
        choice = {r"\.experts\." if only else "": spelling}

        def quantize(tensors):
            result, own = quantized.quantize(tensors, choice)
            if only:  # vLLM 0.35 does not find this family's dense MLP by its parts
                own[quantized.SPELLINGS[spelling].exclusions].append("model.layers.0.mlp.gate_up_proj")
            return result, own

        return cls.from_bf16(folder, quantize)._replace(config=config)

    @classmethod
    def from_bf16(cls, folder, quantize):
        for name in "ab":
            tensors, config = quantize(cls(folder, {}).plain(name))
            quantized.save(folder / name, folder / "bf16", tensors, config)
        return cls(folder, config)

    def plain(self, name):
        tensors = tiny.randomize(load_file(self.folder / "bf16" / "model.safetensors"), "ab".index(name))
        # A cold load takes per-tensor FP8 through FP16, which changes the smallest values unless the scale is large.
        for key, tensor in tensors.items():
            if key.endswith("proj.weight"):
                tensor[0, 0] = 0.05 + tensor.abs().max()
        if "qwen3_moe" in (self.folder / "bf16" / "config.json").read_text():  # vLLM's has no bias there
            return {name: tensor for name, tensor in tensors.items() if not name.endswith("o_proj.bias")}
        return tensors

    def quantized(self, name):
        return load_file(self.folder / name / "model.safetensors")

    def cold_loads(self, generate=True, **changes):
        loads = cold_loads([self.folder / "a", self.folder / "b"], generate, all_formats=True, **changes)
        assert loads[0][0] != loads[1][0] and (not generate or loads[0][1] != loads[1][1])
        return dict(zip("ab", loads, strict=True))

    def dummy_engine(self, **changes):
        return InProcess(self.folder / "bf16", self.config, all_formats=True, **changes)


def a_b_a(engine, version, colds, device="cpu", **options):
    """Sync `version("a")`, then "b", then "a" again, into an engine whose weights are lost. Returns the reports."""
    engine.inspect("poison")
    addresses, reports = engine.inspect("addresses"), []
    live = {name: tensor.to(device) for name, tensor in version("a").items()}
    with Bridge(TensorSource(live), [VllmLLM(engine.llm)], **options) as bridge:
        for name in "aba":
            live.update({key: tensor.to(device) for key, tensor in version(name).items()})
            reports.append(bridge.sync())
            bits, output = colds[name]
            assert_same_ranks(engine.inspect("bits"), bits)
            assert_same_ranks(engine.inspect("addresses"), addresses)
            assert output is None or engine.generate() == output
    return reports


exhaustive = pytest.mark.exhaustive
TP2 = {"tensor_parallel_size": 2}
EP2 = TP2 | {"enable_expert_parallel": True}


def rarely(*values):
    return pytest.param(*values, marks=exhaustive)


def from_both(versions, colds, changes=None):
    """From BF16, and then from the checkpoints. Returns the last report of each."""
    engine = versions.dummy_engine(**changes or {})
    return [a_b_a(engine, version, colds)[-1] for version in (versions.plain, versions.quantized)]
