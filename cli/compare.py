"""`fp8sync compare`: what each format costs a model."""

import codecs
import statistics
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from rich.console import Console
from rich.table import Table

from fp8sync.adapters.compare import Comparison, compare_formats
from fp8sync.adapters.compare.text import TEXT
from fp8sync.adapters.models.choice import NAMES
from fp8sync.bridge import InputError
from fp8sync.cli import chart, common


def compare(
    model: Annotated[str, typer.Argument(help="A checkpoint's folder, or a hub id.", metavar="MODEL")],
    format: Annotated[
        list[str] | None, typer.Option(help=f"One of {', '.join(NAMES)}. Repeatable; default all.")
    ] = None,
    only: common.Only = None,
    ignore: common.Ignore = None,
    text: Annotated[Path | None, typer.Option(help="A text like your prompts and answers, to take the KL on.")] = None,
    tokenizer: Annotated[Path | None, typer.Option(help="A folder with the tokenizer, if not MODEL.")] = None,
    device: Annotated[str | None, typer.Option(help="Where to compute. By default the GPU, if there is one.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Also draw the result, into a .png, .svg or .pdf file.")] = None,
    as_json: common.AsJson = False,
) -> None:
    """Measure each format's size and error on a model, and find the layers to keep unquantized."""
    if plot:
        chart.require_drawable(plot)
    words = _read(text) if text else TEXT
    with common.progress_bar("comparing", in_bytes=False, logs=True) as progress:
        found = compare_formats(
            model,
            format or NAMES,
            only=only,
            ignore=ignore or [],
            text=words,
            tokenizer=tokenizer,
            device=device,
            progress=progress,
        )
    if as_json:
        common.print_json(msgspec.to_builtins(found))
    else:
        _print(found)
    if plot:
        chart.draw_comparison(found, plot)


def _read(path: Path) -> str:
    """The same text from any editor: with or without a byte order mark, and with any line ends."""
    try:
        is_wide = path.read_bytes().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = path.read_text("utf-16" if is_wide else "utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"{path} is not text in UTF-8: save it so") from None
    if "\0" in text:
        raise InputError(f"{path} is not text in UTF-8: save it so")
    return text


def _print(found: Comparison) -> None:
    table = Table("Format", "Quantized", "Size", "Median error", "KL", "With --ignore: size", "KL", box=None)
    for name, cost in found.formats.items():
        error = statistics.median(cost.layers.values() or [0.0])
        advised = (common.size(cost.bytes_with_ignore), f"{cost.kl_with_ignore:.4f}") if cost.ignore else ()
        table.add_row(
            name, f"{cost.quantized_share:.0%}", common.size(cost.bytes), f"{error:.1%}", f"{cost.kl:.4f}", *advised
        )
    Console(width=120).print(table)
    print(f"\nThe KL is from the model as it is, in nats a token, on {found.tokens:,} tokens.")
    print("Activations are not modelled. A kernel that quantizes them, as those for FP8 do, adds an error of its own.")
    for name, cost in found.formats.items():
        if cost.ignore:
            print(f"\n{name} gains most from:", *(f"--ignore {module}" for module in cost.ignore))
    for name, reason in found.refused.items():
        print(f"\n{name}: {reason}")
