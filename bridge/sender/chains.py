"""Sending a route once to all the receivers that want it over TCP: each hands it on to the next.

A chain lasts for one update, and concerns only this trainer rank. Digests never go through it. A receiver that a
relay has failed gets the rest from the trainer, and hands that on in turn.
"""

import logging
import secrets
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from fp8sync.bridge import links
from fp8sync.bridge.errors import PeerError
from fp8sync.bridge.kernels.delta import Change
from fp8sync.bridge.kernels.tiles import TILE_BYTES
from fp8sync.bridge.links.base import Sent
from fp8sync.bridge.options import Options
from fp8sync.bridge.protocol import messages as m
from fp8sync.bridge.protocol.loop import Wait, next_turn
from fp8sync.bridge.sender.connections import Connections
from fp8sync.bridge.sender.outlet import Outlet

log = logging.getLogger("fp8sync")
_SMALLEST_ROUTE = 2 * TILE_BYTES  # a single bucket gains nothing by a pipeline
_PATIENCE_SECONDS = 4.0  # for a silent relay, and for engines that are not yet ready while this one still serves
_OPEN_SECONDS = 0.5  # for those that are not yet open, while this one may be out of service
_OPEN_BYTES_A_SECOND = 1e9  # more is worth waiting for if a copy of their own would take long
_SECONDS_A_HOP = 0.1  # so that the relay before a slow receiver gives up first, and those before it need not
_BUCKETS_A_HOP = 10  # filling the pipeline then takes a tenth of the time
_MOST_MISHAPS = 2  # after the first a receiver goes to the end, and after the second it gets its own copy
_LOOK_SECONDS = 0.002


@dataclass(eq=False)
class _Member:
    outlet: Outlet
    is_patched: bool
    chain: "list[_Member]" = field(default_factory=list)
    token: str = field(default_factory=lambda: secrets.token_hex(16))
    is_set_up: bool = False
    was_left_short: bool = False
    got_wrong_data: bool = False


class Chains:
    """Serves one call, in which the engines `names` are written."""

    def __init__(self, names: Collection[str], connections: Connections, options: Options) -> None:
        self._connections = connections
        self._is_on = options.verify  # without digests, a relay could spoil weights unseen
        self._has_several = len(names) > 1
        self._patience = min(_PATIENCE_SECONDS, options.timeout / 4)
        self._coming = set(names)  # the engines that have not yet begun, or failed
        self._opening: dict[Outlet, str] = {}  # with their engines
        self._members: list[_Member] = []

    def may_wait(self, name: str) -> bool:
        """Whether this engine should begin, and wait for others, before it is opened. All ranks say the same."""
        connection = self._connections[name]
        sizes = (
            end.inflows[rank]
            for end in connection.endpoints
            for rank, link in end.links.items()
            if links.named(link).relays
        )
        return (
            self._is_on
            and self._has_several
            and not connection.in_group
            and any(size >= _SMALLEST_ROUTE for size in sizes)
        )

    def _outlets(self, name: str) -> list[Outlet]:
        """Those that could be in a chain."""
        return [
            outlet
            for outlet in self._connections[name].outlets
            if outlet.link.relays and outlet.route.tiles.stream_bytes >= _SMALLEST_ROUTE
            if self._is_on and outlet.recent_mishaps < _MOST_MISHAPS
        ]

    def expect(self, name: str) -> None:
        """The engine has begun, and its data is to follow."""
        self._coming.discard(name)
        self._opening |= dict.fromkeys(self._outlets(name), name)

    def leave(self, names: Collection[str]) -> None:
        self._coming.difference_update(names)
        self._opening = {outlet: name for outlet, name in self._opening.items() if name not in names}

    async def wait_for_others(self, name: str) -> None:
        """While the engine still serves: until all that may want the same bytes have begun too."""
        self.expect(name)
        wanted = {outlet.route.twins for outlet in self._outlets(name)}

        def may_want_them(other: str) -> bool:
            connection = self._connections.by_name.get(other)
            if connection is None or not connection.is_joined:
                return True
            return any(outlet.route.twins in wanted for outlet in self._outlets(other))

        await _until(lambda: not (wanted and any(map(may_want_them, self._coming))), self._patience)

    async def send(self, outlet: Outlet, sent: Sent) -> None:
        """Get the route's data and its seal on their way, through a chain or straight."""
        changes = await outlet.start()
        member = await self._find_chain(outlet, changes) if outlet in self._opening else None
        if member is None or len(member.chain) == 1:
            await outlet.send(changes, sent)
        else:
            await self._set_up(member)
            if member is not member.chain[0]:
                return await self._follow(member, changes, sent)
            await _until(lambda: all(each.is_set_up for each in member.chain), self._patience)
            await outlet.send(changes, sent, _largest_bucket(member))
        await outlet.seal()

    async def _find_chain(self, outlet: Outlet, changes: Sequence[Change]) -> _Member:
        """The first whose wait is over forms the chains for all that have come."""
        del self._opening[outlet]
        member = _Member(outlet, is_patched=changes is outlet.route.changes)
        self._members.append(member)
        twins = outlet.route.twins
        seconds = min(_OPEN_SECONDS + outlet.route.tiles.stream_bytes / _OPEN_BYTES_A_SECOND, self._patience)
        await _until(
            lambda: bool(member.chain) or all(each.route.twins is not twins for each in self._opening), seconds
        )
        waiting = [each for each in self._members if each.outlet.route.twins is twins and not each.chain]
        chains: list[list[_Member]] = []
        for each in sorted(waiting, key=_order) if not member.chain else ():
            each.chain = next((chain for chain in chains if _can_follow(chain[-1], each)), [])
            if not each.chain:
                chains.append(each.chain)
            each.chain.append(each)
        return member

    async def _set_up(self, member: _Member) -> None:
        behind = member.chain[member.chain.index(member) + 1 :]
        successor = None
        if behind:
            outlet, patience = behind[0].outlet, self._patience + _SECONDS_A_HOP * len(behind)
            successor = m.Successor(outlet.endpoint.address, outlet.secret, behind[0].token, patience)
        try:
            await member.outlet.peer.ask(m.Relay(None if member is member.chain[0] else member.token, successor))
        finally:
            member.is_set_up = True

    async def _follow(self, member: _Member, changes: Sequence[Change], sent: Sent) -> None:
        """Wait for the receiver before this one to bring the data, and make up for what it does not."""
        outlet, tiles = member.outlet, member.outlet.route.tiles
        arrived: m.Arrived = await outlet.peer.ask(m.AwaitRelay(self._patience))
        if arrived.tiles > len(tiles):
            raise PeerError(f"{arrived.tiles} tiles cannot have arrived, of {len(tiles)}")
        outlet.relayed_bytes = arrived.nbytes
        sent(int(tiles.positions[arrived.tiles]))
        member.was_left_short = arrived.tiles < len(tiles)
        if member.was_left_short:
            log.warning("the relay to %s has failed, so the trainer sends the rest", outlet.endpoint.address)
            await outlet.send(_from_tile(arrived.tiles, changes), sent, _largest_bucket(member))
        # A route that is made as it is read has its digests only once it was sent.
        route = outlet.route if member.was_left_short else member.chain[0].outlet.route
        if not (await outlet.peer.ask(m.Seal(route.digests()))).matches:
            member.got_wrong_data = True
            log.warning("a relay has brought wrong data to %s, so the trainer sends all again", outlet.endpoint.address)
            await outlet.send(outlet.everything, lambda _: None)
            await outlet.seal()

    def learn(self) -> None:
        """After the updates: remember where relays have failed, for the order of later chains."""
        for member in self._members:
            if member.was_left_short or member.got_wrong_data:
                before = member.chain[member.chain.index(member) - 1]
                if member.was_left_short or not before.got_wrong_data:
                    before.outlet.note_mishap()
                    member.outlet.note_mishap()


async def _until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await next_turn(Wait(seconds=_LOOK_SECONDS))


def _order(member: _Member) -> tuple[int, str]:
    """Addresses that are alike lie near each other: those of one machine, and then of one network."""
    return member.outlet.recent_mishaps, member.outlet.endpoint.address


def _can_follow(before: _Member, member: _Member) -> bool:
    """A loopback address leads elsewhere from another machine."""
    endpoint = member.outlet.endpoint
    is_in_reach = before.outlet.endpoint.site.scope_of(endpoint.address) == endpoint.scope
    return is_in_reach and before.is_patched == member.is_patched


def _largest_bucket(member: _Member) -> int:
    return max(TILE_BYTES, member.outlet.route.tiles.stream_bytes // (_BUCKETS_A_HOP * len(member.chain)))


def _from_tile(start: int, changes: Sequence[Change]) -> list[Change]:
    """A patch cannot be cut, so the rest of one goes whole."""
    rest = [change for change in changes if change.span.stop > start]
    return [change if change.span.start >= start else Change(range(start, change.span.stop), None) for change in rest]
