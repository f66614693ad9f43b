"""The kernel for a chain of pointwise statements, which runs alone or on the blocks that another kernel makes.

The elements form a matrix, with the axis that is innermost in memory as its columns. The kernel may take a strip of
rows at a time, and walk down the strip one vector of columns at a time, so that a channel's constants and sums stay
in registers. Columns past the last whole vector use narrower ones: masked stores are slow on some processors.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from caffelite.backends.cpu.compiler import dsl
from caffelite.backends.cpu.compiler.bf16 import HalfPointer
from caffelite.backends.cpu.compiler.dsl import (
    F32,
    F64,
    I32,
    I64,
    Doubles,
    Floats,
    Int,
    Ints,
    Pointer,
    Value,
    Variable,
    loop,
    spans,
)
from caffelite.backends.cpu.compiler.jit import kernel
from caffelite.backends.cpu.kernels.elementary import OPERATIONS
from caffelite.backends.cpu.kernels.epilogue import Block
from caffelite.backends.cpu.target import LANES, LINE

COSTLY = {"exp", "log", "tanh", "sqrt", "div", "uniform"}
STRIP = 6
OUTER_AXES = 3
OPERAND_WORDS = 3 + OUTER_AXES  # address, column stride, row stride, outer strides
WIDTHS = sorted({LINE, LANES, 4, 1}, reverse=True)


class Code(NamedTuple):
    """A kernel's variant. A node is an operation with earlier nodes' numbers, or an input."""

    access: str  # for each operand: "v"ectors, one for each "c"olumn or "r"ow, a "s"calar, or "g"athered
    nodes: tuple[tuple[Any, ...], ...]
    stores: tuple[tuple[int, int], ...]  # operand, node
    sums: tuple[tuple[int, int], ...]  # node, and 0 for a float32 sum, or the power for a moment in float64
    halves: tuple[int, ...] = ()  # the operands that are bfloat16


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
        base = HalfPointer.to(address.pointer()) if index in code.halves else address.pointer()
        starts.append(base + sum((i * step for i, step in zip(outer, outer_steps)), offset))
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
    # Alone, the kernel waits for memory, which is half as quick again when it is read in order.
    hoists = by_level[1] and (block.source is not None or any(code.nodes[n][0] in COSTLY for n in by_level[1]))
    in_strips = hoists or code.sums or "g" in code.access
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
            dsl.store_first(job.target + index * job.columns + column, result.convert("fptrunc", F32), columns)
