"""A NCCL communicator of our own that never blocks: every wait polls, and a deadline aborts it."""

import ctypes
import functools
import os
import threading
import time
from collections.abc import Callable, Sequence
from ctypes import byref, c_int, c_size_t, c_void_p
from typing import NamedTuple

import torch

from fp8sync.transport.errors import PeerTimeout, TransportError

# This uses ctypes, not nccl4py, because it must run on whichever NCCL torch has loaded. nccl4py 0.7 has a mode that
# does not block, but it is generated for a newer NCCL than torch ships, and it needs cuda-core as well.

# From nccl.h.
_SUCCESS = 0
_IN_PROGRESS = 7
_UINT8 = 1
_UNSET = -(2**31)
_CONFIG_MAGIC = 0xCAFEBEEF
_CONFIG_VERSION = 21801

_ABORT_SECONDS = 2.0
_SPIN_SECONDS = 0.02  # most waits are shorter, and a sleep would lengthen them
_POLL_SECONDS = 0.002


class _Id(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


class _Config(ctypes.Structure):
    """ncclConfig_t as of NCCL 2.18. Later versions accept it and default the rest."""

    _fields_ = (
        ("size", c_size_t),
        ("magic", ctypes.c_uint),
        ("version", ctypes.c_uint),
        ("blocking", c_int),
        ("cluster_size", c_int),
        ("min_ctas", c_int),
        ("max_ctas", c_int),
        ("net_name", ctypes.c_char_p),
        ("split_share", c_int),
    )


class Transfer(NamedTuple):
    sending: bool
    peer: int
    address: int
    size: int


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL("libnccl.so.2")  # the copy that torch has loaded
    library.ncclGetErrorString.restype = ctypes.c_char_p
    library.ncclGetLastError.restype = ctypes.c_char_p
    return library


def available() -> bool:
    try:
        return _library() is not None
    except OSError:
        return False


def version() -> str | None:
    """The loaded library's version, such as 2.28.9. Ranks of one communicator need the same."""
    if not available():
        return None
    code = c_int()
    _check(_library().ncclGetVersion(byref(code)))
    return f"{code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}"


def fault() -> str | None:
    """Why this process cannot have a communicator that never blocks."""
    if os.environ.get("NCCL_COMM_BLOCKING", "0") != "0":
        return "NCCL_COMM_BLOCKING is set, so no timeout could end a wait for a dead peer"
    return None if available() else "there is no NCCL library"


def may_use_cumem() -> bool:
    """Ranks on one machine that differ in this cannot map each other's buffers: their communicator fails or hangs."""
    return os.environ.get("NCCL_CUMEM_ENABLE", "").strip() != "0"


def _check(code: int) -> None:
    if code not in (_SUCCESS, _IN_PROGRESS):
        kind = _library().ncclGetErrorString(code)
        detail = _library().ncclGetLastError(None)
        raise TransportError(f"NCCL: {kind.decode()}. {(detail or b'').decode(errors='replace')}".strip())


def new_id() -> bytes:
    """The rendezvous of a new communicator, for all its ranks."""
    unique = _Id()
    _check(_library().ncclGetUniqueId(byref(unique)))
    return bytes(unique)


class Communicator:
    """`watch` is called now and then during each wait, and may raise to end it. After any error, `close()`."""

    def __init__(self, unique: bytes, rank: int, size: int, timeout: float, watch: Callable[[], None]) -> None:
        if len(unique) != ctypes.sizeof(_Id) or not 0 <= rank < size:
            raise TransportError("malformed NCCL rendezvous")
        self._timeout = timeout
        self._watch = watch
        self._handle = c_void_p()
        self._stream = torch.cuda.Stream()
        config = _Config(
            size=ctypes.sizeof(_Config),
            magic=_CONFIG_MAGIC,
            version=_CONFIG_VERSION,
            blocking=0,
            cluster_size=_UNSET,
            min_ctas=_UNSET,
            max_ctas=_UNSET,
            net_name=None,
            split_share=_UNSET,
        )
        rendezvous = _Id.from_buffer_copy(unique)
        try:
            _check(_library().ncclCommInitRankConfig(byref(self._handle), size, rendezvous, rank, byref(config)))
            self._until(self._settled)
        except BaseException:
            self.close()
            raise

    def post(self, transfers: Sequence[Transfer]) -> None:
        """Start `transfers` together, behind the work now on the current stream."""
        library = _library()
        stream = c_void_p(self._stream.cuda_stream)
        self._stream.wait_stream(torch.cuda.current_stream())
        _check(library.ncclGroupStart())
        try:
            for sending, peer, address, size in transfers:
                call = library.ncclSend if sending else library.ncclRecv
                _check(call(c_void_p(address), c_size_t(size), _UINT8, peer, self._handle, stream))
        finally:
            code = library.ncclGroupEnd()
        _check(code)
        self._until(self._settled)

    def wait(self) -> None:
        """Wait until everything posted has completed."""
        self._until(lambda: self._settled() and self._stream.query())

    def _settled(self) -> bool:
        """Whether NCCL has finished the last call's work on the host. Raises the error that it met, if any."""
        state = c_int()
        _check(_library().ncclCommGetAsyncError(self._handle, byref(state)))
        _check(state.value)
        return state.value == _SUCCESS

    def _until(self, done: Callable[[], bool]) -> None:
        began = time.monotonic()
        while not done():
            waited = time.monotonic() - began
            if waited > self._timeout:
                raise PeerTimeout(f"NCCL timed out: no progress for {self._timeout:g} s")
            if waited > _SPIN_SECONDS:
                self._watch()
                time.sleep(_POLL_SECONDS)
            else:
                time.sleep(0)  # lets other threads run

    def close(self) -> None:
        """Abort, which also ends kernels that wait for a dead peer. Even an abort can hang, so it gets a thread."""
        handle = self._handle
        self._handle = c_void_p()
        if handle:
            thread = threading.Thread(target=_library().ncclCommAbort, args=(handle,), daemon=True)
            thread.start()
            thread.join(_ABORT_SECONDS)
