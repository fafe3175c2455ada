"""The NCCL link, for receivers on GPUs of their own: they and the trainer's ranks share one communicator."""

from collections.abc import Callable, Collection, Mapping, Sequence

from msgspec.structs import replace

from fp8sync.bridge.errors import Failure, PeerError
from fp8sync.bridge.heartbeat import Pulse
from fp8sync.bridge.kernels.tiles import Table, Tiles
from fp8sync.bridge.links.base import LinkKind, Pair
from fp8sync.bridge.links.group import Carried, Endpoint, GroupEnd, GroupLink, Members
from fp8sync.bridge.links.nccl_rounds import Key, Rounds, Schedule
from fp8sync.bridge.protocol import messages as m
from fp8sync.bridge.protocol.loop import gather
from fp8sync.transport import nccl


class _Senders(GroupLink):
    _communicator: nccl.Communicator | None = None
    _rounds: Rounds | None = None  # None on a rank that sends nothing
    _legs: Sequence[Key] = ()  # the receivers that this rank sends to itself

    def serves(self, members: Members) -> bool:
        return self.sessions == [member.session for member in members.values()]

    async def attach(self, rendezvous: bytes, members: Members) -> dict[str, Failure]:
        self.close()
        schedule = Schedule(rendezvous, _receivers_of(members), self.staging_bytes)
        self._legs = [head for head, senders in schedule.heads.items() if self.votes.rank in senders]

        def meet() -> None:
            rank = schedule.senders[self.votes.rank]
            self._communicator = nccl.Communicator(rendezvous, rank, schedule.size, self.timeout, self.watch)
            legs = [(schedule.seats[name, index].rank, members[name].routes[index].tiles) for name, index in self._legs]
            self._rounds = Rounds(self._communicator, legs, schedule.rounds)
            self._rounds.greet(None)

        await self._together(members, lambda key: m.TakeSeat(schedule.seats[key]), meet)
        self.sessions = [member.session for member in members.values()]
        return {}

    async def send(self, members: Members) -> Carried:
        payloads = [members[name].routes[index].payload for name, index in self._legs]

        def send() -> None:
            assert self._rounds is not None
            self._rounds.send(payloads)

        await self._together(members, lambda _: m.Exchange(), send)
        return Carried(sum(payload.tiles.nbytes for payload in payloads), {})

    async def _together(self, members: Members, request: Callable[[Key], m.Message], work: Callable[[], None]) -> None:
        """The first rank tells each receiver to do its part, and each sender does its `work`."""
        keys = [(name, index) for name, index in _receivers_of(members) if index in members[name].peers]
        peers = [members[name].peers[index] for name, index in keys]
        if self.votes.rank == 0:
            for key, peer in zip(keys, peers, strict=True):
                peer.post(request(key))

        def check_peers() -> None:  # NCCL does not notice a peer that has failed; its channel does
            for peer in peers:
                peer.require_quiet()

        if self._legs:
            await self.beside_the_loop(work, check_peers)
        await gather(peer.confirm() for peer in peers)

    def keep_only(self, sessions: Collection[str]) -> None:
        if not set(self.sessions) <= set(sessions):
            self.close()

    def close(self) -> None:
        if self._communicator:
            self._communicator.close()
        self._communicator = self._rounds = None
        self.sessions = []


def _receivers_of(members: Members) -> dict[Key, Endpoint]:
    """The receivers that use this link, each with only the inflows that do."""
    receivers = {}
    for name, member in members.items():
        for index, endpoint in enumerate(member.endpoints):
            if inflows := {rank: size for rank, size in endpoint.inflows.items() if endpoint.links[rank] == Nccl.name}:
                receivers[name, index] = replace(endpoint, inflows=inflows)
    return receivers


class _Receiver(GroupEnd):
    def __init__(self, legs: Mapping[int, Tiles], timeout: float, watch: Pulse) -> None:
        self._legs = legs
        self._timeout = timeout
        self._watch = watch
        self._communicator: nccl.Communicator | None = None
        self._seated: tuple[m.Seat, Rounds] | None = None

    def attach(self, seat: m.Seat) -> None:
        if seat.senders.keys() != self._legs.keys():
            raise PeerError("the NCCL exchange does not match the plan")
        self.close()
        self._communicator = nccl.Communicator(seat.unique, seat.rank, seat.size, self._timeout, self._watch)
        legs = [(seat.senders[sender], tiles) for sender, tiles in self._legs.items()]
        rounds = Rounds(self._communicator, legs, seat.rounds)
        rounds.greet(seat)
        self._seated = seat, rounds

    def take(self, targets: Sequence[Table]) -> None:
        if self._seated is None:
            raise PeerError("the NCCL exchange came before its seat")
        seat, rounds = self._seated
        rounds.receive(targets, seat, self._watch)

    def close(self) -> None:
        if self._communicator:
            self._communicator.close()
        self._communicator = self._seated = None


class Nccl(LinkKind):
    name = "nccl"
    why = "both have GPUs, and nothing else uses the engine's"
    group = _Senders
    group_end = _Receiver

    def usable(self, pair: Pair) -> bool:
        return bool(pair.sender.gpu and pair.receiver.gpu)

    def preference(self, pair: Pair) -> int | None:
        return None if pair.gpu_is_shared or pair.wants_patches else 20  # NCCL allows one rank per GPU

    def fault(self, pair: Pair) -> str | None:
        ours, theirs = pair.sender, pair.receiver
        if ours.nccl_fault or theirs.nccl_fault:
            return f"in the trainer, {ours.nccl_fault}" if ours.nccl_fault else f"in the engine, {theirs.nccl_fault}"
        if ours.nccl and theirs.nccl and ours.nccl != theirs.nccl:
            return f"the trainer has NCCL {ours.nccl} and the engine {theirs.nccl}"
        if ours.host == theirs.host and ours.nccl_cumem != theirs.nccl_cumem:
            side = "engine" if ours.nccl_cumem else "trainer"
            return f"only the {side} has NCCL_CUMEM_ENABLE=0, and on one machine both need the same"
        return None
