"""Whether an engine should serve on while an update arrives, and be paused only for a local copy."""

import time
from collections.abc import Sequence

from fp8sync.bridge import links
from fp8sync.bridge.options import Staged
from fp8sync.bridge.protocol.messages import Staging
from fp8sync.bridge.sender.records import Wiring
from fp8sync.transport.site import Site

# Within one machine, a link counts as slow once a transfer has taken this long at less than this rate.
_LONG_SECONDS = 0.5
_SLOW_BYTES_A_SECOND = 150e6


class StagingChoice:
    """Decides for one session. `asked_for` is the user's option, if that was given."""

    def __init__(self, asked_for: Staged) -> None:
        self._asked_for = asked_for
        self._is_slow = False
        self._nbytes = 0  # that one receiver gets at most over links that may be slow
        self._began = 0.0

    @property
    def wanted(self) -> Staging:
        if self._asked_for == "if_room" or (self._asked_for is None and self._is_slow):
            return "if_room"
        return "yes" if self._asked_for else "no"

    def meet(self, wiring: Wiring, trainer: Sequence[Site]) -> None:
        for endpoint in wiring.endpoints:
            ranks = [rank for rank, link in endpoint.links.items() if links.named(link).may_be_slow]
            self._is_slow |= any(trainer[rank].host != endpoint.site.host for rank in ranks)
            if not wiring.converted:  # else the time may be that of converting
                self._nbytes = max(self._nbytes, sum(endpoint.inflows[rank] for rank in ranks))

    def note_start(self) -> None:
        self._began = time.perf_counter()

    def note_arrival(self) -> None:
        seconds = time.perf_counter() - self._began
        self._is_slow |= seconds > _LONG_SECONDS and 0 < self._nbytes < seconds * _SLOW_BYTES_A_SECOND
