"""Converts a net to ONNX. Each layer type has a small converter that reads the layer's resolved settings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from caffelite.errors import import_extra, require
from caffelite.formats.atomic import refuse_existing
from caffelite.formats.prototxt import NetFile
from caffelite.formats.text import PathLike
from caffelite.formats.wire import write_pieces
from caffelite.net import Net
from caffelite.proto.caffe_pb2 import TEST, NetParameter


def export_onnx(
    model: PathLike | NetParameter | NetFile,
    weights: PathLike | bytes | None,
    output: PathLike,
    *,
    inputs: Mapping[str, Sequence[int]] | None = None,
    fork: str | None = None,
    verify: bool = True,
    force: bool = False,
) -> float | None:
    """Write the net's TEST phase as an ONNX file whose batch, height and width are dynamic where the net allows.

    `inputs` replaces the shapes that the prototxt declares, and fixes their height and width. On any error, nothing is
    written. Returns the largest difference between ONNX Runtime and our own pass as a share of the output's scale, or
    None if `verify` is off or ONNX Runtime is not installed.
    """
    import_extra("onnx", "onnx", "Export to ONNX")
    from caffelite.onnx.model import convert
    from caffelite.onnx.verify import compare

    refuse_existing(output, force)
    net = Net(model, TEST, weights=weights, inputs=inputs, fork=fork)
    graph, converted = convert(net, inputs or ())
    unloaded = net.engine.unloaded
    require(weights is not None or not unloaded.fillers, "the net has layers with weights; give its weights file")
    unloaded.refuse_use(0, len(net.layers))
    difference = compare(net, graph, converted) if verify else None
    write_pieces(output, graph.pieces(converted, graph.proto))
    return difference
