"""Charts, shaded tables and galleries as HTML, for reports that must neither need Matplotlib nor wait for it."""

from __future__ import annotations

import base64
import math
from collections.abc import Iterable, Mapping, Sequence
from html import escape

import numpy as np

from caffelite.blob import Array
from caffelite.reports.style import COLOURS, GRID, INK, MUTED

WIDTH, HEIGHT = 480, 270
LEFT, RIGHT, TOP, BOTTOM = 44, 460, 38, 228  # the edges of a chart's plot
MOST_TICKS, MOST_MARKERS = 6, 40


def _ticks(low: float, high: float, least_step: float = 0) -> Array:
    """Round numbers at equal steps, which enclose the range."""
    rough = max((high - low or abs(high) / 10 or 1) / (MOST_TICKS - 1), least_step)
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    last = math.ceil(high / step)
    return step * np.arange(min(math.floor(low / step), last - 1), last + 1)


def _text(x: float, y: float, text: str, anchor: str = "middle", style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" style="{style}">{escape(text)}</text>'


def line_chart(title: str, unit: str, curves: Mapping[str, Sequence[float]], marked: int, first_colour: int = 0) -> str:
    """Curves of finite values over the numbers from 1, with a dotted line at the number `marked`."""
    values = np.array(list(curves.values()))
    count, ticks = values.shape[1], _ticks(values.min(), values.max())
    xs = np.linspace(LEFT + 10, RIGHT, count)
    parts = [_text(0, 16, title, "start", f"font-size:15px;font-weight:bold;fill:{INK}")]
    for tick, y in zip(ticks, np.linspace(BOTTOM, TOP, len(ticks))):
        parts += [f'<path d="M{LEFT} {y:.1f}H{RIGHT}" stroke="{GRID}"/>', _text(LEFT - 6, y + 4, f"{tick:g}", "end")]
    parts += [_text(xs[int(n) - 1], BOTTOM + 18, f"{n:g}") for n in _ticks(1, count, 1) if 1 <= n <= count]
    parts.append(_text((LEFT + RIGHT) / 2, HEIGHT - 6, unit))
    parts.append(f'<path d="M{xs[marked - 1]:.1f} {TOP}V{BOTTOM}" stroke="{MUTED}" stroke-dasharray="2 3"/>')
    for index, (name, curve) in enumerate(zip(curves, values)):
        colour = COLOURS[(first_colour + index) % len(COLOURS)]
        points = list(zip(xs.round(1), np.interp(curve, ticks[[0, -1]], (BOTTOM, TOP)).round(1)))
        path = " ".join(f"{x},{y}" for x, y in points)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts += [f'<circle cx="{x}" cy="{y}" r="2.5" fill="{colour}"/>' for x, y in points if count <= MOST_MARKERS]
        parts.append(_text(RIGHT - 85 * (len(curves) - 1 - index), 16, f"● {name}", "end", f"fill:{colour}"))
    return f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>'


def shaded_matrix(names: Sequence[str], counts: Array, totals: Array) -> str:
    """A square table. Each count is shaded by its share of its row's total, in another colour on the diagonal."""
    head = "".join(f"<th><span>{escape(name)}</span>" for name in names)
    lines = [f'<table class="matrix"><thead><tr><th>{head}<tbody>']
    for row, (name, total) in enumerate(zip(names, totals)):
        lines.append(f"<tr><th>{escape(name)}")
        for column, count in enumerate(counts[row]):
            depth = math.sqrt(count / max(total, 1))  # the root keeps rare mistakes visible
            shade = f"{COLOURS[row != column]}{round(255 * depth):02x}" if count else f"{GRID}60"
            lines.append(f'<td style="background:{shade}{";color:#fff" * (depth > 0.75)}">{count or ""}')
    return "".join([*lines, "</table>"])


def gallery(pictures: Iterable[tuple[bytes, str, str, str]]) -> str:
    """Each picture is a JPEG, a bold line, a plain one and a small one."""
    cards = (
        f'<div><img alt="{escape(small)}" src="data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}">'
        f"<b>{escape(bold)}</b><br>{escape(plain)}<br><small>{escape(small)}</small></div>"
        for jpeg, bold, plain, small in pictures
    )
    return f'<div class="gallery">{"".join(cards)}</div>'
