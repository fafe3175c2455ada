"""The receiver reads the trainer's own memory with one kernel: by pointer in one process, else by CUDA IPC."""

import secrets

import numpy as np
import torch

from fp8sync.bridge import kernels
from fp8sync.bridge.errors import PeerError
from fp8sync.bridge.kernels.tiles import Table, Tiles
from fp8sync.bridge.protocol import messages as m
from fp8sync.bridge.protocol.loop import Peer, Talk
from fp8sync.bridge.sender.route import Route
from fp8sync.transport import cuda_ipc
from fp8sync.transport.errors import TransportError

_GRANTED: dict[str, tuple[Table, object]] = {}  # no address from a message is ever trusted


def grant_locally(peer: Peer, route: Route) -> Talk[None]:
    token = secrets.token_hex(16)
    _GRANTED[token] = route.table, route.keepalive
    try:
        yield from peer.do(m.Grant(token=token))
    finally:
        del _GRANTED[token]


class Exporter:
    """The sender's end of CUDA IPC. Handles travel again only when memory has moved or been replaced."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._table: Table | None = None
        self._identities: dict[int, int | None] = {}
        self._frees = -1
        self._grant: m.Grant | None = None

    @property
    def mapped(self) -> bool:
        return bool(self._identities)

    def stale(self, device: torch.device) -> bool:
        """Whether the trainer has freed memory that the receiver still maps."""
        if (frees := cuda_ipc.frees(device)) == self._frees:
            return False
        if any(cuda_ipc.identity(base) != identity for base, identity in self._identities.items()):
            return True
        self._frees = frees
        return False

    def grant(self, table: Table) -> m.Grant | None:
        """None if the memory is of a kind that cannot be shared."""
        if table is self._table and not self.stale(table.device):
            return self._grant
        self.forget()
        self._table, self._frees = table, cuda_ipc.frees(table.device)
        addresses = table.array[:, 0]
        try:
            bases = _allocations(np.sort(addresses))
            handles = [cuda_ipc.export(base) for base in bases]
        except TransportError:
            return None
        self._identities = {base: cuda_ipc.identity(base) for base in bases}
        index = np.searchsorted(bases, addresses, "right") - 1
        rows = np.stack([index, addresses - np.array(bases)[index], table.array[:, 1]], 1)
        self._grant = m.Grant(handles, rows.tobytes())
        return self._grant

    def granted(self) -> None:
        """The receiver has the handles now."""
        self._grant = m.Grant()


def _allocations(addresses: np.ndarray) -> list[int]:
    bases, at = [], 0
    while at < len(addresses):
        base, size = cuda_ipc.allocation_of(int(addresses[at]))
        bases.append(base)
        at = max(at + 1, int(np.searchsorted(addresses, base + size)))
    return bases


class Puller:
    """The receiver's end of both links."""

    def __init__(self, tiles: Tiles) -> None:
        self._tiles = tiles
        self._mapped: list[cuda_ipc.Allocation] = []
        self._source: Table | None = None

    def pull(self, grant: m.Grant, link: m.Link, target: Table) -> None:
        if link == "local":
            source, _keepalive = _GRANTED.get(grant.token or "", (None, None))
            if source is None or not np.array_equal(source.array[:, 2:], target.array[:, 2:]):
                raise PeerError("the grant does not match the plan")
        else:
            if grant.table is not None:
                self._map(grant.handles, grant.table)
            if (source := self._source) is None:
                raise PeerError("the sender's memory is not mapped")
        kernels.copy(source, target)
        kernels.synchronize(target.device)

    def _map(self, handles: list[bytes], raw: bytes) -> None:
        self.close()
        if len(raw) != len(self._tiles) * 24:
            raise PeerError("the grant does not match the plan")
        for handle in handles:
            self._mapped.append(cuda_ipc.attach(handle))
        self._source = granted_table(np.frombuffer(raw, np.int64).reshape(-1, 3), self._mapped, self._tiles)

    def close(self) -> None:
        self._source = None
        while self._mapped:
            cuda_ipc.detach(self._mapped.pop())


def granted_table(rows: np.ndarray, allocations: list[cuda_ipc.Allocation], tiles: Tiles) -> Table:
    """The table that a grant describes, if every tile of it lies inside the allocations that it named."""
    (index, offset, stride), table = rows.T, tiles.packed.array.copy()
    if (rows < 0).any() or (rows >= 1 << 44).any() or (index >= len(allocations)).any():
        raise PeerError("the grant points outside the memory that it shares")
    base, size = np.array(allocations, np.int64)[index].T
    if (offset + (table[:, 2] - 1) * stride + table[:, 3] > size).any():
        raise PeerError("the grant points outside the memory that it shares")
    table[:, 0], table[:, 1] = base + offset, stride
    return Table(table, tiles.device)
