"""`fp8sync follow`: syncs a store's versions into engines."""

import contextlib
from typing import Annotated

import typer

from fp8sync.adapters.store import Follower
from fp8sync.cli import common


def follow(
    url: Annotated[str, typer.Argument(help="The store: a folder, or s3://, gs:// or az://.", metavar="URL")],
    to: common.To,
    step: Annotated[int | None, typer.Option(help="Sync this step, and end unless --versions asks for more.")] = None,
    versions: Annotated[int | None, typer.Option(min=1, help="End after this many versions.")] = None,
    timeout: common.Timeout = 60.0,
    delta: common.Delta = False,
    regrid: common.Regrid = False,
    accept_config: common.AcceptConfig = None,
    leave_out: common.LeaveOut = None,
    api_key: common.ApiKey = None,
    insecure: common.Insecure = False,
    as_json: common.AsJson = False,
) -> None:
    """Sync the store's newest version, and then each newer one."""
    network = common.network(insecure)
    engines = [common.engine_at(address, network, api_key=api_key) for address in to]
    options = {
        "timeout": timeout,
        "delta": delta,
        "regrid": regrid,
        "accept_config": accept_config,
        "leave_out": leave_out,
    }
    any_failed = False
    with (
        common.progress_bar("downloading", logs=True) as progress,
        contextlib.closing(Follower(url, engines, progress=progress, network=network, **options)) as follower,
    ):
        reports = follower.follow()
        if versions or step is not None:
            reports = (follower.sync(None if number else step) for number in range(versions or 1))
        for report in reports:
            any_failed |= bool(report.failed)
            common.print_report(f"step {report.step}", report, as_json)
    raise typer.Exit(1 if any_failed else 0)
