"""Shapes, operations and bytes for each layer, counted as OpenCV 4 counts them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from caffelite.blob import Shape
from caffelite.dnn.graph import Graph, Listed
from caffelite.dnn.runner import detection_rows
from caffelite.graph.wiring import LayerInstance, Wiring
from caffelite.layers.detection.output import DetectionOutput
from caffelite.proto.caffe_pb2 import LRNParameter, PoolingParameter
from caffelite.support.log import quiet

# For each value of the first output.
_OPERATIONS = {
    **dict.fromkeys(("AbsVal", "HardSwish", "Log", "PReLU", "ReLU", "TanH"), 1),
    **dict.fromkeys(("ELU", "ReLU6", "Scale"), 2),
    **dict.fromkeys(("BatchNorm", "Exp", "Mish", "Sigmoid", "Swish"), 3),
    "Softmax": 4,
    "BNLL": 5,
    "MVN": 6,
}


class Measure(NamedTuple):
    inputs: list[Shape]
    outputs: list[Shape]
    operations: int = 0
    weight_bytes: int = 0

    @property
    def blob_bytes(self) -> int:
        return 4 * sum(map(math.prod, self.outputs))


def measure(graph: Graph, given: Mapping[str, Shape]) -> list[Measure]:
    """One for each id. Nothing is computed or allocated, and the net that runs stays as it is."""
    shapes = graph.input_shapes(given)
    with quiet():
        wiring = Wiring(graph.file, graph.state, shapes)
    instances, inputs = graph.pair(wiring.instances), [shapes[name] for name in graph.input_blobs]
    measures = [Measure(inputs, inputs)]
    for layer in graph.layers:
        instance = instances[layer.node]
        inputs, outputs = ([wiring.blobs[name].shape for name in names] for names in (layer.bottoms, layer.outputs))
        if isinstance(instance.layer, DetectionOutput):
            outputs = [(1, 1, detection_rows(instance) or 1, 7)]
        weights = sum(map(math.prod, layer.node.stored_shapes or instance.shapes))
        measures.append(Measure(inputs, outputs, _operations(layer, instance, inputs, outputs), 4 * weights))
    return measures


def _operations(layer: Listed, instance: LayerInstance, inputs: list[Shape], outputs: list[Shape]) -> int:
    message, values = instance.message, math.prod(outputs[0]) if outputs else 0
    match message.type.removesuffix("Depthwise"):
        case "Convolution":
            return values * (2 * math.prod(instance.shapes[0][2:]) * inputs[0][1] + 1)
        case "Deconvolution":
            return 2 * inputs[0][1] * math.prod(instance.shapes[0][2:]) * math.prod(inputs[0])
        case "InnerProduct":
            return 3 * instance.shapes[0][1] * values
        case "Pooling":
            settings = message.pooling_param
            kernel = inputs[0][2:] if settings.global_pooling else instance.layer.window_for(message, 2).kernel
            return values * (math.prod(kernel) + (settings.pool != PoolingParameter.MAX))
        case "LRN" if message.lrn_param.norm_region == LRNParameter.ACROSS_CHANNELS:
            (count, channels, *size), span = inputs[0], message.lrn_param.local_size
            once = 2 * min((span - 1) // 2, channels) + 4 * channels
            return math.prod(size) * (count * once + (2 * channels - span if (span - 1) // 2 < channels else 0))
        case "LRN":
            return values * (2 * message.lrn_param.local_size**2 + 2)
        case "Eltwise":
            return len(inputs) * values
        case "Power":
            return values * (2 if message.power_param.power == 1 else 10)
        case "PriorBox":
            return values // 2 * sum(math.prod(shape[2:]) for shape in inputs) // math.prod(inputs[0][2:])
    return values * _OPERATIONS.get(layer.node.type, 0)
