"""Drawing benchmark results and comparisons of formats. Needs matplotlib."""

import math
from collections.abc import Mapping
from pathlib import Path

from fp8sync.adapters.compare import Comparison
from fp8sync.bridge import InputError

_OURS = "#1a7f5a"
_OTHERS = "#9aa3ad"
_GRID = "#e6e9ec"


def require_drawable(path: Path) -> None:
    """Raise if `draw` could not write `path`. Call it before the measuring, so that none is lost."""
    try:
        from matplotlib.backends.backend_agg import FigureCanvasAgg
    except ImportError:
        raise InputError("drawing needs matplotlib: install fp8sync's `plot` extra") from None
    file_type = path.suffix.removeprefix(".").lower()
    if file_type not in FigureCanvasAgg.get_supported_filetypes() or not path.parent.is_dir():
        raise InputError(f"cannot draw {path}: name a .png, .svg or .pdf file in a folder that exists")


def draw(panels: Mapping[str, Mapping[str, float]], path: Path) -> None:
    """A bar chart for each title, of seconds by route. The scale is logarithmic: routes differ a thousandfold."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import NullLocator

    routes = list(dict.fromkeys(route for panel in panels.values() for route in panel))
    figure = Figure(figsize=(3 + 4.3 * len(panels), 1.1 + 0.34 * len(routes)), layout="constrained")
    row = figure.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)[0]
    all_times = [time * 1e3 for seconds in panels.values() for time in seconds.values()]
    start = 10 ** math.floor(math.log10(min(all_times) / 2))  # the shortest bar still has a length
    end = start * (max(all_times) / start) ** 1.25  # leaves room for the labels
    for axes, (title, seconds) in zip(row, panels.items(), strict=True):
        places = [routes.index(route) for route in seconds]
        times = [time * 1e3 for time in seconds.values()]
        colours = [_OURS if route.startswith(("fp8sync", "direct")) else _OTHERS for route in seconds]
        bars = axes.barh(places, [time - start for time in times], left=start, color=colours)
        axes.bar_label(bars, [f"{time:,.1f}" if time < 100 else f"{time:,.0f}" for time in times], padding=3)
        axes.set(title=title, xlabel="median ms per sync (log scale)", xscale="log", xlim=(start, end))
        axes.set_yticks(range(len(routes)), routes)
        axes.set_ylim(len(routes) - 0.5, -0.5)  # puts the first route on top
        axes.xaxis.set_major_formatter("{x:,g}")
        axes.xaxis.set_minor_locator(NullLocator())
        axes.grid(axis="x", color=_GRID)
        axes.set_axisbelow(True)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def draw_comparison(found: Comparison, path: Path) -> None:
    """Each format's KL against its size, and beside that the errors of its weights."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.2), layout="constrained")
    trade, errors = figure.subplots(1, 2)
    for name, cost in found.formats.items():
        sizes = [cost.bytes / 1e6, cost.bytes_with_ignore / 1e6]
        (line,) = trade.plot(sizes, [cost.kl, cost.kl_with_ignore], "o:", markerfacecolor="white")
        trade.plot(sizes[0], cost.kl, "o", color=line.get_color(), label=name)
        errors.plot(sorted(100 * error for error in cost.layers.values()), color=line.get_color())
    trade.set(title="Hollow: with the advised --ignore", xlabel="size (MB)", ylabel="KL (nats a token, weights only)")
    trade.set_yscale("symlog", linthresh=1e-3)
    trade.legend(frameon=False)
    errors.set(title="Each quantized weight", xlabel="weights, by their error", ylabel="relative error (%)")
    errors.set_ylim(bottom=0)
    for axes in (trade, errors):
        axes.grid(color=_GRID)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
