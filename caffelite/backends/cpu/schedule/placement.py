"""Gives each temporary of a program a place: in the buffer that it turns into, or else in the arena."""

from __future__ import annotations

import bisect
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from caffelite.backends.cpu.target import LINE
from caffelite.blob import SLACK
from caffelite.ir.sizes import deferred
from caffelite.ir.tensor import Buffer
from caffelite.support import cores

LINE_BYTES = 4 * LINE
SPARE_BYTES = 6 << 20  # for each thread, up to which the arena grows, rather than mix blocks of different sizes


class Placement(NamedTuple):
    homes: dict[Buffer, Buffer]  # the temporaries that lie in a buffer with memory of its own
    offsets: dict[Buffer, int]  # of the others in the arena, in bytes
    arena_bytes: int


def place(
    used: Sequence[Sequence[Buffer]], lasting: Collection[Buffer], overwritable: Mapping[Buffer, Sequence[Buffer]]
) -> Placement:
    """`used` lists each group's buffers. `overwritable` names those that a buffer may replace as it is written."""
    first_use: dict[Buffer, int] = {}
    last_use: dict[Buffer, int] = {}
    for index, buffers in enumerate(used):
        for buffer in buffers:
            first_use.setdefault(buffer, index)
            last_use[buffer] = index
    heirs: dict[Buffer, Buffer] = {}  # writing over a temporary that dies there saves a stream of memory
    for buffer, index in first_use.items():
        dying = [
            b for b in overwritable.get(buffer, ()) if last_use[b] == index and b not in lasting and b not in heirs
        ]
        if dying and not buffer.external:
            heirs[dying[0]] = buffer
    homes: dict[Buffer, Buffer] = {}  # each temporary's last heir, or itself
    for buffer in reversed(first_use):
        if buffer not in lasting:
            homes[buffer] = homes.get(heirs[buffer], heirs[buffer]) if buffer in heirs else buffer
    lifetimes = {home: (first_use[buffer], last_use[home]) for buffer, home in homes.items() if home not in lasting}
    blocks = sorted((block for block in first_use if block in lifetimes), key=lambda block: lifetimes[block][0])
    sizes = [(block.size + SLACK) * block.dtype.itemsize for block in blocks]
    spare = SPARE_BYTES * min(cores.threads, 8) if cores.threads > 1 else 0
    top, *starts = _arrange(tuple(lifetimes[block] for block in blocks), spare, *sizes)
    start_of = dict(zip(blocks, starts))
    return Placement(
        {buffer: home for buffer, home in homes.items() if home in lasting},
        {buffer: start_of[home] for buffer, home in homes.items() if home not in lasting},
        top,
    )


@deferred
def _arrange(lifetimes: tuple[tuple[int, int], ...], spare: int, *sizes: int) -> tuple[int, ...]:
    """The bytes needed, then each block's start.

    Threads share out blocks of one size alike. So in the place of an earlier block of its size, each thread finds the
    lines that it writes in its own cache, and need not take them from another core. Where cores share no cache, that
    saves a small net a tenth of its time.
    """
    placed: list[list[int]] = []  # start, end and last use, of the blocks that nothing has overwritten
    starts, top = [], 0
    for (first, last), size in zip(lifetimes, sizes):
        size = ((size + LINE_BYTES - 1) // LINE_BYTES | 1) * LINE_BYTES  # odd, to spread starts over the cache sets
        if alike := [block for block in placed if block[1] - block[0] == size and block[2] < first]:
            block = max(alike, key=operator.itemgetter(2))
            start, block[2] = block[0], last
        else:
            start = top if top + size <= spare else _lowest_gap(placed, first, size)
            if start < top:
                placed = [block for block in placed if block[1] <= start or block[0] >= start + size]
            bisect.insort(placed, [start, start + size, last])
            top = max(top, start + size)
        starts.append(start)
    return top, *starts


def _lowest_gap(placed: list[list[int]], now: int, size: int) -> int:
    start = 0
    for begin, end, last in placed:
        if last >= now:
            if begin - start >= size:
                break
            start = end
    return start
