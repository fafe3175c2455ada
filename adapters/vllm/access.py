"""How a caller proves to a vLLM server that it holds the API key or the secret."""

import hashlib
import os

from fp8sync.transport.address import Network

PROOF_HEADER = "X-Fp8sync-Proof"


def api_key_from_environment() -> str | None:
    return os.environ.get("VLLM_API_KEY") or None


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
