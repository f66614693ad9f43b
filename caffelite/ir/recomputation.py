"""Lets a backward pass compute cheap tensors again, where storing and reading them would cost more.

After BatchNorm, Scale and ReLU, the backward pass wants three tensors that all follow from BatchNorm's input by a few
operations on each value. It then reads that input alone.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from caffelite.ir.operations import Operation, Statement
from caffelite.ir.sizes import always_equal
from caffelite.ir.tensor import Buffer, Expr, Formula, Tensor, is_one, leaves, substituted

CHEAP = {"add", "sub", "mul", "maximum", "minimum", "where", "gt"}


def _is_cheap(expr: Expr | float) -> bool:
    return not isinstance(expr, Formula) or (expr.name in CHEAP and all(map(_is_cheap, expr.operands)))


def _sole_operand(statement: Statement) -> Tensor | None:
    """The tensor of which a statement is a cheap function, given only a constant for each channel."""
    large = {
        leaf.identity: leaf
        for leaf in leaves(statement.expr)
        if not all(is_one(size) for axis, size in enumerate(leaf.shape) if axis != 1)
    }
    if statement.kind != "store" or len(large) != 1 or not _is_cheap(statement.expr):
        return None
    (operand,), result = large.values(), statement.result
    fits = always_equal(operand.shape, result.shape) and operand.order == result.order
    return operand if fits and not (operand.buffer.external or result.buffer.external) else None


def _rewritten(statement: Statement, expr: Expr) -> Statement:
    copy = replace(statement, expr=expr)
    copy.owner = statement.owner
    return copy


class Recomputation:
    """Finds chains of cheap statements that start from a tensor which is in memory anyway."""

    def __init__(self, forward: Sequence[Operation], backward: Sequence[Operation]) -> None:
        self.copies: list[Operation] = []  # of parameters, for the forward pass, since they may change after it
        self.statements: list[Statement] = []  # that give the recomputed tensors from the chains' starts and the copies
        self.involved: set[Buffer] = set()  # all that those statements read and write
        self._formulas: dict[object, Expr] = {}

        writes = Counter(tensor.buffer for op in forward for tensor in op.writes)
        statements = [op for op in forward if isinstance(op, Statement)]
        loaded = {x.identity: x.buffer for op in backward if isinstance(op, Statement) for x in op.reads}
        stored = set(loaded.values())
        stored |= {x.buffer for op in statements if op.kind == "moments" for x in op.reads}
        chain_owners: dict[object, int] = {}
        for statement in statements:
            operand, result = _sole_operand(statement), statement.result
            if (
                operand
                and writes[result.buffer] == 1
                and (operand.buffer in stored or operand.identity in chain_owners)
            ):
                owner = chain_owners[result.identity] = chain_owners.get(operand.identity, statement.owner)
                own = substituted(statement.expr, lambda leaf: self._steady(leaf, owner))  # noqa: B023
                self._formulas[result.identity] = formula = self._recalled(own)
                if result.identity in loaded:
                    self.statements.append(_rewritten(statement, formula))
                    self.involved |= {result.buffer, *(leaf.buffer for leaf in leaves(formula))}

    def _steady(self, tensor: Tensor, owner: int) -> Tensor:
        if not tensor.buffer.external:
            return tensor
        copy = Tensor.empty(tensor.shape)
        self.copies.append(Statement(copy, "store", tensor, copy.shape))
        self.copies[-1].owner = owner
        return copy.view(copy.shape, (0 if is_one(size) else 1 for size in copy.shape))

    def _recalled(self, expr: Expr | float) -> Expr:
        return substituted(expr, lambda leaf: self._formulas.get(leaf.identity, leaf))  # type: ignore[no-any-return]

    def apply(self, backward: Sequence[Operation]) -> list[Operation]:
        """The operations, with a formula in place of each load of a recomputed tensor."""
        return [
            _rewritten(op, self._recalled(op.expr))
            if isinstance(op, Statement) and any(x.buffer in self.involved for x in op.reads)
            else op
            for op in backward
        ]
