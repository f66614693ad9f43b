"""Progress bars, which show on a terminal and leave logs and pipes clean."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from typing import TypeVar

from caffelite.support.escaping import printable

Item = TypeVar("Item")


@contextmanager
def progress_bar(description: str, total: int | None, start: int = 0) -> Iterator[Callable[..., None]]:
    """Gives `advance(steps=1, note=None)`. The note, such as the latest loss, stands after the bar."""
    if not sys.stderr.isatty():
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
        redirect_stdout=sys.stdout.isatty(),  # results that go to a file or a pipe must still arrive there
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
