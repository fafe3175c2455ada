"""An infinity is divergence, unless an untrained tensor has held one from the start."""

import contextlib

import pytest
import torch

from fp8sync.adapters.checkpoint import export_checkpoint
from fp8sync.adapters.tensors import ShardSink, TensorSource, shards_of
from fp8sync.adapters.torch import ModuleSource
from fp8sync.bridge import Bridge, DivergedError, Receiver, Remote, status_of
from tests.support import oracle
from tests.support.casts import streamed, weights
from tests.support.feeds import Making
from tests.support.rigs import Collector

SOURCES = [TensorSource, Making, streamed]


@contextlib.contextmanager
def connected(source, served):
    """Gives the bridge, and a check that its next sync names a tensor and leaves the engine as it is."""
    with Receiver(ShardSink(shards_of(served))) as receiver, Bridge(source, [Remote(receiver.address)]) as bridge:

        def assert_refused(name):
            before = {key: tensor.clone() for key, tensor in served.items()}
            for _ in range(2):  # a second try must not take it for one that was always there
                with pytest.raises(DivergedError, match=f" in {name}$"):
                    bridge.sync()
            assert status_of(Remote(receiver.address)).whole
            oracle.assert_same(served, before)

        yield bridge, assert_refused


@pytest.mark.usefixtures("bucket_bytes")
@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    ("have", "want", "bad", "largest_good"),
    [
        (torch.bfloat16, torch.bfloat16, torch.inf, 3.38e38),
        (torch.float64, torch.float64, -torch.inf, 1.79e308),
        (torch.bfloat16, torch.float32, -torch.inf, 3.38e38),
        (torch.float32, torch.bfloat16, 2.0**128 - 2.0**119, 2.0**128 - 2.0**119 - 2.0**104),
        (torch.float32, torch.float16, -65520, -65519.996),
        (torch.bfloat16, torch.float16, 65536, 65280),
    ],
    ids=str,
)
def test_a_value_that_the_engine_would_hold_as_infinite_is_refused(source, have, want, bad, largest_good):
    tensors, served = weights(0, have), weights(9, want)
    with connected(source(tensors), served) as (bridge, assert_refused):
        for name in ("long.bias", "conv"):  # in the first sync, and in a later one
            tensors[name].view(-1)[-1] = bad
            assert_refused(name)
            tensors[name].view(-1)[-1] = largest_good
            bridge.sync()
            oracle.assert_same(served, {name: tensor.to(want) for name, tensor in tensors.items()})


@pytest.mark.usefixtures("bucket_bytes")
@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("want", [torch.float32, torch.bfloat16])
def test_a_mask_keeps_its_infinities_but_gets_no_nan(source, want):
    tensors = weights(0) | {"mask": torch.tensor([0, -torch.inf])}
    served = {name: torch.zeros_like(tensor, dtype=want) for name, tensor in tensors.items()}
    with connected(source(tensors), served) as (bridge, assert_refused):
        for _ in range(2):
            tensors["mask"][0] = 1
            assert bridge.sync().verified and served["mask"].tolist() == [1, -torch.inf]
            tensors["mask"][0] = torch.nan
            assert_refused("mask")


def test_an_engine_that_joins_a_diverged_trainer_does_not_start_anew():
    tensors = weights(0)
    with connected(TensorSource(tensors), weights(9, torch.bfloat16)) as (bridge, _), Collector() as collector:
        bridge.remove(bridge.sync().engines[0].name)
        tensors["gain"].fill_(torch.inf)
        with pytest.raises(DivergedError, match="gain"):
            bridge.add(collector.engine)
            bridge.sync()
    assert not collector.versions


def test_a_module_says_which_tensors_are_buffers_whatever_their_names():
    model = torch.nn.Module()
    model.register_buffer("bias", torch.tensor([0, -torch.inf]))
    model.gamma = torch.nn.Parameter(torch.tensor([1, torch.inf]))
    served = {"bias": torch.zeros(2), "gamma": torch.zeros(2)}
    with connected(ModuleSource(model), served) as (bridge, assert_refused):
        assert_refused("gamma")
        model.gamma.data[1] = 2
        bridge.sync()
    oracle.assert_same(served, model.state_dict())


@pytest.mark.usefixtures("bucket_bytes")
def test_fp8_that_overflows_when_it_is_dequantized_is_refused():
    weight = torch.ones(600, 300, dtype=torch.bfloat16)
    weight[-1, -1] = 1e5
    data, scales = oracle.quantize(weight)
    served = {"w": torch.zeros(600, 300, dtype=torch.float16)}
    with connected(TensorSource({"w": data, "w_scale_inv": scales}), served) as (_, assert_refused):
        assert_refused("w")


def test_an_export_refuses_an_infinite_norm(tmp_path):
    tensors = {"o_proj.weight": torch.ones(128, 128), "norm.weight": torch.tensor([1, torch.inf])}
    with pytest.raises(DivergedError, match=r"norm\.weight"):
        export_checkpoint(TensorSource(tensors), tmp_path / "out")
