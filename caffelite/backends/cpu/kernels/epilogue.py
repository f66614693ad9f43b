"""How a kernel hands each block of its result, still in cache, to the pointwise work that was fused into it."""

from __future__ import annotations

from typing import Any, NamedTuple

from caffelite.backends.cpu.compiler import dsl
from caffelite.backends.cpu.compiler.dsl import Floats, Int, Ints, Value, loop
from caffelite.backends.cpu.target import LINE


class Block(NamedTuple):
    """A rectangle of the matrix. `slot` names the partial sums that it adds to, which no concurrent block shares."""

    row: Int
    rows: Int
    column: Int
    columns: Int
    slot: Int
    source: Floats
    source_pitch: Int


class Epilogue(NamedTuple):
    """How a kernel hands over its blocks.

    `streams` lists what they will touch: each one's address, row pitch, bytes a value, and whether it is written.
    """

    function: Int
    arguments: Ints
    stream_count: Int
    streams: Ints

    def deliver(self, block: Block) -> None:
        dsl.call(self.function, self.arguments, dsl.write_record(block))

    def prefetch(self, row: Value, rows: Any, column: Value, columns: Any) -> None:
        for stream in loop(self.stream_count):
            address, pitch, size, is_written = (self.streams[4 * stream + word] for word in range(4))
            corner = address + (row * pitch + column) * size
            for to_write in dsl.either(is_written > 0):
                for offset in range(0, columns, LINE) if isinstance(columns, int) else loop(0, columns, LINE):
                    for line in range(rows) if isinstance(rows, int) else loop(rows):
                        (corner + line * (pitch * size) + offset * size).pointer().prefetch(to_write)
