"""A simulated cluster: processes in network namespaces of their own, on one switch, with limited links.

It needs root, `ip` and `tc`. Nothing leads out of it, and it ends with the process that made it.
"""

import ctypes
import multiprocessing
import os
import subprocess
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

_OWN_NETWORK, _OWN_MOUNTS = 0x40000000, 0x20000  # CLONE_NEWNET and CLONE_NEWNS


def _shell(script: str) -> None:
    subprocess.run(["sh", "-ec", script], check=True, env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"})


def _leave(namespaces: int) -> None:
    if ctypes.CDLL(None).unshare(namespaces):
        raise SystemExit("cannot make a namespace: run this as root")


def _become_a_machine() -> int:
    """With its own `/dev/shm`, it shares no memory with the others."""
    _leave(_OWN_NETWORK | _OWN_MOUNTS)
    _shell("mount --make-rprivate /; mount -t tmpfs none /dev/shm")
    return os.getpid()


def make_switch() -> None:
    """This process leaves the real network for good."""
    _leave(_OWN_NETWORK)
    _shell("ip link add switch up type bridge")


class Host:
    """One process that runs the functions that it is given, with `megabits` a second each way."""

    def __init__(self, number: int, megabits: int) -> None:
        self.ip = f"10.77.0.{number + 1}"
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        pid = self.call(_become_a_machine)
        limit = f"root tbf rate {megabits}mbit burst 128kb latency 100ms"
        port = f"port{number}"
        _shell(f"ip link add {port} up master switch type veth peer eth0 netns {pid}; tc qdisc add dev {port} {limit}")
        self.call(_shell, f"ip address add {self.ip}/24 dev eth0; tc qdisc add dev eth0 {limit}")
        self.call(_shell, "ip link set eth0 up; ip link set lo up")

    def start(self, function: Callable[..., Any], *arguments: object) -> Future:
        return self._process.submit(function, *arguments)

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        return self.start(function, *arguments).result()


def bytes_sent() -> int:
    """On a host: all that has left it, headers included."""
    with open("/proc/self/net/dev") as interfaces:
        (counts,) = (line.partition(":")[2].split() for line in interfaces if line.strip().startswith("eth0"))
    return int(counts[8])
