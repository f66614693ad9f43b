"""Drops the operations that nothing needs, and moves each pointwise statement into the pass that makes its inputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from caffelite.backends.cpu.schedule.calls import Group, Host, Native, Op, Statement
from caffelite.ir.tensor import Buffer, Tensor

MAX_STATEMENTS = 24  # bounds a kernel's compile time and its need for registers


def live_ops(ops: Sequence[Op], keep: Collection[Buffer]) -> list[Op]:
    """The operations that lead to a kept or external buffer, and host functions that only look, such as checks."""
    needed, live = set(keep), []
    for op in reversed(ops):
        if not op.writes or any(tensor.buffer.external or tensor.buffer in needed for tensor in op.writes):
            needed.update(tensor.buffer for tensor in op.reads)
            live.append(op)
    return live[::-1]


def fuse(ops: Sequence[Op], keep: Collection[Buffer]) -> list[Group]:
    groups: list[Group] = []
    written: dict[Buffer, int] = {}  # the last group that did so
    read: dict[Buffer, int] = {}
    users: dict[Buffer, set[int]] = defaultdict(set)
    for op in live_ops(ops, keep):
        place = len(groups)
        if isinstance(op, Statement):
            after = [written.get(tensor.buffer, -1) for tensor in op.reads] + [read.get(op.target.buffer, -1)]
            earliest = max(*after, written.get(op.target.buffer, -1) if op.kind != "part" else -1)
            candidates = (earliest, place - 1) if earliest >= 0 else ()
            place = next((index for index in candidates if _joins(op, groups[index])), place)
            if place == len(groups):
                groups.append(Group(None, op.shape))
            groups[place].statements.append(op)
        else:
            groups.append(Group(op, op.writes[0].shape if isinstance(op, Native) and op.columns is not None else None))
        for record, tensors in ((read, op.reads), (written, op.writes)):
            for tensor in tensors:
                record[tensor.buffer] = max(place, record.get(tensor.buffer, -1))
                users[tensor.buffer].add(place)
    for buffer, place in written.items():
        if len(users[buffer]) == 1 and not buffer.external and buffer not in keep:
            groups[place].transient.add(buffer)
    return groups


def _joins(statement: Statement, group: Group) -> bool:
    """Whether running the statement on each element, right after the group's work on that element, is the same."""
    head = group.head
    if group.shape != statement.shape or len(group.statements) >= MAX_STATEMENTS or isinstance(head, Host):
        return False
    stores = [other.target for other in group.statements if not other.reduces]
    loads = [tensor for other in group.statements for tensor in other.reads]
    unfinished = [other.target for other in group.statements if other.reduces]
    operands = statement.reads + ([] if statement.reduces else [statement.target])
    if head:
        assert head.columns is not None
        stores.append(head.writes[0])
        unfinished += head.writes[1:]
        if any(tensor.buffer is statement.target.buffer for tensor in head.reads):
            return False
        if statement.reduces and head.columns != (1,):
            return False
        rows = [axis for axis in range(len(statement.shape)) if axis not in head.columns]
        if any(tensor.stride_over(rows) is None or tensor.stride_over(head.columns) is None for tensor in operands):
            return False
        if not statement.reduces and statement.target.stride_over(head.columns) != 1:
            return False
    elif stores and not statement.reduces and _innermost(stores[0]) != _innermost(statement.target):
        return False
    if any(tensor.buffer is other.buffer for tensor in operands for other in unfinished):
        return False
    return _aligned(operands, stores) and _aligned([statement.target], loads)


def _innermost(tensor: Tensor) -> tuple[int, ...]:
    return tensor.order[-1:]


def _aligned(tensors: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    return all(a.identity == b.identity for a in tensors for b in others if a.buffer is b.buffer)
