"""An endless stream of records, a place in it, and the thread that reads ahead.

Records are numbered from 0 and the numbers run on across epochs. Every random choice is a function of the seed and
such a number, so a `Cursor` is all that a resume needs, and ranks that share a stream agree without talking.
"""

from __future__ import annotations

import os
import weakref
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Protocol

import numpy as np

from caffelite.blob import Array, Shape

# Small batches travel in groups, since waking a thread costs more than reading one.
GROUP_BYTES = 2**20
GROUP_BATCHES = 32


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


class Prefetcher:
    """Runs an iterator of batches on a thread, up to `depth` groups ahead. An error arrives in its batch's turn."""

    def __init__(self, batches: Iterator[Batch], depth: int) -> None:
        self.pid = os.getpid()
        self._batches = batches
        self._thread = ThreadPoolExecutor(1, "caffelite-prefetch")
        self._ahead = deque(self._thread.submit(_read_group, batches) for _ in range(depth))
        self._ready: deque[Batch | Exception] = deque()
        weakref.finalize(self, _stop, self._thread, self.pid)

    def take(self) -> Batch:
        if not self._ready:
            self._ready = self._ahead.popleft().result()
            self._ahead.append(self._thread.submit(_read_group, self._batches))
        if isinstance(self._ready[0], Exception):
            raise self._ready[0]
        batch = self._ready.popleft()
        assert isinstance(batch, Batch)
        return batch


def _read_group(batches: Iterator[Batch]) -> deque[Batch | Exception]:
    group: deque[Batch | Exception] = deque()
    size = 0
    try:
        while size < GROUP_BYTES and len(group) < GROUP_BATCHES:
            group.append(batch := next(batches))
            size += sum(array.nbytes for array in batch.arrays)
    except Exception as error:
        group.append(error)
    return group


def _stop(thread: ThreadPoolExecutor, pid: int) -> None:
    if os.getpid() == pid:  # a forked child has no such thread, and may have inherited its locks held
        thread.shutdown(wait=False, cancel_futures=True)
