"""Progress bars, which show on a terminal or in a notebook, and leave logs and pipes clean."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from caffelite.support.escaping import printable
from caffelite.support.log import stderr_handler
from caffelite.support.notebook import Frame, NotebookBar, notebook_shell

Item = TypeVar("Item")

_is_inside_bar = ContextVar("is_inside_bar", default=False)


def has_room_in_notebook() -> bool:
    """Whether this is a notebook that has asked for neither the whole log nor silence, and shows no bar already."""
    wants_bars = stderr_handler.is_brief or logging.INFO < stderr_handler.level < logging.CRITICAL
    return wants_bars and notebook_shell() is not None and not _is_inside_bar.get()


@contextmanager
def _notebook_bar(description: str, total: int | None, start: int) -> Iterator[Callable[..., None]]:
    bar, frame = NotebookBar(), Frame(description, start, total, [""])

    def advance(steps: int = 1, note: str | None = None) -> None:
        nonlocal frame
        frame = frame._replace(done=frame.done + steps, notes=frame.notes if note is None else [note])
        bar.refresh(lambda: frame)

    _is_inside_bar.set(True)
    try:
        advance(0)
        yield advance
    finally:
        _is_inside_bar.set(False)
        bar.erase()


@contextmanager
def progress_bar(description: str, total: int | None, start: int = 0) -> Iterator[Callable[..., None]]:
    """Gives `advance(steps=1, note=None)`. The note, such as the latest loss, stands after the bar."""
    if has_room_in_notebook():
        with _notebook_bar(description, total, start) as advance_in_notebook:
            yield advance_in_notebook
        return
    if not (sys.stderr and sys.stderr.isatty()):  # a program with no console has no streams
        yield lambda steps=1, note=None: None
        return

    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.fields[note]}", markup=False),
        console=Console(stderr=True, soft_wrap=True, markup=False, highlight=False, emoji=False),
        redirect_stdout=bool(sys.stdout and sys.stdout.isatty()),  # results must still reach a file or a pipe
        refresh_per_second=4,
        transient=True,
    )
    task = bar.add_task(printable(description, keep=""), total=total, completed=start, note="")

    def advance(steps: int = 1, note: str | None = None) -> None:
        if note is not None:
            bar.update(task, note=printable(note, keep=""))
        bar.advance(task, steps)

    with bar:
        yield advance


def track(iterable: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    """Yield the items, and count each on a bar once the caller is done with it."""
    if total is None and isinstance(iterable, Sized):
        total = len(iterable)
    with progress_bar(description, total) as advance:
        for item in iterable:
            yield item
            advance()
