"""A staged update's second copy: where it lies, how long it stays, and what happens without room for it."""

import ctypes
import threading
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from fp8sync.adapters.tensors import Shard, ShardSink, TensorSource
from fp8sync.bridge import Bridge, Receiver, RefusedError, Remote, status_of
from fp8sync.bridge.formats import BF16, Region, TensorSpec
from fp8sync.bridge.kernels.tiles import Tiles
from fp8sync.bridge.layout import Arena
from fp8sync.bridge.memory import Room
from fp8sync.bridge.receiver import stage, update
from fp8sync.bridge.sender.leader import staging
from fp8sync.transport.cuda_ipc import Allocation
from fp8sync.transport.errors import TransportError
from tests.support import oracle
from tests.support.rigs import Collector

GIB = 1 << 30
SPEC = TensorSpec("weight", (1001, 700), BF16)
REGION = Region(SPEC, SPEC.box)


def sink_for(tensor):
    return ShardSink([Shard(REGION, tensor)])


def weights(seed):
    return {"weight": torch.randn(1001, 700, generator=torch.Generator().manual_seed(seed)).bfloat16()}


@pytest.mark.parametrize("options", [{"link": "local"}, {"link": "tcp", "delta": True}], ids=str)
def test_a_stage_of_many_blocks_holds_each_version(options):
    live = weights(0)
    with mock.patch.object(stage, "_BLOCK_BYTES", 300_000), Collector() as collector:
        with Bridge(TensorSource(live), [collector.engine], staged=True, **options) as bridge:
            for row in 0, 500, 1000:
                live["weight"][row] = 1
                assert bridge.sync().verified
                oracle.assert_same(collector.latest, live)


def test_no_rank_is_written_before_all_have_opened():
    served = [torch.zeros(1001, 700, dtype=torch.bfloat16) for _ in range(2)]
    first, second = (sink_for(tensor) for tensor in served)
    second.begin = mock.Mock(side_effect=RefusedError("asleep"))
    with Receiver(first) as one, Receiver(second) as other:
        with Bridge(TensorSource(weights(0)), [Remote(one.address, other.address)], staged=True) as bridge:
            with pytest.raises(RefusedError, match="asleep"):
                bridge.sync()
            assert not any(tensor.any() for tensor in served)
            del second.begin
            bridge.sync()
    assert all(torch.equal(tensor, weights(0)["weight"]) for tensor in served)


@pytest.mark.parametrize(
    ("shortage", "words"),
    [
        (mock.patch.object(stage, "room_on", return_value=Room(1000, 0)), "staged=True needs .* 1,000 to spare"),
        (mock.patch.object(update, "Conversions", side_effect=torch.OutOfMemoryError), "no memory left for the buff"),
    ],
)
def test_an_engine_with_no_room_refuses_and_stays_whole(shortage, words):
    served = torch.zeros(1001, 700, dtype=torch.bfloat16)
    with Receiver(sink_for(served)) as receiver:
        engine = Remote(receiver.address)
        bridge = Bridge(TensorSource(weights(0)), [engine], staged=True)
        with shortage, pytest.raises(RefusedError, match=words):
            bridge.sync()
        assert status_of(engine).whole and not served.any()
        assert bridge.sync().verified
        bridge.close()


class Watched(Remote):
    """Notes how many bytes have been sent when it is paused."""

    sent = 0

    def pause(self, running, in_flight, timeout):
        self.sent_before_the_pause = self.sent


def is_staged(bridge, engine, live, seed):
    live["weight"].copy_(weights(seed)["weight"])
    engine.sent = 0
    assert bridge.sync().verified
    return engine.sent_before_the_pause > 0


@pytest.mark.usefixtures("a_gpu_and_a_machine_each")
@pytest.mark.parametrize("delta", [False, True])
def test_over_tcp_to_another_machine_an_engine_is_staged_while_all_its_ranks_have_room(delta):
    served = [torch.zeros(1001, 700, dtype=torch.bfloat16) for _ in range(2)]
    live = weights(0)
    with Receiver(sink_for(served[0])) as one, Receiver(sink_for(served[1])) as other:
        engine = Watched(one.address, other.address)
        options = {"link": "tcp", "delta": delta, "progress": lambda done, _: setattr(engine, "sent", done)}

        def room_on(device):
            return Room(0 if threading.current_thread() is other._thread else GIB, GIB)

        with Bridge(TensorSource(live), [engine], **options) as bridge:
            with mock.patch.object(stage, "room_on", room_on):
                assert not is_staged(bridge, engine, live, 1)
            assert all(torch.equal(tensor, live["weight"]) for tensor in served)
            assert is_staged(bridge, engine, live, 2) and is_staged(bridge, engine, live, 3)
            assert all(torch.equal(tensor, live["weight"]) for tensor in served)
        with Bridge(TensorSource(live), [engine], staged=False, **options) as bridge:
            assert not is_staged(bridge, engine, live, 4)


def test_on_one_machine_an_engine_is_staged_once_its_link_has_been_slow():
    live, delay = weights(0), 0

    def progress(done, _):
        engine.sent = done
        time.sleep(delay)

    with Collector() as collector, mock.patch.object(staging, "_LONG_SECONDS", 1000):
        engine = Watched(collector.address)
        with Bridge(TensorSource(live), [engine], link="tcp", progress=progress) as bridge:
            assert not is_staged(bridge, engine, live, 1)
            delay = staging._LONG_SECONDS = 0.05
            assert not is_staged(bridge, engine, live, 2) and is_staged(bridge, engine, live, 3)
    oracle.assert_same(collector.latest, live)


@pytest.fixture
def driver():
    """Stands in for CUDA's allocations, on a GPU of 80 GiB. `held` has the kind of each that is not freed."""
    state = SimpleNamespace(held={}, free=2 * GIB, most=100)

    def allocator(kind):
        def allocate(size):
            if len(state.held) == state.most:
                raise TransportError("out of memory")
            memory = ctypes.create_string_buffer(size)
            state.held[ctypes.addressof(memory)] = kind, memory
            return Allocation(ctypes.addressof(memory), size)

        return allocate

    def freer(kind):
        def free(block):
            assert state.held.pop(block.base)[0] == kind

        return free

    state.kinds = lambda: {kind for kind, _ in state.held.values()}
    calls = {"allocate": allocator("gpu"), "free": freer("gpu")}
    calls |= {"allocate_pinned": allocator("host"), "free_pinned": freer("host")}
    with mock.patch.multiple(stage.cuda_ipc, **calls), mock.patch.object(stage, "_BLOCK_BYTES", 300_000):
        with mock.patch("torch.cuda.mem_get_info", lambda _: (state.free, 80 * GIB)):
            yield state


def stage_on_gpu(keeps_last=False):
    device = torch.device("cuda", 0)
    return stage.Stage({0: Tiles([Arena(0).hold(REGION)], device)}, device, keeps_last=keeps_last)


@pytest.mark.parametrize(
    ("free", "keeps_last", "during", "between"),
    [(2, False, {"host"}, {"host"}), (40, False, {"gpu"}, set()), (40, True, {"host"}, {"host"})],
)
def test_a_gpu_only_lends_a_stage_and_only_if_it_has_much_to_spare(driver, free, keeps_last, during, between):
    driver.free = free * GIB
    room = stage_on_gpu(keeps_last)
    for _ in range(2):
        room.take(lambda: None)
        assert driver.kinds() == during
        room.give_back()
        assert driver.kinds() == between
    room.close()
    assert not driver.held


def test_a_stage_that_cannot_be_pinned_is_refused_and_leaves_nothing(driver):
    driver.most = 2
    with pytest.raises(RefusedError, match=r"staged=True needs .* could not get: out of memory"):
        stage_on_gpu().take(lambda: None)
    assert not driver.held
