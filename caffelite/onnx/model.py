"""Walks a net's layers, and assembles their nodes into a model."""

from __future__ import annotations

import onnx
from onnx import helper

from caffelite.blob import Blob, Shape
from caffelite.errors import CaffeError, located, require
from caffelite.net import Net
from caffelite.onnx import detection, elementwise, recurrent, shaping, spatial  # noqa: F401  (they register the converters)
from caffelite.onnx.graph import CONVERTERS, FLOAT, IR_VERSION, OPSET, Graph, Step
from caffelite.support.log import log
from caffelite.version import VERSION

LayerShapes = list[tuple[list[Shape], list[Shape]]]  # each layer's bottoms and tops


def _shapes_for(net: Net, inputs: dict[str, Shape]) -> LayerShapes:
    for name, shape in inputs.items():
        net.blobs[name].reshape(*shape)
    shapes = []
    for instance in net._wiring.instances:
        bottoms = [blob.shape for blob in instance.bottoms]
        instance.reshape()
        shapes.append((bottoms, [blob.shape for blob in instance.tops]))
    return shapes


def _at_two_batch_sizes(net: Net) -> tuple[LayerShapes, LayerShapes]:
    """Sizes that differ between the two depend on the batch. The net is left with the first."""
    declared = {name: net.blobs[name].shape for name in net.inputs}

    def batched(factor: int, divide: bool) -> dict[str, Shape]:
        return {name: shape and (factor * (1 if divide else shape[0]), *shape[1:]) for name, shape in declared.items()}

    for first, second in ((batched(2, True), batched(3, True)), (declared, batched(2, False))):
        try:
            other = _shapes_for(net, second)
            return _shapes_for(net, first), other
        except CaffeError as error:
            reason = error
    log.warning("The batch size stays fixed, since the net takes no other. %s", reason)
    shapes = _shapes_for(net, declared)
    return shapes, shapes


def _refuse_inexpressible(net: Net) -> None:
    instances = [instance for instance in net._wiring.instances if instance.message.type not in (*CONVERTERS, "Input")]
    if instances:
        kinds = ", ".join(dict.fromkeys(instance.message.type for instance in instances))
        raise CaffeError(
            f"{instances[0].place}: the export has no ONNX form for the layer types {kinds}. "
            "Export a deploy prototxt that starts with an Input layer and leaves these layers out"
        )
    require(net.inputs and net.outputs, f"{net._file.source} needs at least one input and one output")


def convert(net: Net) -> tuple[Graph, onnx.ModelProto]:
    """The graph, and the rest of the model."""
    _refuse_inexpressible(net)
    model = onnx.ModelProto(ir_version=IR_VERSION, producer_name="caffelite", producer_version=VERSION)
    model.opset_import.add(domain="", version=OPSET)
    graph = Graph(onnx.GraphProto(name=net.name or "net"), [*net.inputs, *net.outputs])
    values = {net.blobs[name]: name for name in net.inputs}
    dims: dict[Blob, list[int | str | None]] = {}
    batches: dict[tuple[int, int], str] = {}
    for instance, shapes, others in zip(net._wiring.instances, *_at_two_batch_sizes(net)):
        for blob, shape, other in zip(instance.tops, shapes[1], others[1]):
            dims[blob] = [a if a == b else batches.get((a, b)) for a, b in zip(shape, other)]
        if instance.message.type == "Input":
            for name, blob in zip(instance.message.top, instance.tops):
                if dims[blob] and not isinstance(dims[blob][0], int):
                    dims[blob][0] = "batch" if name == net.inputs[0] else f"{name}_batch"
                graph.proto.input.append(helper.make_tensor_value_info(name, FLOAT, dims[blob]))
            if len(net.inputs) == 1 and shapes[1][0]:
                batches[shapes[1][0][0], others[1][0][0]] = "batch"
            continue
        params = [blob.values.read(blob.shape) for blob in instance.layer.blobs]
        step = Step(
            graph,
            instance.index,
            instance.message.name,
            [values[b] for b in instance.bottoms],
            params,
            *shapes,
            *others,
        )
        with located(instance.place):
            tops = CONVERTERS[instance.message.type](step, instance.layer)
        values.update(zip(instance.tops, [tops] if isinstance(tops, str) else tops, strict=True))
        if instance.message.type == "DetectionOutput":
            dims[instance.tops[0]][2] = "detections"
    for name in net.outputs:
        blob = net.blobs[name]
        if values[blob] != name:
            name = graph.fresh(f"{name}_out") if name in net.inputs else name
            graph.proto.node.append(helper.make_node("Identity", [values[blob]], [name]))
        graph.proto.output.append(helper.make_tensor_value_info(name, FLOAT, dims[blob]))
    return graph, model
