"""Checkpoints in each producer's spelling go as they are: into a callback, a folder and an engine's shards."""

import pytest
import torch

from fp8sync.adapters.checkpoint import CheckpointSink, CheckpointSource
from fp8sync.adapters.stream import StreamSource
from fp8sync.adapters.tensors import ShardSink, TensorSource, named_tensors, shards_of
from fp8sync.adapters.torch import ModuleSource
from fp8sync.bridge import FP32, Bridge, InputError, Receiver, Remote
from tests.support import oracle, oracle_formats
from tests.support.commands import read_checkpoint, write_checkpoint
from tests.support.layouts import poisoned
from tests.support.regions import region, weight
from tests.support.rigs import Collector


def _gpt_oss(data, scales):
    return {"_blocks": data.view(2, 32, 3, 16), "_scales": scales.view(2, 32, 3)}


# The format, and the tensors by the suffix of their names.
SPELLINGS = {
    "fp8 per tensor": ("fp8-tensor", lambda d, s: {"": d, "_scale": s.reshape(())}),
    "compressed-tensors per tensor": ("fp8-tensor", lambda d, s: {"": d, "_scale": s.reshape(1)}),
    "ModelOpt and Quark per channel": ("fp8-channel", lambda d, s: {"": d, "_scale": s.flatten()}),
    "compressed-tensors per channel": ("fp8-channel", lambda d, s: {"": d, "_scale": s}),
    "MXFP8": ("mxfp8", lambda d, s: {"": d, "_scale": s}),
    "MXFP8 with typed scales": ("mxfp8", lambda d, s: {"": d, "_scale_inv": s.view(torch.float8_e8m0fnu)}),
    "ModelOpt and Quark NVFP4": ("nvfp4", lambda d, s, t: {"": d, "_scale": s, "_scale_2": t.reshape(())}),
    "compressed-tensors NVFP4": ("nvfp4", lambda d, s, t: {"_packed": d, "_scale": s, "_global_scale": 1 / t[0]}),
    "Quark MXFP4": ("mxfp4", lambda d, s: {"": d, "_scale": s}),
    "compressed-tensors MXFP4": ("mxfp4", lambda d, s: {"_packed": d, "_scale": s}),
    "GPT-OSS": ("mxfp4", _gpt_oss),
    "ModelOpt blocks": ("fp8-block", lambda d, s: {"": d, "_scale": s[:, None, :, None]}),
    "ModelOpt blocks under the usual name": ("fp8-block", lambda d, s: {"": d, "_scale_inv": s[:, None, :, None]}),
}


def checkpoint(spelling, seed=0):
    """Its tensors, and the values that they stand for."""
    format, spell = SPELLINGS[spelling]
    if format == "fp8-block":
        planes = oracle.quantize(oracle.blocky(256, 384, torch.Generator().manual_seed(seed)))
        values = oracle.dequantize(*planes).float()
    else:
        planes = oracle_formats.quantize(format, weight(seed))
        values = oracle_formats.dequantize(format, planes)
    if spelling == "GPT-OSS":
        values = values.view(2, 32, 96).mT
    return {"a.weight" + suffix: tensor.clone() for suffix, tensor in spell(*planes).items()}, values


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_checkpoint_arrives_under_its_own_names_shapes_and_types(tmp_path, spelling):
    tensors, _ = checkpoint(spelling)
    folder = write_checkpoint(tmp_path / "model", tensors)
    with Collector() as collector, Receiver(CheckpointSink(tmp_path / "store")) as store:
        for source in (TensorSource(tensors), CheckpointSource(folder), StreamSource(tensors.items)):
            report = Bridge(source, [collector.engine, Remote(store.address)], require_all=True).sync()
            assert report.exact and report.verified
            oracle.assert_same(collector.latest, tensors)
            oracle.assert_same(read_checkpoint(tmp_path / "store/current"), tensors)
    oracle.assert_same(dict(named_tensors(CheckpointSource(folder).layout())), tensors)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_checkpoint_is_read_as_the_values_that_it_stands_for(tmp_path, spelling):
    tensors, values = checkpoint(spelling)
    folder = write_checkpoint(tmp_path / "model", tensors)
    for source in (TensorSource(tensors), CheckpointSource(folder), StreamSource(tensors.items)):
        target = poisoned(region("a.weight", values.shape, FP32))
        with Receiver(ShardSink([target])) as receiver:
            assert Bridge(source, [Remote(receiver.address)]).sync().converted == {"a.weight": "dequantized"}
        torch.testing.assert_close(target.data, values.flatten(0, -2), rtol=3e-7, atol=0)


@pytest.mark.parametrize("spelling", [name for name in SPELLINGS if name != "GPT-OSS" and "blocks" not in name])
def test_a_sink_made_of_a_checkpoints_tensors_is_filled_in_their_spelling(spelling):
    tensors, _ = checkpoint(spelling)
    served, _ = checkpoint(spelling, seed=1)
    with Receiver(ShardSink(shards_of(served))) as receiver:
        assert Bridge(TensorSource(tensors), [Remote(receiver.address)]).sync().exact
    oracle.assert_same(served, tensors)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_module_that_holds_such_tensors_is_refused(spelling):
    model = torch.nn.ModuleDict({"a": torch.nn.Module()})
    for name, tensor in checkpoint(spelling)[0].items():
        model.a.register_buffer(name.removeprefix("a."), tensor)
    with pytest.raises(InputError, match=r"a.weight is stored as .* use a TensorSource"):
        ModuleSource(model).layout()


def test_a_stream_of_floats_is_read_twice_for_a_scale_that_spans_fused_tensors():
    weights, passes = {"q": weight(0), "k": weight(1) * 3}, []
    engine = [poisoned(region(name, (64, 96), "nvfp4")) for name in weights]
    source = StreamSource(lambda: passes.append(None) or weights.items())
    with (
        Receiver(ShardSink(engine, fused=[["q", "k"]])) as receiver,
        Bridge(source, [Remote(receiver.address)]) as bridge,
    ):
        passes.clear()
        assert bridge.sync().verified and len(passes) == 2
    for shard, values in zip(engine, weights.values(), strict=True):
        expected = oracle_formats.quantize("nvfp4", values, weights["k"].abs().max())
        assert all(map(oracle.same_bits, shard.planes, expected))
