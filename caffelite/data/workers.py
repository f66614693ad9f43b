"""A few threads for decoding images, which Pillow and NumPy do without the GIL."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import islice
from typing import TypeVar

from caffelite.support import cores

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_THREADS = 8
ITEMS_PER_THREAD = 32  # in one round of `stream`


class Workers:
    """The threads start at the first job that needs them, and end when this object is collected."""

    def __init__(self) -> None:
        self._count = min(cores.share, MAX_THREADS)
        self._pool = ThreadPoolExecutor(self._count, "caffelite-decode")

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """The results in order, or the error of the earliest item that has one."""
        # Threads let go of a job some time after its result is out. Emptying this list frees `function` before that.
        lent = [function]

        def run(start: int) -> list[Result]:
            return [lent[0](item) for item in items[start : start + share]]

        share = max(1, -(-len(items) // self._count))
        others = [self._pool.submit(run, start) for start in range(share, len(items), share)]
        try:
            results = run(0)
            while others:
                results += others.pop(0).result()
            return results
        finally:
            lent.clear()
            wait(others)
            others.clear()  # their errors' tracebacks would form cycles

    def stream(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """`map` for more items than memory holds."""
        remaining = iter(items)
        while some := list(islice(remaining, self._count * ITEMS_PER_THREAD)):
            yield from self.map(function, some)
