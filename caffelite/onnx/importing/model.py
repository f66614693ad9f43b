"""Reads an ONNX file, and walks its nodes."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, inliner, numpy_helper

from caffelite.blob import Shape
from caffelite.errors import CaffeError, located, require, suggestion
from caffelite.formats.text import PathLike
from caffelite.methods.record import Record
from caffelite.onnx import metadata
from caffelite.onnx.importing import (  # noqa: F401  (they register the converters)
    activations,
    arithmetic,
    choosing,
    pooling,
    products,
    recurrent,
    reductions,
    resizing,
    shaping,
)
from caffelite.onnx.importing.draft import Draft, Top, Value
from caffelite.onnx.importing.naming import Converted, named, scope_of
from caffelite.onnx.importing.nodes import CONVERTERS, Node
from caffelite.onnx.importing.tidying import tidied
from caffelite.support.log import log

STANDARD = ("", "ai.onnx")
USUAL_SIZE = 224
RANDOM = ("RandomNormal", "RandomUniform", "RandomNormalLike", "RandomUniformLike", "Bernoulli", "Multinomial")


@dataclass
class Input:
    shape: Shape
    dtype: np.dtype[Any]
    dynamic: list[int]  # the axes


@dataclass
class Source:
    path: str
    proto: onnx.ModelProto
    inputs: dict[str, Input]
    record: Record | None

    @property
    def has_open_size(self) -> bool:
        return any(axis > 1 for own in self.inputs.values() for axis in own.dynamic)


def read(model: PathLike, shapes: Mapping[str, Sequence[int]]) -> Source:
    path = os.fspath(model)
    try:
        proto = onnx.load(path, "protobuf")
    except DecodeError:
        raise CaffeError(f"{path} is not an ONNX model, or it is cut short") from None
    except (onnx.checker.ValidationError, ValueError) as error:
        raise CaffeError(f"{path}: cannot read the weights that it keeps in another file: {error}") from None
    require(proto.graph.output and proto.opset_import, f"{path} is not an ONNX model, or it is cut short")
    if proto.functions:
        proto = inliner.inline_local_functions(proto)
    stored = {own.name for own in proto.graph.initializer}
    declared = {own.name: own for own in proto.graph.input if own.name not in stored}
    with located(path):
        require(declared, "the model has no input")
        for name in shapes:
            require(name in declared, f'it has no input "{name}", only {list(declared)}.{suggestion(name, declared)}')
        remembered, record = metadata.noted(proto)
        inputs = {name: _input(own, shapes.get(name), remembered.get(name)) for name, own in declared.items()}
    return Source(path, proto, inputs, record)


def _input(info: onnx.ValueInfoProto, given: Sequence[int] | None, remembered: Sequence[int] | None) -> Input:
    name, tensor = info.name, info.type.tensor_type
    require(tensor.elem_type not in (0, onnx.TensorProto.STRING), f'the input "{name}" is no tensor of numbers')
    remedy = f"give its shape, as in --input {name}=1,3,224,224"
    require(given or tensor.HasField("shape"), f'the input "{name}" has no declared shape; {remedy}')
    sizes = [max(own.dim_value, 0) for own in tensor.shape.dim] if tensor.HasField("shape") else [0] * len(given or ())
    dynamic, shape = [axis for axis, size in enumerate(sizes) if not size], given or remembered or ()
    if given:
        fits = len(given) == len(sizes) and all(size in (0, own) for size, own in zip(sizes, given))
        pattern = ",".join(str(size or "any") for size in sizes)
        require(fits and min(given) > 0, f'the input "{name}" has the shape {pattern}, which {tuple(given)} is not')
    elif len(shape) != len(sizes):
        is_image = len(sizes) == 4 and sizes[1] > 0
        require(is_image or dynamic in ([], [0]), f'the input "{name}" has the dynamic axes {dynamic}; {remedy}')
        shape = [size or (USUAL_SIZE if axis else 1) for axis, size in enumerate(sizes)]
        if any(dynamic):
            log.warning('The size of "%s" is dynamic, so it gets %d x %d. --input sets another.', name, *shape[2:])
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    return Input(tuple(size or int(own) for size, own in zip(sizes, shape)), dtype, dynamic)


def _reads(proto: onnx.NodeProto) -> Iterator[str]:
    yield from proto.input
    for attribute in proto.attribute:
        for inner in attribute.g.node:
            yield from _reads(inner)


def _needed(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    wanted, needed = {own.name for own in graph.output}, []
    for proto in reversed(graph.node):
        if not wanted.isdisjoint(proto.output):
            wanted.update(filter(None, _reads(proto)))
            needed.append(proto)
    return needed[::-1]


def _computed(node: Node) -> Iterable[Value]:
    """The outputs of a node whose inputs are all known."""
    from onnx.reference import ReferenceEvaluator

    graph = onnx.GraphProto(node=[node.proto], output=[{"name": name} for name in node.proto.output])
    feed = dict(zip(node.proto.input, node.inputs))
    with np.errstate(all="ignore"):
        return map(np.asarray, ReferenceEvaluator(graph, opsets={"": node.opset}).run(None, feed))


class _Walk:
    def __init__(self, source: Source, draft: Draft) -> None:
        self.path, self.draft = source.path, draft
        self.opset = max((own.version for own in source.proto.opset_import if own.domain in STANDARD), default=1)
        self.values: dict[str, Value] = {name: draft.input(own.shape) for name, own in source.inputs.items()}
        self.makers: dict[str, Node | None] = {}

    def value(self, name: str) -> Value:
        require(name in self.values, f'no earlier node gives "{name}"')
        return self.values[name]

    def graph(self, graph: onnx.GraphProto) -> list[Value]:
        for own in graph.initializer:
            try:
                self.values[own.name] = numpy_helper.to_array(own)
            except (ValueError, TypeError, KeyError) as error:
                raise CaffeError(f'the weights "{own.name}" are damaged: {error}') from None
        for proto in _needed(graph):
            with located(f'{self.path}: node "{proto.name or proto.output[0]}" ({proto.op_type})'):
                inputs = [self.value(name) if name else None for name in proto.input]
                node = Node(proto, self.opset, inputs, list(map(self.makers.get, proto.input)), self.values, graph)
                self.draft.scope = scope_of(proto)
                try:
                    outputs = list(self.outputs(node))
                except CaffeError:
                    raise
                except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
                    shapes = [own.shape for own in inputs if own is not None]
                    raise CaffeError(f"its settings do not fit inputs of the shapes {shapes}: {error}") from error
                self.values.update(zip(proto.output, outputs))
                maker = node.makers[0] if proto.op_type == "Identity" else node
                self.makers.update(dict.fromkeys(filter(None, proto.output), maker))
        return [self.value(own.name) for own in graph.output]

    def outputs(self, node: Node) -> Iterable[Value]:
        operator = node.operator
        require(node.proto.domain in STANDARD, f'it is from the domain "{node.proto.domain}", not from standard ONNX')
        if operator in ("Identity", "Dropout"):
            return node.inputs[:1]
        if operator == "Constant" and "value" in node.attributes:
            return [numpy_helper.to_array(node.attributes["value"])]
        if operator == "Shape":
            return [np.array(node.inputs[0].shape[node.get("start") : node.get("end")], np.int64)]
        if operator == "Size":
            return [np.array(math.prod(node.inputs[0].shape), np.int64)]
        if operator == "If":
            return self.graph(node.attributes["then_branch" if node.constant(0, "condition") else "else_branch"])
        if operator == "CastLike" and not isinstance(node.inputs[0], Top) and isinstance(node.inputs[1], Top):
            return [node.inputs[0].astype(np.float32)]
        if operator not in RANDOM and not any(isinstance(self.values.get(name), Top) for name in _reads(node.proto)):
            return _computed(node)
        require(operator in CONVERTERS, "Caffe's layers cannot express this operator")
        outputs = CONVERTERS[operator](self.draft, node)
        return [outputs] if isinstance(outputs, (Top, np.ndarray)) else outputs


def convert(source: Source, prefers_forks: bool) -> Converted:
    draft, graph = Draft(prefers_forks, source.has_open_size), source.proto.graph
    with located(source.path):
        walk = _Walk(source, draft)
        inputs = {name: draft.top(value) for name, value in walk.values.items()}
        values = walk.graph(graph)
        draft.scope = ""
        outputs = {own.name: draft.top(value) for own, value in zip(graph.output, values)}
        layers, outputs = tidied(draft.layers, inputs, outputs)
        return named(Path(source.path).stem, layers, inputs, outputs)
