"""`fp8sync send`: syncs checkpoint folders to receivers and engines."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from fp8sync.adapters.checkpoint import CheckpointSource
from fp8sync.bridge import Bridge, Source
from fp8sync.bridge.layout import Layout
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
    to: common.To,
    step: Annotated[int | None, typer.Option(help="The first folder's label. Each further one's is one more.")] = None,
    timeout: common.Timeout = 60.0,
    delta: common.Delta = False,
    link: Annotated[
        str | None, typer.Option(help="tcp or shm. By default the fastest that the address allows.")
    ] = None,
    regrid: common.Regrid = False,
    staged: Annotated[bool, typer.Option("--staged", help="Let engines serve on until all has arrived.")] = False,
    accept_config: common.AcceptConfig = None,
    leave_out: common.LeaveOut = None,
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
            staged=staged or None,
            delta=delta,
            accept_config=accept_config,
            leave_out=leave_out,
        )
        with contextlib.closing(bridge):
            for number, (folder, source) in enumerate(zip(checkpoints, sources, strict=True)):
                in_turn.current = source
                report = bridge.sync(step=None if step is None else step + number)
                if report.failed:
                    any_failed = True
                common.print_report(folder, report, as_json)
    raise typer.Exit(1 if any_failed else 0)
