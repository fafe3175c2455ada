"""How a caller proves to an engine's server that it holds the API key or the secret."""

import functools
import hashlib
import os
import secrets
from collections.abc import Iterable, Mapping

from fp8sync.transport.address import Network

PROOF_HEADER = "X-Fp8sync-Proof"


def api_key_from_environment() -> str | None:
    """vLLM's. SGLang reads none."""
    return os.environ.get("VLLM_API_KEY") or None


@functools.lru_cache(maxsize=4)
def proof_of(secret: str) -> str:
    """What stands for a secret over HTTP, where it may be overheard. The secret itself also encrypts the weights."""
    return hashlib.scrypt(secret.encode(), salt=b"fp8sync-http", n=1 << 12, r=8, p=1, dklen=32).hex()


def credentials(api_key: str | None, network: Network) -> dict[str, str]:
    """The headers for a request. Both are sent, since the server may know either."""
    headers = {}
    if api_key:
        headers["Authorization"] = f"Bearer {api_key}"
    if network.secret:
        headers[PROOF_HEADER] = proof_of(network.secret)
    return headers


def admits(headers: Mapping[str, str], api_keys: Iterable[str | None]) -> bool:
    """In a server: whether a request shows one of its keys or `FP8SYNC_SECRET`, if it has any."""
    secret = os.environ.get("FP8SYNC_SECRET")
    accepted = [key.encode() for key in (*api_keys, secret, secret and proof_of(secret)) if key]
    scheme, _, bearer = headers.get("Authorization", "").partition(" ")
    given = [headers.get(PROOF_HEADER, ""), bearer if scheme.lower() == "bearer" else ""]
    return not accepted or any(secrets.compare_digest(word.encode(), key) for word in given for key in accepted)
