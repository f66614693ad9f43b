"""Operations as text, one to a line."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from caffelite.ir.formulas import POSITIONS
from caffelite.ir.operations import Operation, Statement
from caffelite.ir.sizes import is_open
from caffelite.ir.tensor import Buffer, Formula, Tensor
from caffelite.ir.window import Window

INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|"}
INFIX |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}


class Printer:
    """Buffers go by the given names, or else by t0, t1... An open size shows its present value, and a question mark."""

    def __init__(self, names: Mapping[Buffer, str]) -> None:
        self._names, self._unnamed = {POSITIONS: "position", **names}, 0

    def line(self, op: Any) -> str:
        if isinstance(op, Statement):
            work = f"channel_{op.kind}({self._text(op.expr)})" if op.reduces else self._text(op.expr)
        else:
            values = [(field, getattr(op, field.name)) for field in fields(op) if field.name not in op.written]
            shown = [
                self._text(value) if isinstance(value, (Tensor, list, Window)) else f"{field.name}={self._text(value)}"
                for field, value in values
                if value is not None and not (isinstance(value, str) and value == field.default)
            ]
            work = f"{type(op).__name__}({', '.join(shown)})"
        assert isinstance(op, Operation)
        results = ", ".join(f"{self._text(tensor)}{self._text(list(tensor.shape))}" for tensor in op.writes)
        return f"{results} = {work}" if results else work

    def _text(self, value: Any, nested: bool = False) -> str:
        if isinstance(value, Tensor):
            if value.buffer not in self._names:
                self._names[value.buffer], self._unnamed = f"t{self._unnamed}", self._unnamed + 1
            return self._names[value.buffer]
        if isinstance(value, Formula) and value.name in INFIX:
            text = f" {INFIX[value.name]} ".join(self._text(operand, nested=True) for operand in value.operands)
            return f"({text})" if nested else text
        if isinstance(value, Formula):
            return f"{value.name}({', '.join(map(self._text, value.operands))})"
        if isinstance(value, Window):
            return ", ".join(f"{name}={'x'.join(map(self._text, own))}" for name, own in value._asdict().items())
        if isinstance(value, (list, tuple)):
            return f"[{', '.join(map(self._text, value))}]"
        if callable(value):
            return getattr(value, "__name__", "function")
        return f"{value:g}" if isinstance(value, float) else f"{value}{'?' * is_open(value)}"
