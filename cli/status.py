"""`fp8sync status`: asks an engine what it holds."""

from typing import Annotated

import typer

from fp8sync.bridge import Options, Status, status_of
from fp8sync.cli import common


def status(
    address: Annotated[str, typer.Argument(help="A receiver's tcp:// or ipc:// address, or a server's URL.")],
    timeout: common.Timeout = 5.0,
    api_key: common.ApiKey = None,
    insecure: common.Insecure = False,
    as_json: common.AsJson = False,
) -> None:
    """Show the version that a receiver holds, and whether it is whole. Exits 1 unless it can serve."""
    options = Options(timeout=timeout, network=common.network(insecure))
    state = status_of(common.engine_at(address, options.network, api_key=api_key), options)
    if as_json:
        common.print_json(_as_json(state))
    else:
        print(_in_words(state))
    raise typer.Exit(0 if state.whole and not state.dummy else 1)


def _as_json(state: Status) -> dict[str, object]:
    """`dummy` and `step` appear only where they apply."""
    fields: dict[str, object] = {"version": state.version, "whole": state.whole}
    if state.dummy:
        fields["dummy"] = True
    if state.step is not None:
        fields["step"] = state.step
    return fields


def _in_words(state: Status) -> str:
    version = f"version {state.version}"
    if state.step is not None:
        version += f" (step {state.step})"
    if not state.whole:
        return f"NOT whole: an update after {version} is under way or has failed; a full sync heals it"
    if state.dummy:
        return "version 0: nothing has been synced yet, so it holds dummy weights, and requests wait"
    if state.version == 0:
        return "version 0: nothing has been synced yet"
    return f"{version}, whole"
