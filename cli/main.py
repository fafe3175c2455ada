"""The entry point. Exit status: 0 done; 1 the sync failed or the check found problems; 2 bad arguments or input."""

import importlib.metadata
import logging
import os
import sys
from typing import Annotated

import typer

from fp8sync.bridge.errors import Failure, InputError, SyncError
from fp8sync.cli import bench, check, compare, config, demo, doctor, export, follow, receive, send, serve, status
from fp8sync.transport.errors import TransportError

app = typer.Typer(
    help="Stream quantized weights from a trainer into inference engines, byte for byte.",
    epilog="\b\nExamples:\n  fp8sync serve Qwen/Qwen3-8B\n  fp8sync send CHECKPOINT --to http://127.0.0.1:8000\n"
    "  fp8sync doctor http://127.0.0.1:8000",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_COMMANDS = (
    *(demo.demo, serve.serve, send.send, receive.receive, follow.follow, status.status, doctor.doctor),
    *(compare.compare, check.check, config.config, export.export, bench.bench),
)
for command in _COMMANDS:
    app.command(context_settings=serve.PASSES_FLAGS_ON if command is serve.serve else None)(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"fp8sync {importlib.metadata.version('fp8sync')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """The options that come before any subcommand."""


def main() -> None:
    level = logging.getLevelNamesMapping().get(os.environ.get("FP8SYNC_LOG", "").upper(), logging.WARNING)
    logging.basicConfig(level=level, format="fp8sync: %(message)s")
    try:
        app(prog_name="fp8sync")
    except (SyncError, TransportError, OSError) as raised:
        error = Failure.of(raised).error()
        print(f"fp8sync: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)


if __name__ == "__main__":
    main()
