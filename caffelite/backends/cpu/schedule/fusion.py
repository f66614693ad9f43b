"""Moves each pointwise statement into the pass that makes its inputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from caffelite.backends.cpu.schedule.calls import Group, Native
from caffelite.ir.operations import Host, Operation, Statement, live
from caffelite.ir.sizes import always_equal, key
from caffelite.ir.tensor import Buffer, Tensor

MAX_STATEMENTS = 24  # bounds a kernel's compile time and its need for registers


def fuse(ops: Sequence[Operation], keep: Collection[Buffer]) -> list[Group]:
    groups: list[Group] = []
    written: dict[Buffer, int] = {}  # the last group that did so
    read: dict[Buffer, int] = {}
    users: dict[Buffer, set[int]] = defaultdict(set)
    not_empty = [op for op in ops if not (isinstance(op, Statement) and 0 in key(op.shape))]
    for op in live(not_empty, keep):
        place = len(groups)
        if isinstance(op, Statement):
            after = [written.get(tensor.buffer, -1) for tensor in op.reads] + [read.get(op.result.buffer, -1)]
            earliest = max(*after, written.get(op.result.buffer, -1) if op.kind != "part" else -1)
            candidates = [earliest, place - 1] if earliest >= 0 else []
            # Parts whose shapes just happen to be equal would gain nothing together, and need a kernel of their own.
            if op.kind == "part" and not any(place - 1 in users[tensor.buffer] for tensor in op.reads):
                candidates = candidates[:1]
            place = next((index for index in candidates if _joins(op, groups[index])), place)
            if place == len(groups):
                groups.append(Group(None, op.shape))
            groups[place].statements.append(op)
        else:
            assert isinstance(op, (Native, Host))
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
    if (
        not always_equal(group.shape, statement.shape)
        or len(group.statements) >= MAX_STATEMENTS
        or isinstance(head, Host)
    ):
        return False
    stores = [other.result for other in group.statements if not other.reduces]
    loads = [tensor for other in group.statements for tensor in other.reads]
    unfinished = [other.result for other in group.statements if other.reduces]
    operands = statement.reads + ([] if statement.reduces else [statement.result])
    if head:
        assert head.columns is not None
        stores.append(head.writes[0])
        unfinished += head.writes[1:]
        if any(tensor.buffer is statement.result.buffer for tensor in head.reads):
            return False
        if statement.reduces and head.columns != (1,):
            return False
        rows = [axis for axis in range(len(statement.shape)) if axis not in head.columns]
        if any(tensor.stride_over(rows) is None or tensor.stride_over(head.columns) is None for tensor in operands):
            return False
        if not statement.reduces and not statement.result.is_contiguous(head.columns):
            return False
    elif stores and not statement.reduces and _innermost(stores[0]) != _innermost(statement.result):
        return False
    if any(tensor.buffer is other.buffer for tensor in operands for other in unfinished):
        return False
    return _aligned(operands, stores) and _aligned([statement.result], loads)


def _innermost(tensor: Tensor) -> tuple[int, ...]:
    return tensor.order[-1:]


def _aligned(tensors: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    return all(a.identity == b.identity for a in tensors for b in others if a.buffer is b.buffer)
