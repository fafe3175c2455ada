"""The follower that `fp8sync serve --follow` starts beside its server. Each ends with the other."""

import contextlib
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time

from fp8sync.adapters.servers import Server
from fp8sync.adapters.store import Follower
from fp8sync.bridge import InputError, SyncError
from fp8sync.cli import common

KEY_VARIABLE = "FP8SYNC_SIDECAR_KEY"  # hands the server's API key to the follower
_LOOK_SECONDS = 0.5
_TIMEOUT = 600.0  # a server that has begun to listen may still be busy starting


def start(url: str, step: int | None, host: str, port: int, environment: dict[str, str]) -> None:
    """Call it in the process that is about to become the server. Raises for what is known not to work."""
    follower = Follower(url, [])
    if step is not None:
        follower.find(step)
    if _is_listening(host, port):  # that one would get the weights
        raise InputError(f"another server listens on port {port}: give --port")
    arguments = json.dumps([url, step, host, port, os.getpid()])
    subprocess.Popen([sys.executable, "-m", __name__, arguments], env=os.environ | environment)


def _is_listening(host: str, port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_connection((host, port), _LOOK_SECONDS):
        return True
    return False


def _end_with(server: int) -> None:
    while os.getppid() == server:
        time.sleep(_LOOK_SECONDS)
    os._exit(0)


def _follow(url: str, step: int | None, host: str, port: int, server: int) -> None:
    threading.Thread(target=_end_with, args=(server,), daemon=True).start()
    while not _is_listening(host, port):
        time.sleep(_LOOK_SECONDS)
    address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    engine = Server(address, api_key=os.environ.get(KEY_VARIABLE))
    try:
        follower = Follower(url, [engine], progress=common.progress_lines("downloading"), timeout=_TIMEOUT)
        for report in follower.follow() if step is None else [follower.sync(step)]:
            common.tell(f"step {report.step}: {report}")
    except Exception as error:  # the server would never get weights, or would serve old ones for ever
        cause = error if isinstance(error, SyncError | OSError) else repr(error)
        common.tell(f"cannot follow {url}, so the server ends: {cause}")
        os.kill(server, signal.SIGTERM)


if __name__ == "__main__":
    logging.basicConfig(format="fp8sync: %(message)s")
    with contextlib.suppress(KeyboardInterrupt):
        _follow(*json.loads(sys.argv[1]))
