"""Progress bars in a Jupyter notebook. They are plain HTML, so they need no widgets and stay in the saved file."""

from __future__ import annotations

import html
import os
import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

from caffelite.support.escaping import printable

REFRESH_SECONDS = 0.25


def notebook_shell() -> Any:
    """IPython's shell if it serves a notebook, or else None. Spyder's runs scripts, and cannot redraw an output."""
    shell = sys.modules["IPython"].get_ipython() if "ipykernel" in sys.modules else None
    return shell if hasattr(shell, "kernel") and not type(shell).__module__.startswith("spyder") else None


class Frame(NamedTuple):
    """What a bar shows."""

    title: str
    done: int
    total: int | None
    notes: list[str]  # the first stands after the bar, and the others below it

    def formats(self) -> dict[str, str]:
        title, first, *rest = (printable(text, keep="") for text in (self.title, *self.notes))
        count = f"{self.done}/{self.total}" if self.total else str(self.done)
        bar = f'<progress value="{self.done}" max="{self.total}" style="width:14em"></progress>' if self.total else ""
        lines = [f"{html.escape(title)} {bar} {count} &nbsp; {html.escape(first)}", *map(html.escape, rest)]
        # The classes stop MathJax from reading a name with dollar signs as a formula.
        opening = '<div class="tex2jax_ignore mathjax_ignore" style="font-variant-numeric:tabular-nums">'
        plain = "\n".join([f"{title} {count}  {first}".strip(), *rest])
        return {"text/html": f"{opening}{'<br>'.join(lines)}</div>", "text/plain": plain}


class NotebookBar:
    """One output of the running cell, which is drawn again in place."""

    def __init__(self) -> None:
        self._publish = notebook_shell().display_pub.publish
        self._name = os.urandom(8).hex()
        self._drawn_at: float | None = None

    def _show(self, formats: dict[str, str]) -> None:
        self._publish(formats, {}, transient={"display_id": self._name}, update=self._drawn_at is not None)
        self._drawn_at = perf_counter()

    def draw(self, frame: Frame) -> None:
        self._show(frame.formats())

    def refresh(self, frame: Callable[[], Frame]) -> None:
        """Draw, unless that was done a moment ago."""
        if self._drawn_at is None or perf_counter() - self._drawn_at >= REFRESH_SECONDS:
            self.draw(frame())

    def erase(self) -> None:
        if self._drawn_at is not None:
            self._show({"text/html": "", "text/plain": ""})
