"""llvmlite's builder of IR, made to keep invariant address arithmetic out of loops.

LLVM's pass for that comes only with its whole pipeline, which the common kernels do without.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

MOVABLE = {"add", "sub", "mul", "shl", "getelementptr", "inttoptr"}  # these cannot fault


class _Numbering:
    """Names blocks and values in the order of their making. llvmlite's own scope is slow at making names unique."""

    def __init__(self) -> None:
        self._numbers = itertools.count()

    def register(self, name: str, deduplicate: bool = False) -> str:
        return f"v{next(self._numbers)}"


def _number(block: Any) -> int:
    return int(block.name[1:])


class Builder(ir.IRBuilder):  # type: ignore[misc]
    def __init__(self, function: ir.Function) -> None:
        function.scope = _Numbering()
        super().__init__(function.append_basic_block())
        self._loops: list[tuple[int, Any]] = []  # from the outermost: its first block's number, and the block before

    @contextmanager
    def inside_loop(self, first: Any) -> Iterator[None]:
        """Go on at the loop's first block, which must be older than its others."""
        self._loops.append((_number(first), self.block))
        self.branch(first)
        self.position_at_end(first)
        yield
        self._loops.pop()

    def _insert(self, instruction: Any) -> None:
        if self._loops and instruction.opname in MOVABLE:
            sources = [_number(each.parent) for each in instruction.operands if isinstance(each, ir.Instruction)]
            newest = max(sources, default=0)
            for first, before in self._loops:
                if newest < first:
                    instruction.parent = before
                    before.instructions.insert(-1, instruction)
                    return
        super()._insert(instruction)
