"""The trainer starts its digest while it is still checking addresses."""

from unittest import mock

import pytest
import torch

from fp8sync.adapters.tensors import TensorSource
from fp8sync.bridge import Bridge, DivergedError, InputError, layout
from fp8sync.bridge.kernels import Digester
from tests.support import oracle
from tests.support.rigs import Collector


@pytest.fixture
def rig():
    """Ten tensors in batches of three, a bridge that has synced them once, and where each later digest stopped."""
    tensors = {f"w{index}": torch.randn(8, 8) for index in range(10)}
    with mock.patch.object(layout, "BATCH", 3), Collector() as collector:
        with Bridge(TensorSource(tensors), [collector.engine]) as bridge:
            bridge.sync()
            with mock.patch.object(Digester, "advance", autospec=True, side_effect=Digester.advance) as advance:

                def stops():
                    return [stop for (_, stop), _ in advance.call_args_list]

                yield tensors, bridge, collector, stops


def test_each_batch_is_digested_once_its_addresses_are_known(rig):
    tensors, bridge, collector, stops = rig
    for tensor in tensors.values():
        tensor.add_(1)
    bridge.sync()
    oracle.assert_same(collector.latest, tensors)
    assert stops() == [3, 6, 9, 10, 10]  # the last is the receiver's


@pytest.mark.parametrize(("name", "early"), [("w0", []), ("w4", [3]), ("w9", [3, 6, 9])])
def test_storage_that_moved_or_was_freed_is_never_read_at_its_old_address(rig, name, early):
    tensors, bridge, collector, stops = rig
    elsewhere = torch.randn(8, 8)
    tensors[name].untyped_storage().resize_(0)
    with pytest.raises(InputError, match=f"{name} has been freed"):
        bridge.sync()
    assert stops() == early
    tensors[name].data = elsewhere
    for _ in range(2):
        tensors["w1"].add_(1)
        bridge.sync()
        oracle.assert_same(collector.latest, tensors)


@pytest.mark.parametrize("name", ["w0", "w9"])
def test_a_nan_is_found_in_any_batch_and_then_forgotten(rig, name):
    tensors, bridge, collector, _ = rig
    tensors[name][7, 7] = torch.nan
    with pytest.raises(DivergedError, match=name):
        bridge.sync()
    assert list(collector.versions) == [1]
    tensors[name][7, 7] = 0
    bridge.sync()
    oracle.assert_same(collector.latest, tensors)
