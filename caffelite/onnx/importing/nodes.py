"""What converters read: one node, with the values of its inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import onnx
from onnx import helper

from caffelite.blob import Array
from caffelite.errors import require
from caffelite.onnx.importing.draft import Draft, Top, Value

Converter = Callable[[Draft, "Node"], Value | Sequence[Value]]
CONVERTERS: dict[str, Converter] = {}
_Converter = TypeVar("_Converter", bound=Converter)


def converts(*operators: str) -> Callable[[_Converter], _Converter]:
    """Register a function of a draft and a node that returns the node's outputs."""

    def add(converter: _Converter) -> _Converter:
        CONVERTERS.update(dict.fromkeys(operators, converter))
        return converter

    return add


@dataclass
class Node:
    proto: onnx.NodeProto
    opset: int
    inputs: list[Any]  # each a Top, an array, or None where it is left out
    makers: list[Node | None]  # the node that gave each input
    values: dict[str, Value]  # all that is known so far, which the body of a loop may read
    graph: onnx.GraphProto

    @property
    def operator(self) -> str:
        return self.proto.op_type

    @cached_property
    def attributes(self) -> dict[str, Any]:
        values = {own.name: helper.get_attribute_value(own) for own in self.proto.attribute}
        return {name: own.decode(errors="replace") if isinstance(own, bytes) else own for name, own in values.items()}

    @property
    def readers(self) -> set[str]:
        """The operators that read the first output, as it is or reshaped."""
        names, operators = {self.proto.output[0]}, set()
        for own in self.graph.node:
            if names.isdisjoint(own.input):
                continue
            if own.op_type in ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"):
                names.update(own.output)
            else:
                operators.add(own.op_type)
        return operators

    @property
    def x(self) -> Top:
        require(isinstance(self.inputs[0], Top), "its first input is constant and another is not")
        return self.inputs[0]

    def input(self, slot: int) -> Any:
        return self.inputs[slot] if slot < len(self.inputs) else None

    def constant(self, slot: int, what: str) -> Array:
        value = self.input(slot)
        require(value is not None, f"it lacks its {what}")
        require(not isinstance(value, Top), f"its {what} must be constant in Caffe, but here the input decides")
        return value

    def constants(self, start: int, what: str) -> list[Array]:
        """The inputs from this one on, less those that are left out."""
        return [self.constant(slot, what) for slot in range(start, len(self.inputs)) if self.inputs[slot] is not None]

    def get(self, name: str, default: Any = None, slot: int | None = None) -> Any:
        """An attribute, or the input that took its place in a later opset."""
        if slot is not None and self.input(slot) is not None:
            return self.constant(slot, name).tolist()
        return self.attributes.get(name, default)

    def number(self, name: str, default: float, slot: int) -> float:
        return np.ravel(self.get(name, default, slot)).item()

    def axis(self, default: int) -> int:
        return self._counted(self.get("axis", default))

    def axes(self, slot: int, default: Sequence[int] = ()) -> list[int]:
        return [self._counted(axis) for axis in self.get("axes", None, slot) or default]

    def _counted(self, axis: int) -> int:
        count = self.inputs[0].ndim
        require(-count <= axis < count, f"its input has the shape {self.inputs[0].shape}, and no axis {axis}")
        return axis % count

    def behind(self, *operators: str, slot: int = 0) -> Node | None:
        """Follow an input back through these operators, and after the first step always along the first input."""
        maker = self.makers[slot] if slot < len(self.makers) else None
        if maker is None or maker.operator != operators[0]:
            return None
        return maker.behind(*operators[1:]) if operators[1:] else maker
