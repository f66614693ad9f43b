"""What converters write with: an ONNX graph under construction, seen from one layer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeVar

import numpy as np
import onnx
from onnx import helper, numpy_helper

from caffelite.blob import Array, Shape
from caffelite.errors import require
from caffelite.formats.wire import MAX_MESSAGE_BYTES, Piece, nested
from caffelite.ir.sizes import Size, always_equal, is_open, key
from caffelite.onnx.exporting.sizes import OpenSizes

OPSET, IR_VERSION = 17, 8
FLOAT, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64
TO_THE_END = 2**62

Converter = Callable[["LayerWriter", Any], str | Sequence[str]]
CONVERTERS: dict[str, Converter] = {}
Maker = Callable[[np.random.Generator, Shape], Array]
_Converter = TypeVar("_Converter", bound=Converter)


def converts(*type_names: str) -> Callable[[_Converter], _Converter]:
    """Register a function of a writer and its layer that returns the names of the tops' values."""

    def add(converter: _Converter) -> _Converter:
        CONVERTERS.update(dict.fromkeys(type_names, converter))
        return converter

    return add


class Graph:
    def __init__(self, proto: onnx.GraphProto, reserved: Iterable[str], sizes: OpenSizes) -> None:
        self.proto, self.sizes, self.bytes = proto, sizes, 0
        self.weights: dict[str, Array] | None = {}  # float initializers, kept out of the message to spare copies
        self.indices: set[str] = set()  # values that must be valid indices, so a check cannot make them up
        self.inputs: dict[str, tuple[str, Shape]] = {}  # each one's value once its size is checked, and its shape
        # For the layers where a rounding error can change everything: each bottom's value as computed, and as read.
        self.jumps: dict[int, list[tuple[str, str]]] = {}
        self.made_up: dict[str, tuple[Shape, Maker]] = {}  # values that a check replaces, so that it sees detections
        self.planes: dict[str, int] = {}  # for each mask of a pooling, how many positions it chooses from
        self.sources: dict[int, tuple[str, int]] = {}  # by slot: the value and the axis that an open size is read from
        self.computed: dict[Any, str] = {}  # the values of the open sizes that have nodes
        self._uses = Counter(reserved)

    def nested(self, name: str) -> Graph:
        """The body of a loop, whose names differ from this graph's."""
        body = Graph(onnx.GraphProto(name=name), (), self.sizes)
        body._uses, body.weights = self._uses, None
        return body

    def pieces(self, model: onnx.ModelProto, proto: onnx.GraphProto) -> list[Piece]:
        """The file of a model that has this graph's weights, and the rest of `proto`."""
        own: list[Piece] = [proto.SerializeToString()]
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
class LayerWriter:
    """Adds one layer's nodes to a graph. Shapes hold open sizes, and each comparison of one limits what the file takes.

    A converter may replace `tops`, and that of an eager layer must.
    """

    graph: Graph
    index: int
    name: str
    inputs: list[str]
    params: list[Array]
    bottoms: list[Shape]
    tops: list[Shape]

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

    def size(self, size: int) -> str:
        """A vector with this one size."""
        if not isinstance(size, Size):
            return self.constant([size])
        if key(size) not in self.graph.computed:
            (slots, factor), *others = size.terms
            if others or factor != 1 or len(slots) > 1:
                value = reduce(lambda a, b: self.op("Add", a, b), (self._product(*term) for term in size.terms))
            else:
                value = self._slot(*slots)
            self.graph.computed[key(size)] = value
        return self.graph.computed[key(size)]

    def _product(self, slots: Sequence[int], factor: int) -> str:
        factors: list[Any] = [Size(self.graph.sizes, (((slot,), 1),)) for slot in slots]
        factors += [factor] * (factor != 1 or not slots)
        return reduce(lambda a, b: self.op("Mul", a, b), map(self.size, factors))

    def _slot(self, slot: int) -> str:
        if slot in self.graph.sources:
            value, axis = self.graph.sources[slot]
            return self.op("Gather", self.op("Shape", value), [axis])
        function, arguments = self.graph.sizes.origins[slot]
        a, b = map(self.size, arguments)
        if function is min:
            return self.op("Min", a, b)
        is_safe = self.graph.sizes.is_never_negative(arguments[0])  # Div rounds towards zero
        return self.op("Div", a if is_safe else self.op("Sub", a, self.op("Mod", a, b)), b)

    def _operand(self, operand: Any) -> str:
        if isinstance(operand, (list, tuple)) and any(map(is_open, operand)):
            return self.op("Concat", *map(self.size, operand), axis=0) if operand[1:] else self.size(operand[0])
        if is_open(operand):
            return self.op("Squeeze", self.size(operand), [0])
        return operand if isinstance(operand, str) else self.constant(operand)

    def ops(self, kind: str, count: int, *operands: Any, **attributes: Any) -> list[str]:
        """Add a node with `count` outputs. An operand is a value's name, a constant, or holds open sizes."""
        inputs = list(map(self._operand, operands))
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

    def as_top(self, x: str, shape: Shape = ()) -> str:
        """The value in the first top's shape. Where its own `shape` is given, more of the new one can be constant."""
        dims = [0 if always_equal(shape[axis : axis + 1], [size]) else size for axis, size in enumerate(self.tops[0])]
        last = max((axis for axis, size in enumerate(dims) if is_open(size)), default=None)
        return self.reshape(x, *(-1 if axis == last else size for axis, size in enumerate(dims)))

    def padded(self, x: str) -> str:
        """A value with the first bottom's number of axes, given the axes of 1 that the first top has beyond those."""
        more = range(len(self.bottoms[0]), len(self.tops[0]))
        return self.op("Unsqueeze", x, more) if more else x

    def by_channel(self, values: Array) -> Array:
        return values.reshape(-1, *[1] * (len(self.bottoms[0]) - 2))

    def cells(self, height: int, width: int) -> str:
        """[height, width, 1, 2]: each cell's x and y."""
        x, y = self.positions(width, 1, 1), self.positions(height, 1, 1, 1)
        return self.op("Add", self.op("Mul", x, [1.0, 0.0]), self.op("Mul", y, [0.0, 1.0]))

    def real(self, size: float) -> str:
        return self.op("Cast", [size], to=FLOAT) if is_open(size) else self.constant([float(size)])

    def positions(self, count: int, *trailing: int) -> str:
        """The floats from 0 to below `count`, with `trailing` axes after theirs."""
        if not is_open(count):
            return self.constant(np.arange(count, dtype=np.float32).reshape(-1, *trailing))
        return self.reshape(self.op("Cast", self.op("Range", 0, count, 1), to=FLOAT), -1, *trailing)

    def counted(self, x: str, axis: int) -> int:
        """An open size for an axis whose length depends on values."""
        size = self.graph.sizes.counts[len(self.graph.sources) - len(self.graph.sizes.axes)]
        self.graph.sources[self.graph.sizes.slot(size)] = x, axis
        return size

    def indices(self, slot: int) -> str:
        self.graph.indices.add(self.inputs[slot])
        return self.op("Cast", self.inputs[slot], to=INT64)

    def jumps(self, *makers: Maker | None) -> None:
        """Declare that the tops are no continuous function of the bottoms.

        A detector finds nothing in a random image. It gives `makers`, with which a check makes up its first bottoms.
        """
        computed = list(self.inputs)
        for slot, maker in enumerate(makers):
            if maker:
                self.inputs[slot] = self.op("Identity", self.inputs[slot])
                self.graph.made_up[self.inputs[slot]] = self.bottoms[slot], maker
        self.graph.jumps[self.index] = list(zip(computed, self.inputs))
