"""A stand-in for NCCL, with which all its ranks can be threads of one process."""

import ctypes
import threading
import time
from collections import defaultdict, deque

from fp8sync.transport.errors import PeerTimeout


class Communicator:
    """As strict as NCCL may be: no buffering, so a send completes only when its receive is posted."""

    lock, posted = threading.Lock(), defaultdict(lambda: (deque(), deque()))

    def __init__(self, unique, rank, size, timeout, watch):
        self._unique, self._rank, self._timeout, self._watch, self._open = unique, rank, timeout, watch, []

    def post(self, transfers):
        assert not self._open, "a group was posted before the last one completed"
        with self.lock:
            for sending, peer, address, size in transfers:
                queues = self.posted[self._unique, *((self._rank, peer) if sending else (peer, self._rank))]
                self._open.append(threading.Event())
                queues[sending].append((address, size, self._open[-1]))
                if all(queues):
                    (target, wanted, received), (source, size, sent) = (queue.popleft() for queue in queues)
                    assert size == wanted
                    ctypes.memmove(target, source, size)
                    received.set(), sent.set()

    def wait(self):
        deadline = time.monotonic() + self._timeout
        while self._open:
            if self._open[-1].wait(0.02):
                self._open.pop()
            elif time.monotonic() > deadline:
                raise PeerTimeout("NCCL timed out")
            else:
                self._watch()

    def close(self):
        with self.lock:
            for key in [key for key in self.posted if key[0] == self._unique]:
                del self.posted[key]
