"""When the CUDA IPC link maps the trainer's memory and when it takes slots, with host memory standing in for a GPU's.

tests/gpu runs the real driver.
"""

import pytest
import torch

from fp8sync.adapters.tensors import TensorSource
from fp8sync.bridge import Bridge, DivergedError
from tests.support import oracle
from tests.support.rigs import Collector, become


def test_memory_that_stays_is_mapped_once_and_memory_that_moves_goes_through_slots(driver):
    tensors = oracle.small_model(0)
    with Collector() as collector, Bridge(TensorSource(tensors), [collector.engine]) as bridge:

        def sync(seed, offload):
            become(tensors, seed)
            driver.freed += offload
            assert bridge.sync().engines[0].links == ("cuda_ipc",)
            oracle.assert_same(collector.latest, tensors)
            assert not driver.slots
            return driver.newly_mapped()

        ways = [sync(seed, offload) for seed, offload in enumerate([False, False, True, True, False, False])]
    assert ways == [{"trainer"}, set(), {"slots"}, {"slots"}, {"trainer"}, set()]


def test_slots_are_sized_from_the_free_memory_and_given_back_on_both_sides(driver):
    driver.can_share, driver.room = False, 600_000
    tensors = oracle.small_model(0)
    with Collector() as collector, Bridge(TensorSource(tensors), [collector.engine]) as bridge:
        bridge.sync()
        assert 250_000 < driver.last_size <= 300_000 and not driver.slots and not driver.mapped
        driver.room = 1 << 40
        bridge.sync()
        assert driver.last_size > 600_000 and not driver.slots and not driver.mapped
        tensors["bias"][0] = torch.nan
        with pytest.raises(DivergedError):
            bridge.sync()
        assert not driver.slots
    oracle.assert_same(collector.latest, oracle.small_model(0))


def test_a_given_bound_holds_and_its_slots_are_kept(driver):
    driver.can_share = False
    tensors = {"large": torch.randn(1 << 20)}
    with Collector() as collector, Bridge(TensorSource(tensors), [collector.engine], staging_bytes=1 << 20) as bridge:
        bridge.sync()
        assert driver.newly_mapped() == {"slots"} and driver.last_size <= 1 << 20
        bridge.sync()
        assert not driver.newly_mapped() and len(driver.slots) == 1
    oracle.assert_same(collector.latest, tensors)
