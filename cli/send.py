"""`fp8sync send`: syncs checkpoint folders to receivers and engines."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from fp8sync.adapters.checkpoint import CheckpointSource
from fp8sync.bridge import Bridge, Source
from fp8sync.bridge.layout import Layout
from fp8sync.bridge.report import SyncReport
from fp8sync.cli import common


class _InTurn(Source):
    """Stands for one checkpoint after another."""

    def __init__(self, current: CheckpointSource) -> None:
        self.current = current

    def layout(self) -> Layout:
        return self.current.layout()

    def files(self) -> Mapping[str, bytes]:
        return self.current.files()


def send(
    checkpoints: Annotated[list[Path], typer.Argument(help="Folders of safetensors files.", metavar="CHECKPOINT...")],
    to: Annotated[list[str], typer.Option(help="tcp:// or ipc:// for a receiver, http:// for vLLM. Repeatable.")],
    timeout: common.Timeout = 60.0,
    delta: Annotated[bool, typer.Option("--delta", help="After the first version, send only what changed.")] = False,
    link: Annotated[
        str | None, typer.Option(help="tcp or shm. By default the fastest that the address allows.")
    ] = None,
    regrid: Annotated[bool, typer.Option("--regrid", help="Requantize tensors whose blocks do not line up.")] = False,
    staged: Annotated[bool, typer.Option("--staged", help="Let engines serve on until all has arrived.")] = False,
    accept_config: Annotated[
        list[str] | None, typer.Option(help="A key in which the engine's config may differ. Repeatable.")
    ] = None,
    leave_out: Annotated[list[str] | None, typer.Option(help="A tensor or glob not to send. Repeatable.")] = None,
    api_key: common.ApiKey = None,
    insecure: common.Insecure = False,
    as_json: common.AsJson = False,
) -> None:
    """Send each checkpoint folder in turn, as one version."""
    network = common.network(insecure)
    engines = [common.engine_at(address, network, api_key=api_key) for address in to]
    # Opening them all first names any damage before anything is sent.
    sources = [CheckpointSource(folder) for folder in checkpoints]
    in_turn = _InTurn(sources[0])
    any_failed = False
    with common.progress_bar("sending") as progress:
        bridge = Bridge(
            in_turn,
            engines,
            progress=progress,
            network=network,
            timeout=timeout,
            link=link,
            regrid=regrid,
            staged=staged,
            delta=delta,
            accept_config=accept_config,
            leave_out=leave_out,
        )
        with contextlib.closing(bridge):
            for folder, source in zip(checkpoints, sources, strict=True):
                in_turn.current = source
                report = bridge.sync()
                if report.failed:
                    any_failed = True
                if as_json:
                    common.print_json(_as_json(report))
                else:
                    print(f"{folder}: {report}", flush=True)
    raise typer.Exit(1 if any_failed else 0)


def _as_json(report: SyncReport) -> dict[str, object]:
    return {
        "version": report.version,
        "bytes_sent": report.bytes_sent,
        "seconds": report.seconds,
        "converted": len(report.converted),
        "failed": report.failed,
    }
