"""fp8sync status"""

from typing import Annotated

import typer

from fp8sync.bridge import Options, status_of
from fp8sync.cli import common


def status(
    address: Annotated[str, typer.Argument(help="A receiver's tcp:// or ipc:// address, or a vLLM server's URL.")],
    timeout: common.Timeout = 5.0,
    insecure: common.Insecure = False,
    as_json: common.AsJson = False,
) -> None:
    """Show the version that a receiver holds, and whether it is whole."""
    options = Options(timeout=timeout, network=common.network(insecure))
    state = status_of(common.engine_at(address, options.network), options)
    version, whole = state.version, state.whole
    if as_json:
        common.print_json({"version": version, "whole": whole} | ({"dummy": True} if state.dummy else {}))
    elif whole and state.dummy:
        print("version 0: nothing has been synced yet, and it serves noise from dummy weights")
    elif whole:
        print(f"version {version}, whole" if version else "version 0: nothing has been synced yet")
    else:
        print(f"NOT whole: an update after version {version} is under way or has failed; a full sync heals it")
    raise typer.Exit(int(not whole))
