"""`fp8sync receive`: a receiver that stores each version as a checkpoint folder."""

import contextlib
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from fp8sync.adapters.checkpoint import CheckpointSink
from fp8sync.bridge import Receiver
from fp8sync.cli import common


class _Announcing(CheckpointSink):
    """Prints a line for each version that it has stored."""

    def commit(self, version: int) -> None:
        super().commit(version)
        with contextlib.suppress(OSError):  # a closed pipe or a full log must not fail a version that is stored
            print(f"version {version} is at {self.current}", flush=True)


def receive(
    listen: Annotated[str, typer.Option(help="tcp://HOST:PORT or ipc://PATH.")],
    out: Annotated[Path, typer.Option(help="OUT/current is always a whole checkpoint folder.")],
    versions: Annotated[int | None, typer.Option(min=1, help="Exit after this many commits.")] = None,
    keep: Annotated[int, typer.Option(min=1, help="How many versions stay on disk.")] = 2,
    insecure: common.Insecure = False,
) -> None:
    """Store each version that a sender sends."""
    network = common.network(insecure)
    network.check(listen)
    # Leave by an exception, so that a half-written version is removed.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with contextlib.closing(_Announcing(out, keep=keep)) as sink, common.progress_bar("receiving") as progress:
        receiver = Receiver(sink, listen, network=network, progress=progress)
        print(f"listening on {receiver.address}, at version {sink.version}", flush=True)
        receiver.serve(versions)
