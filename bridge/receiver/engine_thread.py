"""Borrowing the engine's thread: while it is parked here, no forward pass can run."""

import threading


class Loan:
    """The receiver calls `expect`, `arrived` and `release`; the engine's thread calls `lend`.

    Each loan has a token, so that a call which comes late, for a step that is over, parks nothing.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._expected: str | None = None
        self._lent: str | None = None

    def expect(self, token: str | None) -> None:
        """Wait for this loan from now on. One under another token ends."""
        with self._changed:
            self._expected = token
            self._changed.notify_all()

    def release(self) -> None:
        """Give the thread back."""
        self.expect(None)

    def arrived(self, seconds: float) -> bool:
        """Wait up to `seconds` for the thread."""
        with self._changed:
            return self._changed.wait_for(lambda: self._lent is not None and self._lent == self._expected, seconds)

    def lend(self, token: str) -> None:
        """Wait until released. A token that is no longer expected returns at once."""
        with self._changed:
            self._lent = token
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._expected != token)
            self._lent = None
