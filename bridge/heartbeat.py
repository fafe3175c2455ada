"""Showing a peer that work goes on."""

from collections.abc import Callable

Pulse = Callable[[], None]
"""Call it during long work, as often as you like: it keeps the other side from timing out."""
