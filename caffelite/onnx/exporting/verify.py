"""Runs an exported model in ONNX Runtime, and compares it with the net's own forward pass."""

from __future__ import annotations

import numpy as np
import onnx

from caffelite.blob import Array, Blob
from caffelite.formats.wire import piece_bytes
from caffelite.net import Net
from caffelite.onnx import runtime
from caffelite.onnx.exporting.graph import FLOAT, Graph
from caffelite.onnx.exporting.sizes import Lengths


def _opened(graph: Graph) -> onnx.GraphProto:
    """A copy in which the made-up values are inputs, and the bottoms of the layers that choose are outputs."""
    proto = onnx.GraphProto()
    proto.CopyFrom(graph.proto)
    for node in proto.node:
        if node.output[0] in graph.made_up:
            proto.input.append(onnx.helper.make_tensor_value_info(node.output[0], FLOAT, None))
            node.output[0] = graph.fresh("replaced")
    for name in sorted({name for pairs in graph.jumps.values() for name, _ in pairs}):
        proto.output.add(name=name)
    return proto


def _difference(name: str, blob: Blob, theirs: Array) -> float:
    return runtime.difference(name, blob.values.read(blob.shape), theirs)


def _compare_at(net: Net, graph: Graph, run: runtime.Runner, lengths: Lengths) -> float:
    random, feed, value_of = np.random.default_rng(0), {}, graph.sizes.evaluator(lengths)
    for name, (admitted, open_shape) in graph.inputs.items():
        blob, shape = net.blobs[name], tuple(map(value_of, open_shape))
        blob.reshape(*shape)
        blob.data[...] = feed[name] = np.asarray(random.random(shape) * (admitted not in graph.indices), np.float32)
    for name, (open_shape, maker) in graph.made_up.items():
        feed[name] = maker(random, tuple(map(value_of, open_shape))).astype(np.float32)
    theirs, differences, start = feed | run(feed), [], 0
    for index, pairs in graph.jumps.items():
        net.engine.forward(start, index)
        instance, start = net.engine.instances[index], index + 1
        for label, blob, (computed, _) in zip(instance.message.bottom, instance.bottoms, pairs):
            differences.append(_difference(label, blob, theirs[computed]))
        for blob, (_, read) in zip(instance.bottoms, pairs):
            blob.data[...] = theirs[read]
        net.engine.forward(index, start)
        for blob, (computed, read) in zip(instance.bottoms, pairs):
            if read != computed:  # other layers may share the values
                blob.data[...] = theirs[computed]
    net.engine.forward(start, len(net.layers))
    for name, output in zip(net.outputs, graph.proto.output):
        differences.append(_difference(name, net.blobs[name], theirs[output.name]))
    return max(differences)


def compare(net: Net, graph: Graph, model: onnx.ModelProto) -> float | None:
    """The largest difference on random inputs of two sizes, as a share of the scale, or None without ONNX Runtime.

    Rounding can flip a choice between near ties. So before a layer that chooses, its bottoms are compared, and both
    engines go on from the same values: ONNX Runtime's, or for a detector ones that are made up to hold boxes.
    """
    if not runtime.is_installed():
        return None
    run, differences = runtime.runner(b"".join(map(piece_bytes, graph.pieces(model, _opened(graph))))), []
    states = [(instance.layer, instance.layer.get_state()) for instance in net.engine.instances]
    for lengths in graph.sizes.examples():
        for layer, state in states:  # the file's recurrent layers start afresh in each run
            layer.set_state(state)
        differences.append(_compare_at(net, graph, run, lengths))
    return max(differences)
