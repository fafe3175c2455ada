"""Borrowing the engine's thread: while it is parked here, no forward pass can run."""

import threading
from collections import deque

_EARLY_SECONDS = 0.1  # the longest that a trainer which stalls, or gives up, holds an idle engine before `Begin`
_REMEMBERED_LOANS = 8


class Loan:
    """The receiver calls `expect`, `arrived` and `release`; the engine's thread calls `lend`.

    Each loan has a token, so that a call which comes late, for a step that is over, parks nothing.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._expected: str | None = None
        self._lent: str | None = None
        self._over: deque[str] = deque(maxlen=_REMEMBERED_LOANS)

    def expect(self, token: str | None) -> None:
        """Wait for this loan from now on. One under another token ends."""
        with self._changed:
            if self._expected is not None and self._expected != token:
                self._over.append(self._expected)
            self._expected = token
            self._changed.notify_all()

    def release(self) -> None:
        """Give the thread back."""
        self.expect(None)

    def is_over(self, token: str) -> bool:
        """Whether this loan has ended. After `expect`, the answer holds until the next `expect` or `release`."""
        with self._changed:
            return token in self._over

    def arrived(self, seconds: float) -> bool:
        """Wait up to `seconds` for the thread."""
        with self._changed:
            return self._changed.wait_for(lambda: self._lent is not None and self._lent == self._expected, seconds)

    def lend(self, token: str, *, early: bool = False) -> None:
        """Wait until released. A token that is not expected returns at once or, if it is `early`, after a moment."""
        with self._changed:
            if early and self._expected is None and token not in self._over:
                self._changed.wait(_EARLY_SECONDS)
            if token != self._expected:
                self._over.append(token)
                return
            self._lent = token
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._expected != token)
            self._lent = None
