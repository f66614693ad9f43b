"""What a solver shows in a notebook in place of its log: one bar for each cell in which it trains."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter

from caffelite.solvers.scores import Scores
from caffelite.support.notebook import Frame, NotebookBar, notebook_shell
from caffelite.support.progress import has_room_in_notebook


def _duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"


class CellDisplay:
    """It is told the figures, and holds no solver, so the notebook keeps none alive. Elsewhere it shows nothing."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._bar: NotebookBar | None = None
        self._is_running = self._knows_end = False
        self._iter = self._first = self._total = 0
        self._loss, self._began, self._seconds = math.nan, 0.0, 0.0
        self._tests: list[str] = []
        self._outcome = ""

    @contextmanager
    def showing(self, iteration: int, end: int, max_iter: int) -> Iterator[None]:
        """A cell that calls `step` again and again has no known end, so its bar runs to `max_iter`."""
        self._knows_end = self._bar is None and end > iteration + 1
        if self._bar is None and has_room_in_notebook():
            self._bar, self._first, self._began = NotebookBar(), iteration, perf_counter()
            notebook_shell().events.register("post_run_cell", self._end_cell)
        self._total, self._is_running = end if self._knows_end else max_iter, True
        self.advance(iteration, ())
        try:
            yield
        finally:
            self._is_running = False
            if self._bar and self._knows_end:
                self._bar.draw(self._frame())

    def advance(self, iteration: int, losses: Sequence[float]) -> None:
        if self._bar:
            self._iter, self._seconds = iteration, perf_counter() - self._began
            self._loss = sum(losses) / len(losses) if losses else self._loss
            self._bar.refresh(self._frame)

    def note_tests(self, iteration: int, tests: Sequence[Scores]) -> None:
        self._tests = [
            f"Test{f' #{index}' if tests[1:] else ''} at {iteration}: "
            + ", ".join(f"{name} {values.mean():.4g}" for name, values in scores.items() if values.size)
            for index, scores in enumerate(tests)
        ]

    def note_outcome(self, text: str) -> None:
        self._outcome = text

    def _end_cell(self, result: object = None) -> None:
        if self._bar and not self._is_running:  # another thread may train on
            self._bar.draw(self._frame())
            self._bar = None
            notebook_shell().events.unregister("post_run_cell", self._end_cell)

    def _frame(self) -> Frame:
        done, parts = self._iter - self._first, [] if math.isnan(self._loss) else [f"loss {self._loss:#.3g}"]
        if done > 0 and self._seconds:
            speed = done / self._seconds
            parts += [f"{speed:.{2 if speed < 10 else 0}f} iter/s", _duration(self._seconds)]
            if self._is_running and self._knows_end:
                parts.append(f"{_duration((self._total - self._iter) / speed)} left")
        notes = [", ".join(parts), *self._tests, *filter(None, [self._outcome])]
        return Frame(self._title, self._iter, self._total if self._iter <= self._total else None, notes)
