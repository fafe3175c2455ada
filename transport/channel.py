"""Typed messages over ZeroMQ. A message is a header, a MessagePack body and an optional attachment.

No call here blocks beyond its timeout. Each endpoint belongs to one thread at a time.
"""

import contextlib
import functools
import logging
import math
import os
import socket
import stat
import time
import zlib
from collections.abc import Iterable
from typing import IO, Any, NamedTuple

import msgspec
import zmq
from zmq.utils.monitor import recv_monitor_message

from fp8sync.transport.address import Network, host_of
from fp8sync.transport.errors import AddressError, PeerTimeout, TransportError, VersionError
from fp8sync.transport.files import lock

log = logging.getLogger("fp8sync")

FAMILY = b"fp8sync/"
PROTOCOL = FAMILY + b"2"
MAX_MESSAGE_BYTES = 256 << 20
_PROBE_SECONDS = 1.0  # ZeroMQ reports a lost connection a moment before it forgets the peer
_LONGEST_VERSION = 32  # bytes of a stranger's header that an error may quote
_RECONNECT_MS = 10  # a sync gives an engine that has come back little time to answer
_KEEPALIVE_IDLE_SECONDS = 30
_LAST_ANSWERS_MS = 1000
_QUEUED_MESSAGES = 16  # from each peer, which bounds the memory that a fast sender can take up


class Envelope(NamedTuple):
    """A message as a listener gets it, with the identity of the peer to answer."""

    peer: bytes
    message: Any
    attachment: memoryview | None


def header(body: bytes | memoryview) -> bytes:
    """The first frame of a message: the protocol's version, and a checksum of the body."""
    return b"%s %08x" % (PROTOCOL, zlib.crc32(body))


def _frames(message: object, attachment: object) -> list[Any]:
    body = msgspec.msgpack.encode(message)
    if len(body) > MAX_MESSAGE_BYTES:
        raise TransportError(f"a message of {len(body):,} bytes is over the limit of {MAX_MESSAGE_BYTES:,}")
    frames: list[Any] = [header(body), body]
    if attachment is not None:
        frames.append(attachment)
    return frames


def decode(decoder: msgspec.msgpack.Decoder, frames: list[memoryview]) -> tuple[Any, memoryview | None]:
    """The message and attachment in `frames`. Whatever they hold, the only error is TransportError."""
    version = bytes(frames[0][:_LONGEST_VERSION]).partition(b" ")[0] if frames else b""
    if version != PROTOCOL and version.startswith(FAMILY):
        theirs = version.decode(errors="replace")
        raise VersionError(
            f"the peer speaks {theirs} and this side {PROTOCOL.decode()}: upgrade both to the same release of fp8sync"
        )
    if version != PROTOCOL or len(frames) not in (2, 3):
        raise TransportError("the peer does not speak fp8sync's protocol")
    head, body = frames[:2]
    attachment = frames[2] if len(frames) == 3 else None
    if head != header(body):
        raise TransportError("a message was damaged on the way")
    try:
        return decoder.decode(body), attachment
    except (msgspec.MsgspecError, ValueError, OverflowError, RecursionError, MemoryError) as error:
        raise TransportError(f"malformed message: {error}") from None


def _open(context: zmq.Context, kind: int, address: str, network: Network) -> zmq.Socket:
    """A socket with the settings that both ends share, not yet bound or connected."""
    channel = context.socket(kind)
    channel.linger = 0
    channel.maxmsgsize = MAX_MESSAGE_BYTES
    channel.reconnect_ivl = _RECONNECT_MS
    channel.ipv6 = "[" in address
    channel.tcp_keepalive = 1
    channel.tcp_keepalive_idle = _KEEPALIVE_IDLE_SECONDS
    network.protect(channel, server=kind == zmq.ROUTER)
    return channel


def _readable(channel: zmq.Socket) -> bool:
    return bool(int(channel.getsockopt(zmq.EVENTS)) & zmq.POLLIN)


@functools.cache
def _shared_context(pid: int) -> zmq.Context:
    """The context of all dialers in a process. It is cached by `pid`, since a context does not survive a fork."""
    context: zmq.Context = zmq.Context(io_threads=2)
    context.set(zmq.MAX_SOCKETS, 16384)
    return context


class Dialer:
    """The connecting end. It waits for a listener to appear, but a lost connection is final."""

    def __init__(self, address: str, kind: Any, network: Network) -> None:
        network.check(address)
        self.address = address
        self._decoder = msgspec.msgpack.Decoder(kind)
        self._socket = _open(_shared_context(os.getpid()), zmq.DEALER, address, network)
        self._events = self._socket.get_monitor_socket(
            zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
        )
        self._met = False  # a handshake has succeeded
        self._turned_away = False  # a listener hung up before that
        self._lost: str | None = None  # why the connection is over
        try:
            self._socket.connect(address)
        except zmq.ZMQError as error:
            self.close()
            raise AddressError(f"cannot connect to {address}: {error.strerror}") from None

    def send(self, message: object, attachment: object = None) -> None:
        """Queue a message. `attachment` is not copied: leave it alone until the peer has answered."""
        try:
            self._socket.send_multipart(_frames(message, attachment), zmq.NOBLOCK, copy=False)
        except zmq.ZMQError as error:
            raise TransportError(f"cannot send to {self.address}: {error.strerror}") from None

    def take(self) -> Any | None:
        """The next message, if one has arrived. Raises once the connection is lost and drained."""
        if self._socket.closed:
            raise TransportError(f"the connection to {self.address} is closed")
        while _readable(self._events):
            self._note(recv_monitor_message(self._events)["event"])
        while _readable(self._socket):
            frames = [frame.buffer for frame in self._socket.recv_multipart(copy=False)]
            if len(frames[0]):  # an empty message only probes the connection
                message, _ = decode(self._decoder, frames)
                return message
        if self._lost:
            raise TransportError(self._lost)
        return None

    def receive(self, timeout: float) -> Any:
        """Wait for the next message. Raises `PeerTimeout` if none comes within `timeout` seconds."""
        deadline = time.monotonic() + timeout
        while (message := self.take()) is None:
            if (left := deadline - time.monotonic()) <= 0:
                raise self.silence(timeout)
            wait([self], left)
        return message

    def silence(self, seconds: float) -> PeerTimeout:
        """The error for a peer that has said nothing for `seconds`."""
        if self._met:
            return PeerTimeout(f"{self.address} timed out: no answer for {seconds:g} s")
        hint = "it hangs up: is FP8SYNC_SECRET the same on both sides?" if self._turned_away else "is it running?"
        return PeerTimeout(f"timed out connecting to {self.address} after {seconds:g} s: {hint}")

    def _note(self, event: int) -> None:
        """Take in an event from the socket's monitor. Any but the first two kinds is a disconnection."""
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._met = True
        elif event == zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL:
            self._lost = f"the handshake with {self.address} failed: is FP8SYNC_SECRET the same on both sides?"
        elif self._met:
            self._lost = self._lost or f"lost the connection to {self.address}"
        else:
            self._turned_away = True

    def close(self) -> None:
        if not self._socket.closed:
            self._socket.disable_monitor()
            self._events.close(0)
            self._socket.close()


def wait(ends: Iterable["End"], seconds: float, descriptors: Iterable[int] = ()) -> set["End"]:
    """Those of `ends` that have news. Waits up to `seconds` for one, or for a readable descriptor."""
    owners: dict[Any, End] = {}
    for end in ends:
        # News is a message, or an event such as a lost connection.
        for channel in (end._socket, end._events):
            if not channel.closed:
                owners[channel] = end
    watched = [(each, zmq.POLLIN) for each in (*owners, *descriptors)]
    ready = zmq.zmq_poll(watched, math.ceil(seconds * 1000))
    return {owners[each] for each, _ in ready if each in owners}


class Listener:
    """The binding end. Port 0 picks a free port; `address` is the one bound."""

    def __init__(self, address: str, kind: Any, network: Network) -> None:
        network.check(address)
        self._decoder = msgspec.msgpack.Decoder(kind)
        self._lock = _claim(address)
        self._context: zmq.Context = zmq.Context(io_threads=2)
        self._socket = _open(self._context, zmq.ROUTER, address, network)
        self._socket.router_mandatory = True  # sending to a peer that is gone raises, which is how `gone` finds it
        self._socket.rcvhwm = _QUEUED_MESSAGES
        self._events = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._probe_until = 0.0
        try:
            self._socket.bind(_numeric(address))
        except (zmq.ZMQError, OSError) as error:
            self.close()
            raise AddressError(f"cannot listen on {address}: {error.strerror}") from None
        self.address = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def receive(self, timeout: float) -> Envelope | None:
        """The next message, or None. One that cannot be read comes as the TransportError that says why."""
        if not self._socket.poll(int(timeout * 1000)):
            return None
        peer, *frames = (frame.buffer for frame in self._socket.recv_multipart(copy=False))
        try:
            return Envelope(bytes(peer), *decode(self._decoder, frames))
        except TransportError as error:
            log.warning("dropped a message on %s: %s", self.address, error)
            return Envelope(bytes(peer), error, None)

    def send(self, peer: bytes, message: object) -> None:
        """Queue a message. One for a peer that is gone is dropped: `gone()` reports those."""
        with contextlib.suppress(zmq.ZMQError):
            self._socket.send_multipart([peer, *_frames(message, None)], zmq.NOBLOCK, copy=False)

    def gone(self, peers: Iterable[bytes]) -> list[bytes]:
        """Those of `peers` whose connection has just been lost. Call it a few times a second."""
        # An event does not say which peer has left, so each is probed for a while after one.
        while _readable(self._events):
            self._events.recv_multipart()
            self._probe_until = time.monotonic() + _PROBE_SECONDS
        if time.monotonic() > self._probe_until:
            return []
        return [peer for peer in peers if not self._reaches(peer)]

    def _reaches(self, peer: bytes) -> bool:
        """Whether `peer` is still connected. It is sent an empty message, which it ignores."""
        try:
            self._socket.send_multipart([peer, b""], zmq.NOBLOCK)
        except zmq.ZMQError as error:
            return error.errno != zmq.EHOSTUNREACH
        return True

    def close(self) -> None:
        """Stop listening. The last answers get a second to leave."""
        if not self._socket.closed:
            self._socket.disable_monitor()
            self._events.close(0)
            self._socket.close(_LAST_ANSWERS_MS)
            self._context.term()
        if self._lock:
            self._lock.close()


End = Dialer | Listener


def _numeric(address: str) -> str:
    """`address` with its host name resolved: ZeroMQ binds only to IP addresses."""
    host = host_of(address)
    if host is None or host == "*" or ":" in host:
        return address
    _, _, port = address.rpartition(":")
    return f"tcp://{socket.gethostbyname(host)}:{port}"


def _claim(address: str) -> IO[str] | None:
    """Lock an `ipc://` path: ZeroMQ would take it from a live listener, or delete a file that lies there."""
    path = address.removeprefix("ipc://")
    if not address.startswith("ipc://") or path.startswith("@"):  # an abstract socket has no file
        return None
    if os.path.exists(path) and not stat.S_ISSOCK(os.stat(path).st_mode):
        raise AddressError(f"cannot listen on {address}: {path} exists and is not a socket")
    try:
        return lock(f"{path}.lock")
    except BlockingIOError:
        raise AddressError(f"cannot listen on {address}: another process does") from None
    except OSError as error:
        raise AddressError(f"cannot listen on {address}: {error.strerror}") from None
