"""Gives each temporary of a program a place: in the buffer that it turns into, or else in the arena."""

from __future__ import annotations

import bisect
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from caffelite.backends.cpu.target import LINE
from caffelite.blob import SLACK
from caffelite.ir.sizes import deferred
from caffelite.ir.tensor import Buffer

LINE_BYTES = 4 * LINE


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
    top, *starts = _first_fit(tuple(lifetimes[block] for block in blocks), *sizes)
    start_of = dict(zip(blocks, starts))
    return Placement(
        {buffer: home for buffer, home in homes.items() if home in lasting},
        {buffer: start_of[home] for buffer, home in homes.items() if home not in lasting},
        top,
    )


@deferred
def _first_fit(lifetimes: tuple[tuple[int, int], ...], *sizes: int) -> tuple[int, ...]:
    """The bytes needed, then each block's start. Filling from the bottom tends to reuse what is still in cache."""
    taken: list[tuple[int, int, int]] = []  # start, end and last use
    starts, top = [], 0
    for (first, last), size in zip(lifetimes, sizes):
        size = (
            (size + LINE_BYTES - 1) // LINE_BYTES | 1
        ) * LINE_BYTES  # odd, so that starts spread over the cache sets
        taken, start = [block for block in taken if block[2] >= first], 0
        for begin, end, _ in taken:
            if begin - start >= size:
                break
            start = end
        bisect.insort(taken, (start, start + size, last))
        starts.append(start)
        top = max(top, start + size)
    return top, *starts
