"""One trainer rank's part in the forwarding link: it sends its own far routes, and forwards those of other ranks.

A receiver that fails does not disturb the exchange: its frames are thrown away. A rank that fails ends it for all.
"""

import enum
import functools
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import wait

import torch

from fp8sync.bridge import kernels
from fp8sync.bridge.errors import Failure, SessionOver
from fp8sync.bridge.links.base import SharedBuffer
from fp8sync.bridge.links.forward import SLOTS, Exchange, Flow, slot_bytes
from fp8sync.bridge.options import Options
from fp8sync.bridge.protocol.loop import TICK, Async, Wait, finishes, gather, next_turn
from fp8sync.bridge.sender.collective import Collective
from fp8sync.bridge.sender.connection import Connection, dial
from fp8sync.bridge.threads import background

_VOTE_SECONDS = 0.25  # how soon the other ranks hear that one has failed
_RECEIVER_TIMEOUTS = 1.5  # longer than a forwarder's wait for a silent receiver, after which the exchange goes on
_CANCELLED = "another trainer rank has failed in the exchange"


class _State(enum.IntEnum):
    """How far a rank is with its work. The greatest counts for all."""

    DONE = 0
    WORKING = 1
    FAILED = 2


class Forwarding:
    """Keeps the communicator and the slots from call to call. All ranks call `connect` and `send` together."""

    def __init__(self, options: Options, collective: Collective) -> None:
        self._options = options
        self._collective = collective
        self._rank = collective.team.rank
        self._slot_size = slot_bytes(options.kept_staging_bytes)
        self._slots: dict[str, SharedBuffer] = {}  # those that receivers read, by the link that shares them
        self._exchange: Exchange | None = None  # None on a rank that neither sends nor forwards
        self._sessions: set[str] = set()  # those whose flows the exchange has greeted
        self._device = torch.device("cpu")
        self._is_cancelled = False

    async def attach(self, connection: Connection, device: torch.device) -> None:
        """Make this rank ready to hand over to the engine's receivers on its GPU."""
        for hand_over in connection.hand_overs:
            if hand_over.slots is not None:
                continue
            link = hand_over.link
            if link.name not in self._slots:
                self._slots[link.name] = link.share(SLOTS * self._slot_size, device)
            addresses = [hand_over.endpoint.address] * len(hand_over.flows)
            dial(addresses, connection.wiring.secret, self._options, hand_over.peers)
            await hand_over.attach(self._slots[link.name])

    def serves(self, connections: Sequence[Connection]) -> bool:
        """Whether `send` can do without a new `connect`."""
        return all(connection.wiring.session in self._sessions for connection in connections)

    async def connect(self, rendezvous: bytes, connections: Sequence[Connection], device: torch.device) -> None:
        """Make a new communicator, and try each of its connections that these engines need."""
        self._disconnect()
        self._device = device
        flows = [flow for connection in connections for flow in connection.wiring.flows()]
        timeout = self._options.timeout * _RECEIVER_TIMEOUTS

        def meet() -> None:
            self._exchange = Exchange(rendezvous, flows, self._rank, device, self._slot_size, timeout, self._watch)
            self._exchange.greet({flow: route.tiles for each in connections for flow, route in each.far_routes.items()})

        async def work() -> None:
            if any(self._rank in flow.ends for flow in flows):
                await self._on_a_thread(meet)

        await self._with_all_ranks(work)
        self._sessions = {connection.wiring.session for connection in connections}

    async def send(self, connections: Sequence[Connection]) -> int:
        """Run the exchange. Returns the bytes of this rank's own that have left it.

        A receiver's failure is not raised, but left in its hand-over.
        """
        await self._with_all_ranks(lambda: self._take_turns(connections))
        return sum(route.tiles.nbytes for each in connections for route in each.far_routes.values())

    async def _take_turns(self, connections: Sequence[Connection]) -> None:
        """While one frame arrives, a receiver reads the one before from the other slot."""
        exchange = self._exchange
        if exchange is None:
            return
        cargo = {flow: route.cargo() for each in connections for flow, route in each.far_routes.items()}
        hand_overs = {flow: end for each in connections for end in each.hand_overs for flow in end.flows}
        unread: deque[Flow] = deque()  # whose frames lie in the slots, the oldest first

        async def leave_unread(count: int) -> None:
            while len(unread) > count:
                oldest = unread.popleft()
                await hand_overs[oldest].confirm(oldest, but_last=unread.count(oldest))

        turns = exchange.turns([*cargo, *hand_overs])
        arrivals = 0
        for number, (_, frame) in enumerate(turns):
            take_turn = functools.partial(exchange.take_turn, turns, number, cargo)
            if frame is None:
                await self._on_a_thread(take_turn, 0)
                continue
            hand_over = hand_overs[frame.flow]
            assert hand_over.slots is not None
            offset = arrivals % SLOTS * self._slot_size
            await leave_unread(SLOTS - 1)
            await self._on_a_thread(take_turn, hand_over.slots.address + offset)
            hand_over.post(frame, offset)
            unread.append(frame.flow)
            arrivals += 1
        await leave_unread(0)

    async def _with_all_ranks(self, work: Callable[[], Async[None]]) -> None:
        """Do `work`, and wait for that of the other ranks. If it fails on one, it is cancelled and raises on all.

        NCCL does not notice a rank that has given up, so the ranks keep voting on how they are doing.
        """
        state = _State.WORKING
        failure = Failure.of(SessionOver(_CANCELLED))

        async def attempt() -> None:
            nonlocal state, failure
            try:
                await work()
                state = _State.DONE
            except Exception as error:
                state, failure = _State.FAILED, self._collective.here(Failure.of(error))

        async def worst(states: list[_State]) -> _State:
            return max(states)

        async def keep_voting() -> None:
            verdict = _State.WORKING
            while verdict is _State.WORKING:
                deadline = time.monotonic() + _VOTE_SECONDS
                while state is _State.WORKING and time.monotonic() < deadline:
                    await next_turn(Wait())
                verdict = await self._collective.team.agree("forwarding", state, _State, worst, _State)
            if verdict is _State.FAILED:
                raise failure.error()

        try:
            await gather([attempt(), keep_voting()])
        except BaseException:
            self._disconnect()
            raise

    async def _on_a_thread(self, work: Callable[..., None], *arguments: object) -> None:
        """NCCL's waits poll, so they run beside the loop. A cancellation ends them, and waits for that."""
        stream = kernels.current_stream(self._device)

        def on_this_stream() -> None:
            with torch.no_grad(), kernels.working_on(self._device, stream):
                work(*arguments)

        self._is_cancelled = False
        working = background(on_this_stream)
        try:
            while not await finishes(working, TICK):
                pass
        finally:
            self._is_cancelled = True
            wait([working])
        working.result()

    def _watch(self) -> None:
        if self._is_cancelled:
            raise SessionOver(_CANCELLED)

    def _disconnect(self) -> None:
        if self._exchange:
            self._exchange.close()
        self._exchange = None
        self._sessions = set()

    def close(self) -> None:
        """Free the communicator and the slots. It can be used again."""
        self._disconnect()
        while self._slots:
            self._slots.popitem()[1].free()
