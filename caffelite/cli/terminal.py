"""What a long run shows on a terminal, in place of Caffe's log lines."""

from __future__ import annotations

import logging
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from time import perf_counter
from typing import TYPE_CHECKING

from caffelite.reports.curves import ACCURACY_NAME
from caffelite.support.escaping import printable
from caffelite.support.log import log, stderr_handler

if TYPE_CHECKING:
    from caffelite.solvers import Solver

NOTICES = (
    "Compiling",
    "Restoring",
    "Finetuning",
    "Snapshotting to",
    "Optimization stopped",
    "    [",
)  # the last is debug_info
REFRESH_SECONDS = 0.2


def say(text: str) -> None:
    with suppress(OSError):  # training outlives a terminal that was closed
        print(printable(text), file=sys.stderr, flush=True)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno > logging.INFO:
            say(f"{record.levelname.lower()}: {record.getMessage()}")
        elif str(record.msg).startswith(NOTICES):
            say(record.getMessage())


@contextmanager
def notices_only() -> Iterator[None]:
    """On a terminal, show warnings and the few lines that a person waits for, as plain text."""
    if not sys.stderr.isatty():
        yield
        return
    notices = _Notices(stderr_handler.level)
    log.removeHandler(stderr_handler)
    log.addHandler(notices)
    try:
        yield
    finally:
        log.removeHandler(notices)
        log.addHandler(stderr_handler)


class TrainingDisplay:
    """Keeps a progress bar in step with a solver, and prints each test above it."""

    def __init__(self, solver: Solver, advance: Callable[..., None]) -> None:
        self.solver, self.advance = solver, advance
        self.shown, self.shown_at = solver.iter, perf_counter()
        self.accuracy: float | None = None
        solver.after_iteration.append(self._refresh)
        solver.after_test.append(self._print_test)

    def _refresh(self) -> None:
        solver, now = self.solver, perf_counter()
        if now - self.shown_at < REFRESH_SECONDS:
            return
        done = solver.iter - self.shown
        batch = next((blob.shape[0] for blob in solver.net.blobs.values() if blob.shape), 1)
        speed = done * batch * solver.param.iter_size / (now - self.shown_at)
        accuracy = "" if self.accuracy is None else f" accuracy {self.accuracy:.3f}"
        self.advance(done, f"loss {solver.smoothed_loss:#.3g}{accuracy} {speed:.{int(speed < 10)}f} images/s")
        self.shown, self.shown_at = solver.iter, now

    def _print_test(self) -> None:
        tests = self.solver.test_scores
        accuracies = (values for scores in tests for name, values in scores.items() if ACCURACY_NAME.search(name))
        self.accuracy = next((float(values[0]) for values in accuracies if values.size == 1), None)
        for index, scores in enumerate(tests):
            means = (f"{name} = {values.mean() if values.size else math.nan:.4g}" for name, values in scores.items())
            say(f"Iteration {self.solver.iter}, test{f' #{index}' if tests[1:] else ''}: {', '.join(means)}")
