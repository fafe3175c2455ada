"""Options and output that several subcommands share."""

import contextlib
import enum
import json
import sys
import time
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn, TransferSpeedColumn

from fp8sync.adapters.models.choice import NAMES, Choice
from fp8sync.adapters.preview.engine_config import config_and_coverage
from fp8sync.adapters.servers import Server
from fp8sync.adapters.sglang.settings import SPELLS_AS_OLD_VLLM
from fp8sync.adapters.versions import OLD_VLLM
from fp8sync.bridge import Engine, InputError, Network, Remote, SyncReport
from fp8sync.bridge.protocol.messages import Link

_LINE_SECONDS = 2.0


class Engines(enum.StrEnum):
    VLLM = "vllm"
    SGLANG = "sglang"


EngineName = Annotated[Engines, typer.Option("--engine", help="The inference engine.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
Model = Annotated[str, typer.Argument(help="A model's folder, its config.json, or a hub id.", metavar="MODEL")]
Ignore = Annotated[list[str] | None, typer.Option(help="A module, parent or glob to keep in BF16. Repeatable.")]
FormatName = Annotated[
    str | None,
    typer.Option(
        "--format",
        help=f"One of {', '.join(NAMES)}. By default a quantized model keeps its own, and others get the first.",
    ),
]
Only = Annotated[str | None, typer.Option(help="With `experts`, only the routed experts are quantized.")]
Timeout = Annotated[float, typer.Option(help="Seconds that any wait may last without progress, connecting included.")]
Insecure = Annotated[bool, typer.Option("--insecure", help="Allow addresses beyond loopback without FP8SYNC_SECRET.")]
ApiKey = Annotated[str | None, typer.Option(help="The API key of the servers. For vLLM, by default VLLM_API_KEY.")]
ADDRESS_HELP = "tcp:// or ipc:// for a receiver, http:// for vLLM or SGLang."
To = Annotated[list[str], typer.Option(help=f"{ADDRESS_HELP} Repeatable.")]
Regrid = Annotated[bool, typer.Option("--regrid", help="Requantize tensors whose blocks do not line up.")]
Delta = Annotated[bool, typer.Option("--delta", help="After the first version, send only what changed.")]
AcceptConfig = Annotated[
    list[str] | None, typer.Option(help="A key in which the engine's config may differ. Repeatable.")
]
LeaveOut = Annotated[list[str] | None, typer.Option(help="A tensor or glob not to send. Repeatable.")]


def network(insecure: bool) -> Network:
    """The network settings from the environment. `--insecure` can only loosen them."""
    return Network(insecure=True) if insecure else Network()


def engine_at(address: str, network: Network, link: Link | None = None, api_key: str | None = None) -> Engine:
    """The server or the plain receiver at `address`."""
    if address.startswith(("http://", "https://")):
        return Server(address, api_key=api_key, link=link)
    if not address.startswith(("tcp://", "ipc://")):
        raise InputError(f"{address!r} is not an address: write tcp://HOST:PORT, ipc://PATH or http://HOST:PORT")
    network.check(address)
    return Remote(address, link=link)


def tell(line: str) -> None:
    """Say something beside the command's output."""
    print(f"fp8sync: {line}", file=sys.stderr, flush=True)


def print_json(value: object, indent: int | None = None) -> None:
    print(json.dumps(value, indent=indent), flush=True)


def engine_config(
    model: str, format: str | None, only: str | None, ignore: list[str] | None, engine: Engines
) -> dict[str, Any]:
    """The `quantization_config` for that engine, as it is installed. It also tells how much that quantizes."""
    choice = Choice.of(format, only)
    is_old = SPELLS_AS_OLD_VLLM if engine is Engines.SGLANG else OLD_VLLM.is_installed()
    config, coverage = config_and_coverage(model, ignore or [], choice, for_old_vllm=is_old)
    tell(coverage)
    return config


def print_report(what: object, report: SyncReport, as_json: bool) -> None:
    if not as_json:
        return print(f"{what}: {report}", flush=True)
    fields = {key: getattr(report, key) for key in ("version", "bytes_sent", "seconds")}
    step = {} if report.step is None else {"step": report.step}
    print_json(fields | {"converted": len(report.converted), "failed": report.failed} | step)


def size(count: float) -> str:
    return f"{count / 1e9:,.2f} GB" if count >= 1e9 else f"{count / 1e6:,.2f} MB"


def progress_lines(label: str, *, in_bytes: bool = True) -> Callable[[int, int], None]:
    """A `progress(done, total)` for a log. Each piece of work starts with a `done` of 0."""
    said_at = 0.0

    def progress(done: int, total: int) -> None:
        nonlocal said_at
        if done and time.monotonic() - said_at < _LINE_SECONDS:
            return
        said_at = time.monotonic()
        if done:
            tell(f"{label}: {size(done)} of {size(total)}" if in_bytes else f"{label}: {done / total:.0%}")

    return progress


@contextlib.contextmanager
def progress_bar(label: str, *, in_bytes: bool = True, logs: bool = False) -> Iterator[Callable[[int, int], None]]:
    """Give a `progress(done, total)` that draws on standard error, if that is a terminal, while work is left.

    With `logs`, long work prints a line now and then where there is no terminal.
    """
    console = Console(stderr=True)
    if logs and not console.is_terminal:
        yield progress_lines(label, in_bytes=in_bytes)
        return
    rates = (DownloadColumn(), TransferSpeedColumn()) if in_bytes else ()
    columns = TextColumn(label, markup=False), BarColumn(), *rates, TimeRemainingColumn()
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(label, visible=False)
        yield lambda done, total: bar.update(task, completed=done, total=total, visible=done < total)
