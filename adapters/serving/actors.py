"""Calling an engine's Ray actor."""

from typing import Any

from fp8sync.bridge.errors import PeerError, SyncTimeout


def result_of(call: Any, engine: str, method: str, timeout: float) -> Any:
    """Wait for a remote call. Ray's errors become fp8sync's, which name the engine and the method."""
    import ray

    try:
        return ray.get(call, timeout=timeout)
    except ray.exceptions.GetTimeoutError:
        raise SyncTimeout(f"{engine} timed out: no answer to {method} for {timeout:g} s") from None
    except ray.exceptions.RayError as error:
        raise PeerError(f"{engine} failed in {method}: {error}") from None
