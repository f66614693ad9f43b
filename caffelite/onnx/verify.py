"""Runs an exported model in ONNX Runtime, and compares it with the net's own forward pass."""

from __future__ import annotations

from importlib.util import find_spec

import numpy as np
import onnx

from caffelite.blob import Array, Blob
from caffelite.errors import CaffeError, require
from caffelite.formats.wire import piece_bytes
from caffelite.net import Net
from caffelite.onnx.graph import Graph

TOLERANCE = 1e-4
REMEDY = "Nothing was written; to export it all the same, pass --noverify"


def _run(graph: Graph, model: onnx.ModelProto, feed: dict[str, Array], inner: list[str]) -> dict[str, Array]:
    """The outputs, and the `inner` values too."""
    import onnxruntime

    count = len(graph.proto.output)
    for name in sorted(set(inner) - {output.name for output in graph.proto.output} - set(feed)):
        graph.proto.output.add(name=name)
    names, pieces = [output.name for output in graph.proto.output], graph.pieces(model)
    del graph.proto.output[count:]
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.disable_prepacking", "1")  # which a single pass would not repay
    try:
        serialized = b"".join(map(piece_bytes, pieces))
        session = onnxruntime.InferenceSession(serialized, options, providers=["CPUExecutionProvider"])
        return feed | dict(zip(names, session.run(names, feed)))
    except Exception as error:  # its errors have no base class of their own
        raise CaffeError(f"ONNX Runtime cannot run the converted net: {error}. {REMEDY}") from error


def _difference(name: str, blob: Blob, theirs: Array) -> float:
    ours = blob.values.read(blob.shape)
    require(ours.shape == theirs.shape, f'"{name}" is {ours.shape}, but {theirs.shape} in ONNX Runtime. {REMEDY}')
    unequal = (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
    scale = np.abs(ours[np.isfinite(ours)]).max(initial=np.finfo(np.float32).tiny)
    difference = float(np.abs(ours[unequal] - theirs[unequal]).max(initial=0)) / float(scale)
    require(difference <= TOLERANCE, f'in ONNX Runtime "{name}" is off by {difference:.2g} of its scale. {REMEDY}')
    return difference


def compare(net: Net, graph: Graph, model: onnx.ModelProto) -> float | None:
    """The largest difference on a random input, as a share of the scale, or None without ONNX Runtime.

    Rounding can flip a choice between near ties. So before a layer that chooses, its bottoms are compared, and our
    pass goes on from ONNX Runtime's values.
    """
    if find_spec("onnxruntime") is None:
        return None
    random, feed = np.random.default_rng(0), {}
    for name in net.inputs:
        blob = net.blobs[name]
        blob.data[...] = feed[name] = np.asarray(random.random(blob.shape) * (name not in graph.indices), np.float32)
    theirs = _run(graph, model, feed, [name for names in graph.jumps.values() for name in names])
    differences, start = [], 0
    for index, names in graph.jumps.items():
        net._run_forward(start, index)
        instance, start = net._wiring.instances[index], index
        for label, blob, name in zip(instance.message.bottom, instance.bottoms, names):
            differences.append(_difference(label, blob, theirs[name]))
            blob.data[...] = theirs[name]
    net._run_forward(start, len(net.layers))
    for name, output in zip(net.outputs, graph.proto.output):
        differences.append(_difference(name, net.blobs[name], theirs[output.name]))
    return max(differences)
