"""Turns a group's pointwise statements into one kernel and its arguments."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from caffelite.backends.cpu.kernels.epilogue import Epilogue
from caffelite.backends.cpu.kernels.pointwise import (
    COSTLY,
    OPERAND_WORDS,
    OUTER_AXES,
    STRIP,
    Code,
    Sweep,
    Totals,
    add_partials,
    clear_partials,
    finish_block,
    sweep_matrix,
)
from caffelite.backends.cpu.schedule.calls import Call, Group, Halves, Native, value_bytes
from caffelite.backends.cpu.target import LANES, LINE, task_count
from caffelite.blob import Shape
from caffelite.ir.formulas import POSITIONS
from caffelite.ir.sizes import always_equal, ceil_div, deferred, rank, round_up
from caffelite.ir.tensor import Buffer, Expr, Formula, Tensor, is_one

MAX_STREAMS = 3


class FusedPointwise:
    """A group's statements, numbered into a `Code`, with the calls that run them."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.operands: list[Tensor] = []
        self.numbers: list[int] = []  # as the bits of float32 values
        self.nodes: dict[tuple[Any, ...], int] = {}
        self.known: dict[Any, int] = {}  # the node that a view or a formula has now
        self.sums: list[tuple[int, int]] = []
        self.before: list[Call] = []
        self.after: list[Call] = []
        stored: dict[Any, Tensor] = {}
        if isinstance(group.head, Native) and group.head.columns is not None:
            made = group.head.writes[0]
            self.known[made.identity], stored[made.identity] = self._node("source"), made
        for statement in group.statements:
            formulas: dict[int, int] = {}
            node = self._number(statement.expr, statement.shape, formulas)
            if statement.reduces:
                self.sums += [(node, 1), (node, 2)] if statement.kind == "moments" else [(node, 0)]
            else:
                self.known[statement.result.identity], stored[statement.result.identity] = node, statement.result
        self.loads = len(self.operands)
        targets = [tensor for tensor in stored.values() if tensor.buffer not in group.transient]
        self.stores = tuple((self.loads + i, self.known[tensor.identity]) for i, tensor in enumerate(targets))
        self.operands += targets

    def _node(self, *node: Any) -> int:
        return self.nodes.setdefault(node, len(self.nodes))

    def _number(self, expr: Expr | float, shape: Shape, formulas: dict[int, int]) -> int:
        if isinstance(expr, Formula):
            if id(expr) not in formulas:
                formulas[id(expr)] = self._node(expr.name, *(self._number(e, shape, formulas) for e in expr.operands))
            return formulas[id(expr)]
        if isinstance(expr, Tensor):
            view = expr.broadcast(shape)
            if view.identity not in self.known:
                kind = "position" if view.buffer is POSITIONS else "load"
                self.known[view.identity] = self._node(kind, len(self.operands))
                self.operands.append(view)
            return self.known[view.identity]
        if isinstance(expr, int):  # written into a formula; settings arrive as floats and share one kernel
            return self._node("literal", expr)
        self.numbers.append(_float_bits(expr))
        return self._node("number", len(self.numbers) - 1)

    def _bind(self, strides: Sequence[Sequence[int]], columns: int, slots: int) -> tuple[Code, list[Any]]:
        """The variant and the argument words, given each operand's column, row and outer strides."""
        access = "".join(_access(rank(own[0]), rank(own[1]), index >= self.loads) for index, own in enumerate(strides))
        pitch = round_up(columns, LINE)
        partials = Tensor.empty([slots * len(self.sums) * pitch], dtype=np.float64) if self.sums else 0
        words: list[Any] = [partials, pitch]
        for operand, steps in zip(self.operands, strides):
            words += [operand, *steps, *[0] * (OPERAND_WORDS - 1 - len(steps))]
        if isinstance(partials, Tensor):
            self._plan_sums(partials, slots, pitch, columns)
        halves = tuple(index for index, operand in enumerate(self.operands) if isinstance(operand, Halves))
        return Code(access, tuple(self.nodes), self.stores, tuple(self.sums), halves), words + self.numbers

    def _plan_sums(self, partials: Tensor, slots: int, pitch: int, columns: int) -> None:
        whole = Totals(partials, slots, len(self.sums) * pitch, pitch, columns, 0, 0)
        self.before.append(Call(clear_partials.address(), whole, 1))
        index = 0
        for statement in self.group.statements:
            if statement.reduces:
                own, count = partials.view((), (), index * pitch), math.prod(statement.shape) // columns
                job = whole._replace(partials=own, count=count, target=statement.result)
                self.after.append(Call(add_partials.address(statement.kind == "moments"), job, 1))
                index += 1 + (statement.kind == "moments")

    def epilogue(self, slots: int) -> Epilogue:
        """For the head's kernel, whose blocks name `slots` different slots."""
        head, shape = self.group.head, self.group.shape
        assert isinstance(head, Native) and head.columns is not None and shape is not None
        rows = [axis for axis in range(len(shape)) if axis not in head.columns]
        strides: Any = [(operand.stride_over(head.columns), operand.stride_over(rows)) for operand in self.operands]
        code, words = self._bind(strides, math.prod(shape[axis] for axis in head.columns), slots)
        streams = {
            operand.identity: (operand, steps[1], value_bytes(operand), int(index >= self.loads))
            for index, (operand, steps, access) in enumerate(zip(self.operands, strides, code.access))
            if access == "v" and operand.buffer is not POSITIONS
        }
        chosen = list(streams.values())[:MAX_STREAMS]
        return Epilogue(finish_block.address(code), words, len(chosen), [*chosen, 0])

    def sweeps(self) -> Iterator[Call]:
        """The calls of a group that has no head."""
        sizes, strides = self._merged_axes()
        if len(sizes) > 2 + OUTER_AXES:
            assert not self.sums
            whole, extra = self.operands, range(2 + OUTER_AXES, len(sizes))
            for position in itertools.product(*(range(sizes[axis]) for axis in extra)):
                offsets = [sum(i * steps[axis] for i, axis in zip(position, extra)) for steps in strides]
                self.operands = [operand.view((), (), offset) for operand, offset in zip(whole, offsets)]
                yield self._sweep(sizes[: extra[0]], [steps[: extra[0]] for steps in strides])
            self.operands = whole
        else:
            yield self._sweep(sizes + [1] * (2 + OUTER_AXES - len(sizes)), strides)

    def _merged_axes(self) -> tuple[list[int], list[list[int]]]:
        """Sizes from the innermost axis out, and each operand's strides. Axes merge where all operands allow it."""
        shape = self.group.shape
        assert shape is not None
        guide = self.operands[self.loads if self.stores else 0]
        order = [axis for axis in reversed(guide.order) if not is_one(shape[axis]) and not (self.sums and axis == 1)]
        runs = [[1]] if self.sums else []
        for axis in order:
            open_run = len(runs) > bool(self.sums)
            if open_run and all(operand.stride_over([axis, *runs[-1]]) is not None for operand in self.operands):
                runs[-1].insert(0, axis)
            else:
                runs.append([axis])
        strides: Any = [[operand.stride_over(run) for run in runs] for operand in self.operands]
        sizes = [math.prod(shape[axis] for axis in run) for run in runs]
        while len(sizes) < 2:  # any stride serves an axis of size 1; this one keeps the variant of larger inputs
            sizes.append(1)
            strides = [[*steps, int(any(map(rank, operand.strides)))] for steps, operand in zip(strides, self.operands)]
        return sizes, strides

    def _sweep(self, sizes: list[int], strides: list[list[int]]) -> Call:
        columns, rows, *outer = sizes
        all_rows = rows * math.prod(outer)
        cycles = 2 * len(self.operands) + sum(10 if node[0] in COSTLY else 0.5 for node in self.nodes)
        row_parts, part_columns, tasks = _cut(all_rows, columns, cycles)
        code, words = self._bind(strides, columns, row_parts)
        job = Sweep(words, outer[:-1], rows, columns, all_rows, row_parts, part_columns)
        return Call(sweep_matrix.address(code), job, tasks)

    def overwritable(self) -> dict[Buffer, list[Buffer]]:
        """For each result, the operands that it may replace: each element then overwrites the one that it came from."""
        loads, stores = self.operands[: self.loads], self.operands[self.loads :]
        read = [tensor.buffer for tensor in loads + (self.group.head.reads if self.group.head else [])]
        return {
            store.buffer: [
                load.buffer
                for load in loads
                if load.identity[1:] == store.identity[1:]
                and always_equal((load.buffer.size, store.buffer.size), (store.size, store.size))
                and read.count(load.buffer) == 1
            ]
            for store in stores
        }


def _access(column_step: int, row_step: int, is_stored: bool) -> str:
    """The letter that `Code.access` has for an operand."""
    if column_step not in (0, 1):
        return "g"
    return "v" if is_stored else ("sr", "cv")[column_step][row_step != 0]


@deferred
def _float_bits(number: Any) -> int:
    return int(np.float32(number).view(np.uint32))


@deferred
def _cut(rows: int, columns: int, cycles: float) -> tuple[int, int, int]:
    """The parts of the rows, the columns in a part, and the tasks. `cycles` is the cost of one vector."""
    if not (rows and columns):
        return 1, LINE, 0
    tasks = task_count(rows * (ceil_div(columns, LANES) + 2) * cycles, 2)
    row_parts = min(tasks, ceil_div(rows, STRIP))
    part_columns = round_up(ceil_div(columns, ceil_div(tasks, row_parts)), LINE)
    return row_parts, part_columns, row_parts * ceil_div(columns, part_columns)
