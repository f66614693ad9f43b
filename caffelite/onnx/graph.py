"""What converters write with: an ONNX graph under construction, seen from one layer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx
from onnx import helper, numpy_helper

from caffelite.blob import Array, Shape
from caffelite.errors import require
from caffelite.formats.wire import MAX_MESSAGE_BYTES, Piece, nested

OPSET, IR_VERSION = 17, 8
FLOAT, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64
TO_THE_END = 2**62

Converter = Callable[["Step", Any], str | Sequence[str]]
CONVERTERS: dict[str, Converter] = {}
_Converter = TypeVar("_Converter", bound=Converter)


def converts(*type_names: str) -> Callable[[_Converter], _Converter]:
    """Register a function of a step and its layer that returns the names of the tops' values."""

    def add(converter: _Converter) -> _Converter:
        CONVERTERS.update(dict.fromkeys(type_names, converter))
        return converter

    return add


class Graph:
    def __init__(self, proto: onnx.GraphProto, reserved: Iterable[str]) -> None:
        self.proto, self.bytes = proto, 0
        self.weights: dict[str, Array] | None = {}  # float initializers, kept out of the message to spare copies
        self.indices: set[str] = set()  # values that must be valid indices, so a check cannot make them up
        self.jumps: dict[int, list[str]] = {}  # the inputs of the layers where a rounding error can change everything
        self._uses = Counter(reserved)

    def nested(self, name: str) -> Graph:
        """The body of a loop, whose names differ from this graph's."""
        body = Graph(onnx.GraphProto(name=name), ())
        body._uses, body.weights = self._uses, None
        return body

    def pieces(self, model: onnx.ModelProto) -> list[Piece]:
        """The file of a model that has this graph."""
        own: list[Piece] = [self.proto.SerializeToString()]
        for name, array in (self.weights or {}).items():
            header = onnx.TensorProto(name=name, dims=array.shape, data_type=FLOAT).SerializeToString()
            own += nested(onnx.GraphProto, "initializer", [header, *nested(onnx.TensorProto, "raw_data", [array])])
        return [model.SerializeToString(), *nested(onnx.ModelProto, "graph", own)]

    def fresh(self, name: str) -> str:
        unique = name
        while self._uses[unique]:
            self._uses[name] += 1
            unique = f"{name}_{self._uses[name] - 1}"
        self._uses[unique] += 1
        return unique


@dataclass
class Step:
    """One layer. Its shapes are those at one batch size, and the `other_` ones those at a second."""

    graph: Graph
    index: int
    name: str
    inputs: list[str]
    params: list[Array]
    bottoms: list[Shape]
    tops: list[Shape]
    other_bottoms: list[Shape]
    other_tops: list[Shape]

    @property
    def x(self) -> str:
        return self.inputs[0]

    def constant(self, values: Any) -> str:
        """Whole numbers become int64, and others float32."""
        array = np.asarray(values)
        array = array.astype(np.int64 if array.dtype.kind in "iu" or not array.size else np.float32, copy=False)
        self.graph.bytes += array.nbytes
        require(self.graph.bytes < MAX_MESSAGE_BYTES, "the weights up to here pass the 2 GiB that an ONNX file holds")
        name = self.graph.fresh(f"{self.name}/constant")
        if self.graph.weights is not None and array.dtype == np.float32:
            self.graph.weights[name] = array
        else:
            self.graph.proto.initializer.append(numpy_helper.from_array(array, name))
        return name

    def ops(self, kind: str, count: int, *operands: Any, **attributes: Any) -> list[str]:
        """Add a node with `count` outputs. An operand is a value's name, or else a constant."""
        inputs = [operand if isinstance(operand, str) else self.constant(operand) for operand in operands]
        outputs = [self.graph.fresh(f"{self.name}/{kind}") for _ in range(count)]
        self.graph.proto.node.append(helper.make_node(kind, inputs, outputs, outputs[0], **attributes))
        return outputs

    def op(self, kind: str, *operands: Any, **attributes: Any) -> str:
        return self.ops(kind, 1, *operands, **attributes)[0]

    def affine(self, x: str, scale: float, shift: float = 0) -> str:
        x = x if scale == 1 else self.op("Mul", x, float(scale))
        return self.op("Add", x, float(shift)) if shift else x

    def reshape(self, x: str, *dims: int) -> str:
        return self.op("Reshape", x, dims)

    def as_top(self, x: str) -> str:
        """The value in the first top's shape, of which one size may depend on the batch."""
        dims = [size if size == other else -1 for size, other in zip(self.tops[0], self.other_tops[0])]
        require(dims.count(-1) < 2, "more than one size of its top depends on the batch size")
        return self.reshape(x, *dims)

    def sized_like(self, x: str, axes: int, *rest: int) -> str:
        """A shape: the first `axes` sizes of a value, and then `rest`."""
        return self.op("Concat", self.op("Shape", x, end=axes), rest, axis=0)

    def indices(self, slot: int) -> str:
        self.graph.indices.add(self.inputs[slot])
        return self.op("Cast", self.inputs[slot], to=INT64)

    def jumps(self) -> None:
        """Declare that the tops are no continuous function of the bottoms."""
        self.graph.jumps[self.index] = self.inputs
