"""The forwarding link: NCCL to the trainer rank on the receiver's GPU, which hands the bytes over there.

A receiver that fails does not disturb the exchange: its buckets are thrown away. A rank that fails ends it for all.
"""

import enum
import functools
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator

from fp8sync.bridge.errors import Failure, SessionOver
from fp8sync.bridge.links.base import LinkKind, Pair
from fp8sync.bridge.links.forward_rounds import SLOTS, Flow, FlowRounds, slot_bytes
from fp8sync.bridge.links.group import CANCELLED, Carried, GroupLink, Member, Members, SharedBuffer
from fp8sync.bridge.links.hand_over import HandOver
from fp8sync.bridge.payload.route import Route
from fp8sync.bridge.protocol.loop import Async, Wait, each, gather, next_turn
from fp8sync.bridge.protocol.votes import Votes

_VOTE_SECONDS = 0.25  # how soon the other ranks hear that one has failed
_RECEIVER_TIMEOUTS = 1.5  # longer than a forwarder's wait for a silent receiver, after which the exchange goes on


class _State(enum.IntEnum):
    """How far a rank is with its work. The greatest counts for all."""

    DONE = 0
    WORKING = 1
    FAILED = 2


class _Forwarding(GroupLink):
    """Sends this rank's far routes, and forwards those of other ranks."""

    def __init__(self, votes: Votes, staging_bytes: int, timeout: float) -> None:
        super().__init__(votes, staging_bytes, timeout)
        self._slot_size = slot_bytes(staging_bytes)
        self._slots: dict[str, SharedBuffer] = {}  # those that receivers read, by the link that shares them
        self._hand_overs: dict[Flow, HandOver] = {}
        self._rounds: FlowRounds | None = None  # None on a rank that neither sends nor forwards

    def serves(self, members: Members) -> bool:
        return all(member.session in self.sessions for member in members.values())

    async def attach(self, rendezvous: bytes, members: Members) -> dict[str, Failure]:
        self.close()
        flows = [flow for member in members.values() for flow in _flows_of(member)]
        timeout = self.timeout * _RECEIVER_TIMEOUTS
        failures: dict[str, Failure] = {}

        def meet() -> None:
            rank = self.votes.rank
            self._rounds = FlowRounds(rendezvous, flows, rank, self.device, self._slot_size, timeout, self.watch)
            self._rounds.greet({flow: route.tiles for flow, route in self._far_routes(members).items()})

        async def work() -> None:
            _, failed = await each({name: self._attach_hand_overs(member) for name, member in members.items()})
            failures.update(failed)
            if any(self.votes.rank in flow.ends for flow in flows):
                await self.beside_the_loop(meet)

        await self._with_all_ranks(work)
        self.sessions = [member.session for member in members.values()]
        return failures

    async def _attach_hand_overs(self, member: Member) -> None:
        """Make this rank ready to hand over to the engine's receivers on its GPU."""
        for index, endpoint in enumerate(member.endpoints):
            flows = [flow for flow in _flows_of(member) if (flow.receiver, flow.forwarder) == (index, self.votes.rank)]
            if not endpoint.forwarder or not flows or flows[0] in self._hand_overs:
                continue
            link = endpoint.forwarder.link
            if link not in self._slots:
                self._slots[link] = member.share(link, SLOTS * self._slot_size, self.device)
            hand_over = HandOver({flow: member.dial(index) for flow in flows}, self._slots[link])
            self._hand_overs |= dict.fromkeys(flows, hand_over)
            await hand_over.attach()

    def _far_routes(self, members: Members) -> dict[Flow, Route]:
        """This rank's routes that another rank forwards."""
        return {
            flow: member.routes[flow.receiver]
            for member in members.values()
            for flow in _flows_of(member)
            if flow.sender == self.votes.rank
        }

    async def send(self, members: Members) -> Carried:
        """No rank may seal a forwarded route before its forwarder has voted that all of it was read."""
        routes = self._far_routes(members)
        names = {member.session: name for name, member in members.items()}
        hand_overs = {flow: hand_over for flow, hand_over in self._hand_overs.items() if flow.session in names}
        await self._with_all_ranks(lambda: self._take_turns(routes, hand_overs))
        failures = {names[flow.session]: each.failure for flow, each in hand_overs.items() if each.failure}
        return Carried(sum(route.tiles.nbytes for route in routes.values()), failures)

    async def _take_turns(self, routes: dict[Flow, Route], hand_overs: dict[Flow, HandOver]) -> None:
        """While one bucket arrives, a receiver reads the one before from the other slot."""
        if self._rounds is None:
            return
        payloads = {flow: route.payload for flow, route in routes.items()}
        unread: deque[Flow] = deque()  # whose buckets lie in the slots, the oldest first

        async def leave_unread(count: int) -> None:
            while len(unread) > count:
                oldest = unread.popleft()
                await hand_overs[oldest].confirm(oldest, but_last=unread.count(oldest))

        turns = self._rounds.turns([*payloads, *hand_overs])
        arrivals = 0
        for number, (_, bucket) in enumerate(turns):
            take_turn = functools.partial(self._rounds.take_turn, turns, number, payloads)
            if bucket is None:
                await self.beside_the_loop(functools.partial(take_turn, 0))
                continue
            hand_over = hand_overs[bucket.flow]
            offset = arrivals % SLOTS * self._slot_size
            await leave_unread(SLOTS - 1)
            await self.beside_the_loop(functools.partial(take_turn, hand_over.slots.address + offset))
            hand_over.post(bucket, offset)
            unread.append(bucket.flow)
            arrivals += 1
        await leave_unread(0)

    async def _with_all_ranks(self, work: Callable[[], Async[None]]) -> None:
        """Do `work`, and wait for that of the other ranks. If it fails on one, it is cancelled and raises on all.

        NCCL does not notice a rank that has given up, so the ranks keep voting on how they are doing.
        """
        state = _State.WORKING
        failure = Failure.of(SessionOver(CANCELLED))

        async def attempt() -> None:
            nonlocal state, failure
            try:
                await work()
                state = _State.DONE
            except Exception as error:
                state, failure = _State.FAILED, Failure.of(error).at(f"trainer rank {self.votes.rank}")

        async def worst(states: list[_State]) -> _State:
            return max(states)

        async def keep_voting() -> None:
            verdict = _State.WORKING
            while verdict is _State.WORKING:
                deadline = time.monotonic() + _VOTE_SECONDS
                while state is _State.WORKING and time.monotonic() < deadline:
                    await next_turn(Wait())
                verdict = await self.votes.agree("forwarding", state, _State, worst, _State)
            if verdict is _State.FAILED:
                raise failure.error()

        try:
            await gather([attempt(), keep_voting()])
        except BaseException:
            self.close()
            raise

    def keep_only(self, sessions: Collection[str]) -> None:
        self._hand_overs = {flow: each for flow, each in self._hand_overs.items() if flow.session in sessions}
        if not self._hand_overs and set(self.sessions).isdisjoint(sessions):
            self.close()
            while self._slots:
                self._slots.popitem()[1].free()

    def close(self) -> None:
        if self._rounds:
            self._rounds.close()
        self._rounds = None
        self.sessions = []


def _flows_of(member: Member) -> Iterator[Flow]:
    """The forwarded routes of all trainer ranks."""
    for index, endpoint in enumerate(member.endpoints):
        if forwarder := endpoint.forwarder:
            for sender in forwarder.senders:
                yield Flow(member.session, index, sender, forwarder.rank, endpoint.inflows[sender])


class NcclForward(LinkKind):
    name = "nccl_forward"
    why = "another trainer rank is on the engine's GPU, and hands the bytes over"
    is_forwarded = True
    group = _Forwarding

    def usable(self, pair: Pair) -> bool:
        return pair.forwarder is not None and pair.sender.gpu not in (None, pair.receiver.gpu)

    def preference(self, pair: Pair) -> int | None:
        return None if pair.wants_patches else 35  # ahead of the links that pass through the host

    def fault(self, pair: Pair) -> str | None:
        ours, theirs = pair.sender, pair.forwarder
        assert theirs is not None
        if fault := ours.nccl_fault or theirs.nccl_fault:
            return f"in the trainer, {fault}"
        if ours.nccl != theirs.nccl:
            return f"one trainer rank has NCCL {ours.nccl} and another {theirs.nccl}"
        return None
