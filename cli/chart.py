"""Drawing benchmark results. Needs matplotlib."""

from collections.abc import Mapping
from pathlib import Path

from fp8sync.bridge import InputError

_OURS = "#1a7f5a"
_OTHERS = "#9aa3ad"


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
    """A bar chart for each title, of seconds by route."""
    from matplotlib.figure import Figure

    routes = list(dict.fromkeys(route for panel in panels.values() for route in panel))
    figure = Figure(figsize=(3 + 3.8 * len(panels), 1.1 + 0.34 * len(routes)), layout="constrained")
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (title, seconds) in zip(row, panels.items(), strict=True):
        times = [seconds.get(route, 0) * 1e3 for route in routes]
        colours = [_OURS if route.startswith(("fp8sync", "direct")) else _OTHERS for route in routes]
        bars = axes.barh(routes, times, color=colours)
        axes.bar_label(bars, [f"{time:,.1f}" if time else "" for time in times], padding=3)
        axes.set(title=title, xlabel="median ms per sync")
        axes.set_xlim(0, max(times) * 1.25)  # leaves room for the labels
        axes.set_ylim(len(routes) - 0.5, -0.5)  # puts the first route on top
        axes.locator_params("x", nbins=4)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
