"""Turns a group's pointwise statements into one kernel, which runs alone or on the blocks that another kernel makes.

The elements form a matrix, with the axis that is innermost in memory as its columns. The kernel takes a strip of
rows at a time, and walks down the strip one vector of columns at a time, so that a channel's constants and sums stay
in registers. Columns past the last whole vector use narrower ones: masked stores are slow on some processors.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from caffelite.blob import Shape
from caffelite.cpu import dsl
from caffelite.cpu.dsl import F32, F64, I32, I64, Doubles, Floats, Int, Ints, Pointer, Value, Variable, loop, spans
from caffelite.cpu.functions import NOWHERE
from caffelite.cpu.jit import kernel
from caffelite.cpu.kernels.elementary import OPERATIONS
from caffelite.cpu.ops import Call, Group, Native
from caffelite.cpu.target import LANES, LINE, ceil_div, round_up, task_count
from caffelite.cpu.tensor import Expr, Formula, Tensor

STRIP = 12
OUTER_AXES = 3
OPERAND_WORDS = 3 + OUTER_AXES  # address, column stride, row stride, outer strides
WIDTHS = sorted({LINE, LANES, 4, 1}, reverse=True)
COSTLY = {"exp", "log", "tanh", "sqrt", "div", "uniform"}
MAX_STREAMS = 3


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
    """How a kernel hands over its blocks. `streams` lists the address and row pitch of what they will touch."""

    function: Int
    arguments: Ints
    stream_count: Int
    streams: Ints

    def deliver(self, block: Block) -> None:
        dsl.call(self.function, self.arguments, dsl.write_record(block))

    def prefetch(self, row: Value, rows: Any, column: Value, columns: Any) -> None:
        for stream in loop(self.stream_count):
            pitch = self.streams[2 * stream + 1]
            corner = self.streams[2 * stream].pointer() + row * pitch + column
            for offset in range(0, columns, LINE) if isinstance(columns, int) else loop(0, columns, LINE):
                for line in range(rows) if isinstance(rows, int) else loop(rows):
                    (corner + line * pitch + offset).prefetch()


class Code(NamedTuple):
    """A kernel's variant. A node is an operation with earlier nodes' numbers, or an input."""

    access: str  # for each operand: "v"ectors, one for each "c"olumn or "r"ow, a "s"calar, or "g"athered
    nodes: tuple[tuple[Any, ...], ...]
    stores: tuple[tuple[int, int], ...]  # operand, node
    sums: tuple[tuple[int, int], ...]  # node, and 0 for a float32 sum, or the power for a moment in float64


def _emit_block(words: Pointer, block: Block, code: Code, outer: Sequence[Value]) -> None:
    """`words` holds the partial sums' address and pitch, the operands, then the numbers."""
    partials, partial_pitch = words[0].pointer(F64), words[1]
    starts, column_steps, row_steps = [], [], []
    for index, access in enumerate(code.access):
        address, column_step, row_step, *outer_steps = (
            words[2 + index * OPERAND_WORDS + i] for i in range(OPERAND_WORDS)
        )
        column_steps.append({"v": 1, "c": 1, "r": 0, "s": 0}.get(access, column_step))
        row_steps.append(0 if access in "cs" else row_step)
        offset = block.row * row_steps[-1] + block.column * column_steps[-1]
        starts.append(address.pointer() + sum((i * step for i, step in zip(outer, outer_steps)), offset))
    numbers = (words + 2 + len(code.access) * OPERAND_WORDS).address.pointer(F32)

    def evaluate(values: dict[int, Value], wanted: Sequence[int], row: Any, column: Any, width: int) -> None:
        for number in wanted:
            name, *inputs = code.nodes[number]
            if name == "literal":
                value = dsl.constant(float(inputs[0]))
            elif name == "number":
                value = numbers[2 * inputs[0]]
            elif name == "source":
                value = (block.source + row * block.source_pitch + column).load(width)
            elif name in ("load", "position"):
                value = _fetch(
                    name, element(inputs[0], row, column), code.access[inputs[0]], column_steps[inputs[0]], width
                )
            else:
                value = OPERATIONS[name](*(values[other] for other in inputs))
            values[number] = value

    def element(operand: int, row: Any, column: Any) -> Pointer:
        return starts[operand] + (row * row_steps[operand] + column * column_steps[operand])

    def sweep(first: Value, rows: Any, column: Value, width: int) -> None:
        values = dict(fixed)
        evaluate(values, by_level[1], 0, column, width)
        totals = [Variable(dsl.constant(0.0, F64 if power else F32, width)) for _, power in code.sums]
        for row in [first] if isinstance(rows, int) else loop(first, first + rows):
            evaluate(values, by_level[2], row, column, width)
            for operand, node in code.stores:
                target, value = element(operand, row, column), values[node].spread(width)
                if code.access[operand] == "g":
                    for lane in range(width):
                        target[lane * column_steps[operand]] = value.lane(lane)
                else:
                    target.store(value)
            for total, (node, power) in zip(totals, code.sums):
                term = values[node].spread(width).convert("fpext", F64) if power else values[node]
                total.value += term * term if power == 2 else term
        for index, (total, (_, power)) in enumerate(zip(totals, code.sums)):
            own = partials + (block.slot * len(totals) + index) * partial_pitch
            partial = (own if power else own.address.pointer(F32)) + block.column + column
            partial.store(partial.load(width) + total.value)

    by_level = _nodes_by_level(code)
    fixed: dict[int, Value] = {}
    evaluate(fixed, by_level[0], 0, 0, 1)
    in_strips = by_level[1] or code.sums or "g" in code.access
    for first, rows in spans(block.rows, STRIP if in_strips else 1):
        done = Variable(0)
        for width in WIDTHS[len(code.sums) > 2 and LANES < LINE :]:
            for column in loop(done.value, block.columns - (width - 1), width):
                sweep(first, rows if in_strips else 1, column, width)
                done.value = column + width


def _fetch(name: str, element: Pointer, access: str, step: Any, width: int) -> Value:
    if name == "position":
        lanes = dsl.vector_of([dsl.constant(lane, I32) for lane in range(width)])
        return (element.address >> 2).convert("trunc", I32) + lanes * (dsl.constant(0) + step).convert("trunc", I32)
    if access == "g":
        return element.gather([lane * step for lane in range(width)])
    return element.load(width if access in "vc" else 1)


def _nodes_by_level(code: Code) -> list[list[int]]:
    """The nodes that never vary, those that vary only by column, and the rest."""
    levels: list[int] = []
    for name, *inputs in code.nodes:
        if name in ("load", "position"):
            levels.append({"s": 0, "c": 1}.get(code.access[inputs[0]], 2))
        elif name in ("literal", "number", "source"):
            levels.append(2 * (name == "source"))
        else:
            levels.append(max(levels[other] for other in inputs))
    return [[node for node, own in enumerate(levels) if own == level] for level in range(3)]


@kernel()
def finish_block(words: Pointer, block: Value, scratch: Pointer, code: Code) -> None:
    _emit_block(words, dsl.read_record(Block, block.pointer(I64)), code, ())


class Sweep(NamedTuple):
    operands: Ints
    inner_sizes: Ints  # of the outer axes, but for the outermost
    rows: Int
    columns: Int
    all_rows: Int
    row_parts: Int
    part_columns: Int


@kernel(Sweep)
def sweep_matrix(job: Sweep, task: Value, scratch: Pointer, code: Code) -> None:
    column_part, row_part = divmod(task, job.row_parts)
    column = column_part * job.part_columns
    start, end = dsl.share(job.all_rows, job.row_parts, row_part)
    position = Variable(start)
    with dsl.while_(lambda: position.value < end):
        rest, row = divmod(position.value, job.rows)
        outer = []
        for axis in range(OUTER_AXES - 1):
            rest, index = divmod(rest, job.inner_sizes[axis])
            outer.append(index)
        rows, columns = (
            dsl.least(job.rows - row, end - position.value),
            dsl.least(job.columns - column, job.part_columns),
        )
        _emit_block(job.operands, Block(row, rows, column, columns, row_part, None, None), code, [*outer, rest])
        position.value += rows


def prepare_copies() -> None:
    """Padding and changes of layout come and go with the input size."""
    sweep_matrix.prepare(Code("v", (("literal", 0),), ((0, 0),), ()))
    for access in ("vv", "gv"):
        sweep_matrix.prepare(Code(access, (("load", 0),), ((1, 0),), ()))


class Totals(NamedTuple):
    partials: Doubles
    slots: Int
    slot_pitch: Int
    pitch: Int
    columns: Int
    count: Int
    target: Floats


@kernel(Totals)
def clear_partials(job: Totals, task: Value, scratch: Pointer) -> None:
    for offset in loop(0, job.slots * job.slot_pitch, LANES):
        (job.partials + offset).store(dsl.constant(0.0, F64, LANES))


@kernel(Totals)
def add_partials(job: Totals, task: Value, scratch: Pointer, moments: bool) -> None:
    for column, columns in spans(job.columns, LANES):
        totals = [Variable(dsl.constant(0.0, F64, LANES)) for _ in range(1 + moments)]
        for slot in loop(job.slots):
            for index, total in enumerate(totals):
                own = job.partials + slot * job.slot_pitch + index * job.pitch
                total.value += (
                    (own + column).load()
                    if moments
                    else (own.address.pointer(F32) + column).load().convert("fpext", F64)
                )
        results = [total.value for total in totals]
        if moments:
            mean, mean_square = (result / job.count.convert("sitofp", F64) for result in results)
            results = [mean, dsl.most(mean_square - mean * mean, 0.0)]
        for index, result in enumerate(results):
            scratch.store(result.convert("fptrunc", F32))
            for lane in loop(columns):
                job.target[index * job.columns + column + lane] = scratch[lane]


class Outlet:
    """A group's statements, numbered into a `Code`, with the calls that run them."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.operands: list[Tensor] = []
        self.numbers: list[float] = []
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
                self.known[statement.target.identity], stored[statement.target.identity] = node, statement.target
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
                kind = "position" if view.buffer is NOWHERE else "load"
                self.known[view.identity] = self._node(kind, len(self.operands))
                self.operands.append(view)
            return self.known[view.identity]
        if isinstance(expr, int):  # written into a formula; settings arrive as floats and share one kernel
            return self._node("literal", expr)
        self.numbers.append(float(expr))  # type: ignore[arg-type]
        return self._node("number", len(self.numbers) - 1)

    def _bind(self, strides: Sequence[Sequence[int]], columns: int, slots: int) -> tuple[Code, list[Any]]:
        """The variant and the argument words, given each operand's column, row and outer strides."""
        access = "".join(
            "v"
            if index >= self.loads and column in (0, 1)
            else ("sr", "cv")[column][row != 0]
            if column in (0, 1)
            else "g"
            for index, (column, row, *_) in enumerate(strides)
        )
        pitch = round_up(columns, LINE)
        partials = Tensor.empty([2 * slots * len(self.sums) * pitch]) if self.sums else 0
        words: list[Any] = [partials, pitch]
        for operand, steps in zip(self.operands, strides):
            words += [operand, *steps, *[0] * (OPERAND_WORDS - 1 - len(steps))]
        if isinstance(partials, Tensor):
            self._plan_sums(partials, slots, pitch, columns)
        return Code(access, tuple(self.nodes), self.stores, tuple(self.sums)), words + self.numbers

    def _plan_sums(self, partials: Tensor, slots: int, pitch: int, columns: int) -> None:
        whole = Totals(partials, slots, len(self.sums) * pitch, pitch, columns, 0, 0)
        self.before.append(Call(clear_partials.address(), whole, 1))
        index = 0
        for statement in self.group.statements:
            if statement.reduces:
                own, count = partials.view((), (), 2 * index * pitch), math.prod(statement.shape) // columns
                job = whole._replace(partials=own, count=count, target=statement.target)
                self.after.append(Call(add_partials.address(statement.kind == "moments"), job, 1, LANES))
                index += 1 + (statement.kind == "moments")

    def epilogue(self, slots: int) -> Epilogue:
        """For the head's kernel, whose blocks name `slots` different slots."""
        head, shape = self.group.head, self.group.shape
        assert isinstance(head, Native) and head.columns is not None and shape is not None
        rows = [axis for axis in range(len(shape)) if axis not in head.columns]
        strides: Any = [(operand.stride_over(head.columns), operand.stride_over(rows)) for operand in self.operands]
        code, words = self._bind(strides, math.prod(shape[axis] for axis in head.columns), slots)
        streams = {
            operand.identity: (operand, steps[1])
            for operand, steps, access in zip(self.operands, strides, code.access)
            if access == "v" and operand.buffer is not NOWHERE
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
        order = [axis for axis in reversed(guide.order) if shape[axis] != 1 and not (self.sums and axis == 1)]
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
            strides = [[*steps, int(any(operand.strides))] for steps, operand in zip(strides, self.operands)]
        return sizes, strides

    def _sweep(self, sizes: list[int], strides: list[list[int]]) -> Call:
        columns, rows, *outer = sizes
        all_rows = rows * math.prod(outer)
        cycles = 2 * len(self.operands) + sum(10 if node[0] in COSTLY else 0.5 for node in self.nodes)
        tasks = task_count(all_rows * (ceil_div(columns, LANES) + 2) * cycles, 2)
        row_parts = min(tasks, ceil_div(all_rows, STRIP))
        part_columns = round_up(ceil_div(columns, ceil_div(tasks, row_parts)), LINE)
        code, words = self._bind(strides, columns, row_parts)
        job = Sweep(words, outer[:-1], rows, columns, all_rows, row_parts, part_columns)
        return Call(sweep_matrix.address(code), job, row_parts * ceil_div(columns, part_columns))
