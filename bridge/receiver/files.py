"""The files that travel beside the weights. Within a session, one that has not changed comes only once."""

from fp8sync.bridge.errors import PeerError, RefusedError
from fp8sync.bridge.protocol import messages as m
from fp8sync.transport.channel import MAX_MESSAGE_BYTES

_MOST_FILES = 4096


class Files:
    def __init__(self) -> None:
        self.current: dict[str, bytes] = {}  # of the update under way, or the last one
        self._arriving: dict[str, bytearray] = {}

    def take(self, part: m.File) -> None:
        content = self._arriving.setdefault(part.name, bytearray())
        if part.offset != len(content):
            raise PeerError(f"a part of {part.name[:300]!r} was lost or repeated")
        content += part.content
        if len(self._arriving) > _MOST_FILES or sum(map(len, self._arriving.values())) > MAX_MESSAGE_BYTES:
            raise RefusedError(f"the files beside the weights are over {MAX_MESSAGE_BYTES >> 20} MiB, or too many")

    def select(self, begin: m.Begin) -> None:
        """Make those that `begin` names the current ones, and forget the rest."""
        known = self.current | {name: bytes(content) for name, content in self._arriving.items()}
        self._arriving = {}
        if missing := [name for name in begin.files if name not in known]:
            raise PeerError(f"{missing[0][:300]!r} has not arrived")
        self.current = {name: known[name] for name in begin.files}
