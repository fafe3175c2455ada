"""Putting a whole engine back in service when the trainer that paused it no longer can."""

import logging
import time

from fp8sync.bridge.interfaces import Sink

log = logging.getLogger("fp8sync")


class OwedResume:
    """The record that the engine's pause is fp8sync's to lift. It outlasts sessions, for a later trainer."""

    def __init__(self, sink: Sink) -> None:
        self.is_owed = False
        self.is_paid = False  # by this rank, for all ranks of its engine
        self.has_pause_landed = False
        self._sink = sink
        self._last_try: float | None = None  # the time after which a pause is taken for someone else's

    def record(self, is_owed: bool) -> None:
        self.is_owed = is_owed
        self.is_paid = self.has_pause_landed = False
        self._last_try = None

    def pay(self, timeout: float) -> None:
        """Called over and over while the rank is whole and its trainer is gone or silent.

        A pause that has not landed may still be on its way, and is waited for up to `timeout`.
        """
        now = time.monotonic()
        if self._last_try is None:
            self._last_try = now if self.has_pause_landed else now + timeout
        if now <= self._last_try and self._sink.resume():
            log.warning("the engine is whole and its trainer has left it paused, so it serves again")
            self.is_owed, self.is_paid = False, True
