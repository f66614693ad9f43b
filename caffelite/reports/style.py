"""The look that all of the project's figures share."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from caffelite.errors import import_extra, require
from caffelite.formats.atomic import atomic_path
from caffelite.formats.text import PathLike

if TYPE_CHECKING:
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
INK, MUTED, GRID = "#1F2933", "#616E7C", "#E4E7EB"
FORMATS = ("png", "svg", "pdf", "jpg", "jpeg")

STYLE: dict[str, Any] = {
    "axes.axisbelow": True,
    "axes.edgecolor": MUTED,
    "axes.grid": True,
    "axes.labelcolor": MUTED,
    "axes.prop_cycle": f"cycler(color={list(COLOURS)})".replace("#", ""),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "axes.titleweight": "bold",
    "figure.constrained_layout.use": True,
    "font.size": 9,
    "grid.color": GRID,
    "legend.frameon": False,
    "lines.linewidth": 1.6,
    "lines.markersize": 4,
    "savefig.dpi": 150,
    "svg.hashsalt": "caffelite",  # the same figure gives the same element ids
    "text.color": INK,
    "text.parse_math": False,  # a $ in a layer's or a file's name stays a $
    "xtick.color": MUTED,
    "ytick.color": MUTED,
}


@contextmanager
def figure(path: PathLike, width: float, height: float) -> Iterator[Figure]:
    """A figure of this size in inches, saved to `path` after the block. It needs neither a display nor pyplot."""
    kind = Path(path).suffix[1:].lower()
    require(kind in FORMATS, f"{path}: the name must end in one of .{', .'.join(FORMATS)}")
    style = import_extra("matplotlib.style", "plot", "Drawing a figure")
    from matplotlib.figure import Figure

    with style.context(STYLE, after_reset=True):
        drawing = Figure(figsize=(width, height))
        yield drawing
        with atomic_path(path) as temporary:
            drawing.savefig(temporary, format=kind)


def plain_log_ticks(axis: Axis) -> None:
    """Label a logarithmic axis in plain numbers. Matplotlib's own labels need mathtext, which the style turns off."""
    from matplotlib.ticker import LogLocator

    low, high = axis.get_view_interval()
    if high < 500 * low:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter("")
