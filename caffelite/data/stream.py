"""An endless stream of records, a place in it, and the thread that reads ahead.

Records are numbered from 0 and the numbers run on across epochs. Every random choice is a function of the seed and
such a number, so a `Cursor` is all that a resume needs, and ranks that share a stream agree without talking.
"""

from __future__ import annotations

import os
import weakref
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple, Protocol, cast

import numpy as np

from caffelite.blob import Array, Shape

# Small batches travel in groups, since waking a thread costs more than reading one.
GROUP_BYTES = 2**20
GROUP_BATCHES = 32
# The cycle collector may drop a reader from code that holds a lock which its thread needs, so that wait has an end.
STOP_SECONDS = 5


class Cursor(NamedTuple):
    """The place of the next batch, and this rank's share of it."""

    seed: int
    batch_size: int
    position: int = 0  # how many records all ranks together have taken
    key: bytes | None = None  # of the last of them, in a database
    rank: int = 0
    ranks: int = 1

    @property
    def span(self) -> int:
        """How many records all ranks together take for one batch."""
        return self.batch_size * self.ranks

    def numbers(self) -> Array:
        return np.arange(self.position + self.rank, self.position + self.span, self.ranks)

    def draws(self) -> Array:
        """63 random bits for each record of the batch."""
        bits = np.random.PCG64(self.seed).advance(self.position).random_raw(self.span)
        return (bits[self.rank :: self.ranks] >> np.uint64(1)).astype(np.int64)

    def advanced(self, key: bytes | None = None) -> Cursor:
        return Cursor(self.seed, self.batch_size, self.position + self.span, key, self.rank, self.ranks)

    def generator(self, *purpose: int) -> np.random.Generator:
        """A random stream that is independent of `draws`, and of those for other purposes."""
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=purpose))


class Batch(NamedTuple):
    arrays: tuple[Array, ...]  # one for each top
    next: Cursor
    draws: Array | None = None  # those that chose its crops and mirrors


class Source(Protocol):
    def shapes(self) -> list[Shape]:
        """The shape of one record's part of each top."""

    def batches(self, cursor: Cursor) -> Iterator[Batch]:
        """Endless batches. Several such iterators may run at once, so each keeps its state to itself."""


Group = deque[Batch | Exception]


class Prefetcher:
    """Runs an iterator of batches on a thread, up to `depth` groups ahead, and lets go of it as soon as it is dropped.

    An error arrives in its batch's turn, and ends the stream.
    """

    def __init__(self, batches: Iterator[Batch], depth: int) -> None:
        self.pid = os.getpid()
        self._lent = [batches]  # the thread reaches the iterator only through this list, so emptying it takes it back
        self._thread = ThreadPoolExecutor(1, "caffelite-prefetch")
        self._groups = deque(self._thread.submit(_read_group, self._lent) for _ in range(1 + depth))
        weakref.finalize(self, _stop, self._thread, self._lent, self._groups, self.pid)

    def take(self) -> Batch:
        if not self._groups[0].result():
            self._groups.popleft()
            self._groups.append(self._thread.submit(_read_group, self._lent))
        group = self._groups[0].result()
        if isinstance(group[0], Exception):
            raise cast(Exception, group.popleft())  # a variable that held it would form a cycle with its traceback
        return cast(Batch, group.popleft())


def _read_group(lent: list[Iterator[Batch]]) -> Group:
    group: Group = deque()
    size = 0
    try:
        while lent and size < GROUP_BYTES and len(group) < GROUP_BATCHES:
            group.append(batch := next(lent[0]))
            size += sum(array.nbytes for array in batch.arrays)
    except Exception as error:
        group.append(error)
    return group


def _stop(thread: ThreadPoolExecutor, lent: list[Iterator[Batch]], groups: deque[Future[Group]], pid: int) -> None:
    lent.clear()
    if os.getpid() == pid:  # a forked child has no such thread, and may have inherited its locks held
        thread.shutdown(wait=False)
        for group in wait(groups, STOP_SECONDS).done:
            group.result().clear()  # an error's traceback holds both the source and the group itself
