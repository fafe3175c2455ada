"""`fp8sync bench`: what sending quantized weights as they are saves, against a round trip through BF16."""

import itertools
import os
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import torch
import typer
from rich.console import Console
from rich.table import Table

from fp8sync.adapters.models.choice import Choice
from fp8sync.adapters.models.shapes import SHAPES
from fp8sync.bridge import Bridge, InputError, Options, Remote, Source, kernels
from fp8sync.bridge.formats import FP8
from fp8sync.cli import chart, common
from fp8sync.cli.bench_model import BenchModel, BenchSource, Bf16Trainer
from fp8sync.cli.child import child

_AT_SOURCE = "quantized at source"
_ROUND_TRIP = "BF16 round trip"


def bench(
    shape: Annotated[str, typer.Option(help=f"One of {', '.join(SHAPES)}.")] = "small-dense",
    device: Annotated[str | None, typer.Option(help="cpu or cuda. By default the GPU, if there is one.")] = None,
    link: Annotated[str | None, typer.Option(help="tcp, shm or cuda_ipc. By default tcp on the CPU.")] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Timed syncs, after one that is not.")] = 5,
    verify: Annotated[bool, typer.Option(help="Digest both sides, on every route.")] = True,
    plot: Annotated[Path | None, typer.Option(help="Also draw the comparison into this image file.")] = None,
    as_json: common.AsJson = False,
    format: common.FormatName = None,
    only: common.Only = None,
) -> None:
    """Time a direct sync against the BF16 round trip and a plain copy, between two processes.

    With --format, also time a sync that quantizes BF16 weights at the source.
    """
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device not in ("cpu", "cuda") or (device == "cuda" and not torch.cuda.is_available()):
        raise InputError(f"there is no device {device!r} here")
    options: dict[str, Any] = {"link": link, "verify": verify, "timeout": 600.0}
    Options(**options)  # refuses a bad link before the model is built
    choice = Choice.of(format, only)
    if choice.is_unquantized:
        raise InputError("bench compares a quantized format with BF16: choose one that is quantized")
    if plot:
        chart.require_drawable(plot)
    with common.progress_bar("measuring", in_bytes=False) as progress:
        progress(0, 1)
        result = _measure(shape, choice, torch.device(device), repeats, options, progress)
    if as_json:
        common.print_json(result)
    else:
        _show(result)
    if plot:
        routes = {
            "copy floor": "floor",
            f"direct {_label(result)}": "fp8",
            _AT_SOURCE: "at_source",
            _ROUND_TRIP: "bf16",
        }
        seconds = {label: result[f"{key}_seconds"] for label, key in routes.items() if f"{key}_seconds" in result}
        chart.draw({f"{shape} over {result['link']}, {result['hardware']}": seconds}, plot)


def _measure(
    shape: str,
    choice: Choice,
    device: torch.device,
    repeats: int,
    options: dict[str, Any],
    progress: Callable[[int, int], None],
) -> dict[str, Any]:
    """Time each route into a child process. Returns the fields that `--json` prints."""
    model = BenchModel(shape, device, pow2=True, copies=2, choice=choice)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{os.cpu_count()} CPU cores"
    format = (choice.format or FP8).scheme.name
    only = "experts" if choice.only_experts else None
    result: dict[str, Any] = {"shape": shape, "format": format, "only": only, "hardware": hardware}
    result |= {"repeats": repeats, "verify": options["verify"]}
    syncs = repeats + 1  # the first one also connects, and is not timed
    done = itertools.count(1)

    def time_route(route: str, source: Source, address: str) -> None:
        with Bridge(source, [Remote(address)], **options) as bridge:
            reports = []
            for _ in range(syncs):
                reports.append(bridge.sync())
                progress(next(done), (3 if choice.format else 2) * syncs)
        first, *timed = reports
        result[f"{route}_seconds"] = median(report.seconds for report in timed)
        result[f"{route}_transfer_seconds"] = median(report.phases["copy"] for report in timed)
        result[f"{route}_bytes"] = first.bytes_sent
        result["link"] = first.engines[0].links[0]

    with child("fp8sync.cli.bench_model", shape, device.type, format, only or "") as ask:
        model.randomize()
        takes_quantized, takes_bf16 = ask("addresses")
        time_route("bf16", BenchSource(model, round_trip=True), takes_bf16)
        dequantizing = median(model.seconds[-repeats:])
        quantizing = median(ask("seconds")[-repeats:])
        result["bf16_conversion_seconds"] = dequantizing + quantizing
        ask("keep")
        time_route("fp8", BenchSource(model, round_trip=False), takes_quantized)
        result["values_changed"], result["values"] = ask("changes")
        if choice.format:
            time_route("at_source", Bf16Trainer(model), takes_quantized)
    return result | {"floor_seconds": floor_seconds(model.buffers[0], model.buffers[1], repeats)}


def floor_seconds(source: torch.Tensor, target: torch.Tensor, repeats: int) -> float:
    """The median time of one contiguous copy of the bytes of `source`, which no sync can beat."""
    times = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        target[: len(source)].copy_(source)
        kernels.synchronize(source.device)
        times.append(time.perf_counter() - began)
    return median(times[1:])


def _label(result: dict[str, Any]) -> str:
    return "FP8" if result["format"] == FP8.scheme.name else result["format"]


def _show(result: dict[str, Any]) -> None:
    def ms(key: str) -> str:
        return f"{result[key + '_seconds'] * 1e3:,.1f}"

    table = Table("", box=None)
    for heading in ("total ms", "convert ms", "transfer ms", "bytes", "values changed"):
        table.add_column(heading, justify="right")
    fp8 = common.size(result["fp8_bytes"])
    bf16 = common.size(result["bf16_bytes"])
    changed = f"{result['values_changed'] / result['values']:.1%}"
    table.add_row(f"direct {_label(result)}", ms("fp8"), "0.0", ms("fp8_transfer"), fp8, "0")
    if "at_source_seconds" in result:  # its quantizing and its transfer take turns, and are not timed apart
        table.add_row(_AT_SOURCE, ms("at_source"), "", "", common.size(result["at_source_bytes"]), "")
    table.add_row(_ROUND_TRIP, ms("bf16"), ms("bf16_conversion"), ms("bf16_transfer"), bf16, changed)
    table.add_row("copy floor", ms("floor"), "", ms("floor"), fp8, "")
    print(f"{result['shape']} over {result['link']} on {result['hardware']}, median of {result['repeats']}")
    Console(width=100).print(table)
    print(f"Direct {_label(result)} is {result['bf16_seconds'] / result['fp8_seconds']:.1f} times as fast.", end=" ")
    print("Totals include verification." if result["verify"] else "Verification was off.")
