"""Receivers that want the same bytes over TCP hand them on. No fault of one costs another the update."""

import contextlib
import threading
from unittest import mock

import msgspec
import pytest
import torch

from fp8sync.adapters.tensors import TensorSource
from fp8sync.bridge import Bridge, Network, Remote
from fp8sync.bridge.protocol import messages as m
from fp8sync.bridge.receiver import relays
from fp8sync.bridge.sender import chains
from fp8sync.transport import site
from tests.support import bucketed, oracle
from tests.support.commands import free_address
from tests.support.rigs import Collector, comes_true, on_ranks

SIZE = 3 << 20


@pytest.fixture(autouse=True)
def waits_for_all(monkeypatch):
    """However busy the machine is, all receivers are in one chain."""
    monkeypatch.setattr(chains, "_OPEN_SECONDS", 60)


def weights(seed, name="table"):
    return {name: torch.randint(256, (1024, SIZE >> 10), generator=torch.Generator().manual_seed(seed)).byte()}


class Fleet(contextlib.ExitStack):
    """Its `members` are in the order of their chain."""

    def __init__(self, count=4, receiving=None, **options):
        super().__init__()
        members = [self.enter_context(Collector(**receiving or {})) for _ in range(count)]
        self.members = sorted(members, key=lambda member: member.address)
        self.tensors = weights(0)
        engines = [member.engine for member in self.members]
        self.bridge = self.enter_context(Bridge(TensorSource(self.tensors), engines, link="tcp", **options))

    def sync(self, seed=None, but=None, **arguments):
        if seed is not None:
            self.tensors["table"].copy_(weights(seed)["table"])
        report = self.bridge.sync(**arguments)
        assert list(report.failed) == ([] if but is None else [self.members[but].address]), report.failed
        for member in self.members:
            if member.address in {engine.name for engine in report.engines if not engine.error}:
                oracle.assert_same(member.latest, self.tensors)
        return report

    def disturbed(self, position, disturb):
        """`disturb(data, attachment)` gives the attachment that this relay hands on, from its third bucket on."""
        hand_on, thread = relays.Relays.hand_on, self.members[position].receiver._thread

        def disturbing(own, inflow, data, attachment):
            if threading.current_thread() is thread and data.start >= 2:
                attachment = disturb(data, attachment)
            hand_on(own, inflow, data, attachment)

        return mock.patch.object(relays.Relays, "hand_on", disturbing)


def copies(report):
    return sum(report.bytes_by_rank) / SIZE


@pytest.mark.parametrize("options", [{}, {"staged": True}], ids=str)
def test_the_trainer_sends_one_copy(options):
    network = Network(secret="a secret of some length")
    with Fleet(receiving={"network": network}, network=network, **options) as fleet:
        for seed in 1, 2:
            report = fleet.sync(seed)
            assert copies(report) == 1 and report.verified and report.bytes_sent == 4 * SIZE
            assert [engine.bytes_relayed for engine in report.engines] == [0, SIZE, SIZE, SIZE]


def test_without_digests_nothing_is_relayed():
    with Fleet(verify=False) as fleet:
        assert copies(fleet.sync(1)) == 4


def test_patches_are_relayed_among_those_with_the_base_and_the_others_share_a_whole_copy():
    with Fleet(5, delta=True) as fleet:
        fleet.sync(1)
        fleet.tensors["table"][::7, 5] += 1
        assert 0 < copies(fleet.sync(engines=[member.engine for member in fleet.members[::2]])) < 0.001
        fleet.tensors["table"][::7, 9] += 1
        report = fleet.sync()
    assert 1 < copies(report) < 1.001
    assert [engine.bytes_received == SIZE for engine in report.engines] == [False, True, False, True, False]


def test_each_trainer_rank_has_a_chain_also_through_the_ranks_of_one_engine():
    def train(group):
        source = TensorSource(weights(group.rank(), f"of rank {group.rank()}"), group=group)
        with Bridge(source, [Remote(a.address, b.address), c.engine], link="tcp") as bridge:
            return bridge.sync()

    with Collector() as a, Collector() as b, Collector() as c:
        assert [report.bytes_by_rank for report in on_ranks(2, train)] == [(SIZE, SIZE)] * 2
    for collector in a, b, c:
        oracle.assert_same(collector.latest, weights(0, "of rank 0") | weights(1, "of rank 1"))


@pytest.mark.usefixtures("small_buckets")
def test_weights_that_are_quantized_as_they_are_sent_are_relayed_with_the_trainers_digests(monkeypatch):
    monkeypatch.setattr("fp8sync.bridge.payload.routes.Routes._has_room_for", lambda *_: False)
    tensors = bucketed.weights(1)
    with bucketed.Rollout() as a, bucketed.Rollout() as b:
        with Bridge(TensorSource(tensors), [Remote(a.address), Remote(b.address)], link="tcp") as bridge:
            report = bridge.sync()
    assert report.verified and 2 * sum(report.bytes_by_rank) == report.bytes_sent
    for rollout in a, b:
        oracle.assert_same(rollout.tensors, oracle.quantize_all(tensors))


@pytest.mark.parametrize("position", range(4))
def test_a_relay_that_fails_costs_only_its_own_engine_the_update(position):
    with Fleet() as fleet:
        with fleet.disturbed(position, mock.Mock(side_effect=OSError("it dies"))):
            assert copies(fleet.sync(1, but=position)) < 2
        fleet.sync(2)


def test_a_relay_that_stalls_is_passed_by_before_it_times_out(monkeypatch):
    monkeypatch.setattr(relays, "_MOST_BYTES", 1 << 18)
    monkeypatch.setattr(chains, "_PATIENCE_SECONDS", 1.0)

    def stall(data, attachment):
        assert comes_true(lambda: all(member.versions for member in others))
        return attachment

    with Fleet(timeout=120) as fleet, fleet.disturbed(1, stall):
        others = [fleet.members[position] for position in (0, 2, 3)]
        fleet.sync(1)


@pytest.mark.parametrize("harm", ["flip", "cut"])
def test_a_relay_that_corrupts_spoils_nothing_and_goes_to_the_end(harm):
    def corrupt(data, attachment):
        return memoryview(bytes([attachment[0] ^ 1]) + bytes(attachment[1:]) if harm == "flip" else bytes(10))

    with Fleet(5) as fleet, fleet.disturbed(1, corrupt):
        assert copies(fleet.sync(1)) > 1
        fleet.sync(2)
        assert copies(fleet.sync(3)) == 3  # the two ends of the bad hop get their own


def test_receivers_that_cannot_reach_each_other_get_their_own_copies_and_soon_stop_trying(monkeypatch):
    monkeypatch.setattr(chains, "_PATIENCE_SECONDS", 0.5)
    nowhere, successor = free_address(), m.Successor
    tries = mock.Mock(side_effect=lambda _, *rest: successor(nowhere, *rest))
    monkeypatch.setattr(m, "Successor", tries)
    with Fleet() as fleet:
        for seed in range(5):
            tries.reset_mock()
            assert copies(fleet.sync(seed)) == 4
    assert not tries.called


def test_no_receiver_is_told_to_dial_a_loopback_address_of_another_machine(monkeypatch):
    here = site.here
    monkeypatch.setattr(
        site, "here", lambda device: msgspec.structs.replace(here(device), loopback=str(threading.get_ident()))
    )
    with Fleet(2) as fleet, mock.patch.object(relays, "_Downstream") as dials:
        assert copies(fleet.sync(1)) == 2 and not dials.called
