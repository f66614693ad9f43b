"""Pictures of training logs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from caffelite.blob import Array
from caffelite.errors import require
from caffelite.formats.text import PathLike
from caffelite.reports.curves import ACCURACY, LOSS, OTHER, RATE, Curve, Key, read_curves
from caffelite.reports.style import COLOURS, figure, plain_log_ticks
from caffelite.support.escaping import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

WIDTH, LEGEND_ROW = 9.0, 0.19  # inches
HEIGHTS = {LOSS: 2.9, ACCURACY: 2.4, OTHER: 2.4, RATE: 1.5}
MARKERS = "osD^vP"
MOST_MARKERS = 40
SMOOTH_POINTS = 50  # a longer training curve is drawn faintly, under its running mean
LOG_RANGE = 30  # values that span a larger factor get a logarithmic axis


def _running_mean(values: Array, reach: int) -> Array:
    """The mean of each value and up to `reach` on either side. It reaches less far at the steep start."""
    index = np.arange(len(values))
    reaches = np.minimum(reach, index)
    start, stop = index - reaches, np.minimum(index + reaches + 1, len(values))
    sums = np.concatenate([[0], np.cumsum(values)])
    return (sums[stop] - sums[start]) / (stop - start)


def _draw_curve(axes: Axes, key: Key, curve: Curve, colour: str, variant: int) -> tuple[Any, str]:
    """Draws one curve, and gives its line and a word on how it ends."""
    finite = np.isfinite(curve.values)
    x, y = np.array(curve.iterations)[finite], np.array(curve.values)[finite]
    style: dict[str, Any] = {"marker": "." if len(x) == 1 else ""}
    if key.quantity == RATE:
        style["drawstyle"] = "steps-post"
    elif key.net != "train":
        style |= {"marker": MARKERS[variant % len(MARKERS)], "markevery": len(x) // MOST_MARKERS + 1}
        if variant:
            style |= {"linestyle": "--", "markerfacecolor": "white"}
    else:
        style |= {"linewidth": 1.1, "linestyle": ("-", "--", ":", "-.")[variant % 4]}
        if len(x) > SMOOTH_POINTS:
            axes.plot(x, y, color=colour, alpha=0.2, linewidth=0.7)
            y = _running_mean(y, len(x) // SMOOTH_POINTS)
    (line,) = axes.plot(x, y, color=colour, **style)
    if finite[-1]:
        return line, f"{curve.values[-1]:.4g}"
    diverged = curve.iterations[np.flatnonzero(finite)[-1] + 1 if finite.any() else 0]
    axes.axvline(diverged, color=colour, linestyle=":", linewidth=1)
    return line, f"{curve.values[-1]} from {diverged:,}"


def _draw_panel(axes: Axes, quantity: str, runs: Mapping[str, Mapping[Key, Curve]]) -> None:
    """Colour tells runs apart, or the nets of a single run. Test curves have markers."""
    lines, labels, values = [], [], []
    for run_index, (run, curves) in enumerate(runs.items()):
        nets = sorted({"train"} | {key.net for key in curves}, key=lambda net: (net != "train", net))
        keys = sorted((key for key in curves if key.quantity == quantity), key=lambda key: nets.index(key.net))
        for key in keys:
            colour = COLOURS[(run_index if len(runs) > 1 else nets.index(key.net)) % len(COLOURS)]
            alike = [other for other in keys if (other.net == "train") == (key.net == "train")]
            line, ending = _draw_curve(axes, key, curves[key], colour, alike.index(key))
            words = (run if len(runs) > 1 else "", "" if quantity == RATE else key.net, key.output)
            lines.append(line)
            labels.append(printable(f"{' '.join(filter(None, words)) or 'last'}: {ending}"))
            values += curves[key].values
    shown = np.array(values)[np.isfinite(values)]
    if quantity in (LOSS, RATE) and shown.size and 0 < shown.min() < shown.max() / LOG_RANGE:
        axes.set_yscale("log")
        plain_log_ticks(axes.yaxis)
    axes.set_title(quantity)
    axes.legend(lines, labels, loc="upper left", bbox_to_anchor=(1.01, 1), borderaxespad=0)


def _short_names(paths: Sequence[Path]) -> list[str]:
    """The fewest last parts of the paths that tell them apart."""
    parts = [path.absolute().parts for path in paths]
    depth = 1
    while len({each[-depth:] for each in parts}) < len(set(parts)):
        depth += 1
    return [Path(*each[-depth:]).as_posix() for each in parts]


def plot_logs(logs: Sequence[PathLike], output: PathLike, title: str | None = None) -> None:
    """Save the loss, accuracy and learning rate of training logs as one picture. Legends give each last value."""
    require(logs, "there is no log to plot")
    paths = [Path(log) for log in logs]
    runs = {name: read_curves(path) for name, path in zip(_short_names(paths), paths)}
    plotted = [key.quantity for curves in runs.values() for key in curves]
    heights = {
        quantity: max(height, LEGEND_ROW * (plotted.count(quantity) + 2))
        for quantity, height in HEIGHTS.items()
        if quantity in plotted
    }
    with figure(output, WIDTH, sum(heights.values()) + 0.6) as drawing:
        panels = drawing.subplots(len(heights), sharex=True, squeeze=False, height_ratios=list(heights.values()))[:, 0]
        for axes, quantity in zip(panels, heights):
            _draw_panel(axes, quantity, runs)
        panels[-1].set_xlabel("Iteration")
        panels[-1].locator_params(axis="x", integer=True, nbins=7)
        panels[-1].xaxis.set_major_formatter("{x:,.0f}")
        if title or len(runs) == 1:
            drawing.suptitle(printable(title or next(iter(runs))), x=0.01, horizontalalignment="left", fontsize=13)
