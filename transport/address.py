"""Addresses, and the rule that traffic beyond loopback is encrypted unless the user opts out."""

import hashlib
import ipaddress
import os
import socket
from dataclasses import dataclass, field, replace
from functools import cache
from urllib.parse import urlsplit

import zmq
from zmq.utils import z85

from fp8sync.transport.errors import AddressError

LOOPBACK = "127.0.0.1"
SHORTEST_SECRET = 16


def host_of(address: str) -> str | None:
    """The host of a `tcp://` address; None for `ipc://`."""
    if address.startswith("ipc://") and len(address) > len("ipc://"):
        return None
    try:
        parts = urlsplit(address)
        if parts.scheme == "tcp" and parts.hostname and parts.port is not None and not parts.path:
            return parts.hostname
    except ValueError:
        pass
    raise AddressError(f"{address!r} is not an address: write tcp://HOST:PORT or ipc://PATH")


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def any_port(host: str) -> str:
    """An address on `host` whose port the system picks."""
    return f"tcp://[{host}]:0" if ":" in host else f"tcp://{host}:0"


def facing(address: str) -> str:
    """This machine's IP address on the route to `address`. No packet is sent."""
    host = host_of(address)
    if host is None or is_loopback(host):
        return LOOPBACK
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        # Connecting a UDP socket only picks the route, so any port will do.
        probe.connect((host, 1))
        return str(probe.getsockname()[0])


@dataclass(frozen=True)
class Network:
    """How this process meets its peers. Each default comes from the environment.

    host: the address that a trainer's first rank listens on (`FP8SYNC_HOST`, else loopback).
    secret: shared by all peers; turns on ZeroMQ CURVE (`FP8SYNC_SECRET`).
    insecure: allow addresses beyond loopback with no secret (`FP8SYNC_INSECURE=1`).
    """

    host: str = field(default_factory=lambda: os.environ.get("FP8SYNC_HOST") or LOOPBACK)
    secret: str | None = field(default_factory=lambda: os.environ.get("FP8SYNC_SECRET") or None, repr=False)
    insecure: bool = field(default_factory=lambda: os.environ.get("FP8SYNC_INSECURE") == "1")

    def __post_init__(self) -> None:
        if self.secret is not None and len(self.secret) < SHORTEST_SECRET:
            raise AddressError(f"the secret needs at least {SHORTEST_SECRET} characters: try `openssl rand -hex 32`")

    def with_secret(self, secret: str | None) -> "Network":
        """For the receivers of an engine that may have a secret of its own."""
        return self if secret is None else replace(self, secret=secret)

    def check(self, address: str) -> None:
        """Raise if `address` is malformed, or would carry unencrypted traffic beyond loopback without consent."""
        host = host_of(address)
        if host is not None and not is_loopback(host) and self.secret is None and not self.insecure:
            raise AddressError(
                f"{address} is beyond loopback: set the same FP8SYNC_SECRET on both sides, "
                "or FP8SYNC_INSECURE=1 on a network that you trust"
            )

    def protect(self, channel: zmq.Socket, *, server: bool) -> None:
        """Turn on CURVE. The server's public key never travels, so only holders of the secret can connect."""
        if self.secret is None:
            return
        if server:
            channel.curve_secretkey = _server_key(self.secret)
            channel.curve_server = True
        else:
            channel.curve_publickey, channel.curve_secretkey = zmq.curve_keypair()
            channel.curve_serverkey = zmq.curve_public(_server_key(self.secret))


@cache
def _server_key(secret: str) -> bytes:
    """The listener's private key, which every peer derives from the secret. Scrypt makes guessing it slow."""
    key = hashlib.scrypt(secret.encode(), salt=b"fp8sync", n=1 << 12, r=8, p=1, dklen=32)
    return bytes(z85.encode(key))
