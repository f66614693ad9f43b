"""Which records of a list or a database each batch takes. A shuffled epoch's order follows from the seed."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from caffelite.blob import Array
from caffelite.data.database import Database
from caffelite.data.stream import Cursor

_SKIP, _SHUFFLE = range(2)


def entries_from(cursor: Cursor, count: int, shuffle: bool, rand_skip: int = 0) -> Iterator[list[int]]:
    """This rank's entries, out of `count`, for the cursor's batch and each one after it."""

    @lru_cache(1)
    def order(epoch: int) -> Array:
        return cursor.generator(_SHUFFLE, epoch).permutation(count)

    skip = cursor.generator(_SKIP).integers(max(1, rand_skip))
    while True:
        epochs, entries = np.divmod(cursor.numbers() + skip, count)
        if shuffle:
            entries = np.concatenate([order(epoch)[entries[epochs == epoch]] for epoch in np.unique(epochs).tolist()])
        yield entries.tolist()
        cursor = cursor.advanced()


def records_from(
    cursor: Cursor, database: Database, shuffle: bool
) -> Iterator[tuple[list[bytes], list[bytes], bytes | None]]:
    """What `Database.shares` yields. A shuffled stream keeps all keys in memory, and has no last key to go on from."""
    if not shuffle:
        yield from database.shares(cursor.key, cursor.span, cursor.rank, cursor.ranks)
        return
    keys = database.all_keys()
    for entries in entries_from(cursor, len(keys), shuffle):
        chosen = [keys[entry] for entry in entries]
        yield chosen, database.look_up(chosen), None
