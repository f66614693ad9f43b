"""Walks a net's layers, and assembles their nodes into a model."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import onnx
from onnx import helper

from caffelite.blob import Blob, Shape
from caffelite.errors import CaffeError, located, require
from caffelite.ir.sizes import is_open, key
from caffelite.layers.planned import PlannedLayer
from caffelite.methods.record import record_of
from caffelite.net import Net
from caffelite.onnx import metadata
from caffelite.onnx.exporting import (  # noqa: F401  (they register the converters)
    detection,
    elementwise,
    normalization,
    pooling,
    recurrent,
    regions,
    resizing,
    shaping,
    spatial,
    yolo,
)
from caffelite.onnx.exporting.graph import CONVERTERS, FLOAT, IR_VERSION, OPSET, Graph, LayerWriter
from caffelite.onnx.exporting.sizes import Axis, OpenSizes
from caffelite.support.log import log
from caffelite.version import VERSION


def _refuse_inexpressible(net: Net) -> None:
    instances = [instance for instance in net.engine.instances if instance.message.type not in (*CONVERTERS, "Input")]
    if instances:
        kinds = ", ".join(dict.fromkeys(instance.message.type for instance in instances))
        raise CaffeError(
            f"{instances[0].place}: the export has no ONNX form for the layer types {kinds}. "
            "Export a deploy prototxt that starts with an Input layer and leaves these layers out"
        )
    require(net.inputs and net.outputs, f"{net.engine.file.source} needs at least one input and one output")


def _axis_name(net: Net, name: str, axis: int) -> str:
    from_the_end = len(net.blobs[name].shape) - axis
    return {1: "width", 2: "height", 3: "depth"}.get(from_the_end, f"axis{axis}") if axis else "batch"


def _admit(graph: Graph, name: str, shape: Shape, breach: int) -> str:
    """The input behind Reshapes that fail at a size that the file does not take. OpenCV ignores declared sizes."""
    writer, x = LayerWriter(graph, 0, f"{name}/wrong_input_size", [], [], [], []), name
    if is_open(breach):  # on two axes, since OpenVINO would replace one alone with -1
        x = writer.reshape(x, *[0] * (len(shape) - 2), *(size + breach for size in shape[-2:]))
    for axis, size in enumerate(shape):
        if not is_open(size):  # one axis at a time, since a Reshape only compares the products
            x = writer.reshape(x, *[0] * axis, size, *[0] * (len(shape) - axis - 1))
    return x


def _trace(net: Net, declared: Mapping[Axis, int]) -> Graph:
    """The graph with these axes open."""
    instances = [instance for instance in net.engine.instances if instance.message.type != "Input"]
    listing = [instance for instance in instances if not isinstance(instance.layer, PlannedLayer)]
    sizes = OpenSizes(declared, [instance.first_shapes[0][-2] for instance in listing])  # their tops are lists of rows
    graph = Graph(onnx.GraphProto(name=net.name or "net"), [*net.inputs, *net.outputs], sizes)
    graph.sources.update(enumerate(declared))
    values = {net.blobs[name]: graph.fresh(f"{name}/admitted") for name in net.inputs}
    shapes: dict[Blob, Shape] = {
        net.blobs[name]: tuple(sizes.axes.get((name, axis), size) for axis, size in enumerate(_declared(net, name)))
        for name in net.inputs
    }
    graph.inputs = {name: (values[net.blobs[name]], shapes[net.blobs[name]]) for name in net.inputs}
    for instance in instances:
        layer, bottoms, sizes.place = instance.layer, [shapes[blob] for blob in instance.bottoms], instance.place
        with located(instance.place):
            writer = LayerWriter(
                graph,
                instance.index,
                instance.message.name,
                [values[blob] for blob in instance.bottoms],
                [blob.values.read(blob.shape) for blob in layer.blobs],
                bottoms,
                list(map(tuple, layer.shapes(bottoms))) if isinstance(layer, PlannedLayer) else [],
            )
            tops = CONVERTERS[instance.message.type](writer, layer)
        values.update(zip(instance.tops, [tops] if isinstance(tops, str) else tops, strict=True))
        shapes.update(zip(instance.tops, writer.tops, strict=True))
    _begin(graph)
    outputs = {}
    for name in net.outputs:
        blob = net.blobs[name]
        if name not in net.inputs or values[blob] != graph.inputs[name][0]:
            name = graph.fresh(f"{name}_out") if name in net.inputs else name
            graph.proto.node.append(helper.make_node("Identity", [values[blob]], [name]))
        outputs[name] = shapes[blob]
    _declare(net, graph, outputs)
    return graph


def _declared(net: Net, name: str) -> Shape:
    """An input's shape as the net was built. A layer that works in place may have changed its blob's."""
    instance = next(own for own in net.engine.instances if name in own.message.top)
    return instance.first_shapes[list(instance.message.top).index(name)]


def _begin(graph: Graph) -> None:
    """Put the checks of the inputs' sizes in front of the layers, whose conditions are known only now."""
    layers = list(graph.proto.node)
    del graph.proto.node[:]
    graph.computed.clear()
    breach = sum(condition.breach() for condition in graph.sizes.binding_conditions())
    for name, (admitted, shape) in graph.inputs.items():
        graph.proto.node.append(helper.make_node("Identity", [_admit(graph, name, shape, breach)], [admitted]))
    graph.proto.node.extend(layers)


def _declare(net: Net, graph: Graph, outputs: Mapping[str, Shape]) -> None:
    inputs = {name: shape for name, (_, shape) in graph.inputs.items()}
    names = {key(count): f"detections{index or ''}" for index, count in enumerate(graph.sizes.counts)}
    for (name, axis), size in graph.sizes.axes.items():
        names[key(size)] = f"{name}_" * (name != net.inputs[0]) + _axis_name(net, name, axis)
    for declared, shapes in ((graph.proto.input, inputs), (graph.proto.output, outputs)):
        for name, shape in shapes.items():
            dims = [names.get(key(size)) if is_open(size) else int(size) for size in shape]
            declared.append(helper.make_tensor_value_info(name, FLOAT, dims))


def _warn_of_fixed(net: Net, fixed: Mapping[Axis, str]) -> None:
    for name, place in dict.fromkeys((name, place) for (name, _), place in fixed.items()):
        axes = [_axis_name(net, *axis) for axis, own in fixed.items() if (axis[0], own) == (name, place)]
        what = " and ".join(filter(None, (", ".join(axes[:-1]), axes[-1]))).replace("batch", "batch size")
        log.warning('%s: this layer fixes the %s of "%s", so the file takes no other.', place, what, name)


def convert(net: Net, sized: Collection[str] = ()) -> tuple[Graph, onnx.ModelProto]:
    """The graph, and the rest of the model. The `sized` inputs keep their height and width."""
    _refuse_inexpressible(net)
    declared = {
        (name, axis): size or 1
        for name in net.inputs
        for axis, size in enumerate(_declared(net, name))
        if axis == 0 or (axis > 1 and len(_declared(net, name)) > 3 and name not in sized)
    }
    graph = _trace(net, declared)
    if fixed := graph.sizes.fixed_axes():
        _warn_of_fixed(net, fixed)
        graph = _trace(net, {axis: size for axis, size in declared.items() if axis not in fixed})
    model = onnx.ModelProto(ir_version=IR_VERSION, producer_name="caffelite", producer_version=VERSION)
    model.opset_import.add(domain="", version=OPSET)
    metadata.note(model, {name: _declared(net, name) for name in net.inputs}, record_of(net))
    return graph, model
