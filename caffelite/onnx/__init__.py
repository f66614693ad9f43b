"""Converts nets to ONNX and back. The `onnx` package is an extra, so it is imported only inside the two functions."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from caffelite.errors import import_extra, require
from caffelite.formats.atomic import atomic_path, refuse_existing
from caffelite.formats.prototxt import NetFile, write_prototxt
from caffelite.formats.text import PathLike
from caffelite.formats.wire import write_pieces
from caffelite.methods.record import Record, save_model
from caffelite.net import Net
from caffelite.proto.caffe_pb2 import TEST, NetParameter


@dataclass(frozen=True)
class Imported:
    """What `import_onnx` wrote."""

    model: Path
    weights: Path
    fork_layers: list[str]  # the layer types that BVLC Caffe 1.0 lacks
    difference: float | None  # from ONNX Runtime, as a share of the outputs' scale; None if unchecked
    limits: list[str]  # the changes of the inputs' sizes after which the check found that the net fails or differs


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
    from caffelite.onnx.exporting.model import convert
    from caffelite.onnx.exporting.verify import compare

    refuse_existing(output, force)
    net = Net(model, TEST, weights=weights, inputs=inputs, fork=fork)
    graph, converted = convert(net, inputs or ())
    unloaded = net.engine.unloaded
    require(weights is not None or not unloaded.fillers, "the net has layers with weights; give its weights file")
    unloaded.refuse_use(0, len(net.layers))
    difference = compare(net, graph, converted) if verify else None
    write_pieces(output, graph.pieces(converted, graph.proto))
    return difference


def import_onnx(
    model: PathLike,
    folder: PathLike,
    *,
    inputs: Mapping[str, Sequence[int]] | None = None,
    fork_layers: bool = False,
    labels: Sequence[str] | None = None,
    verify: bool = True,
    force: bool = False,
    **images: Any,
) -> Imported:
    """Write an ONNX model as `deploy.prototxt` and `weights.caffemodel` in a folder, in BVLC 1.0's layers if they do.

    `inputs` gives the sizes of dynamic axes. With `fork_layers`, one layer of a fork is used in place of several of
    BVLC's. The net remembers `labels`, and the settings of `Preprocessing` in `images`, such as `mean`, `scale` and
    `rgb`. On any error, nothing is written.
    """
    import_extra("onnx", "onnx", "Import from ONNX")
    from caffelite.onnx.importing.model import convert, read
    from caffelite.onnx.importing.verify import build, compare

    prototxt, weights = Path(folder, "deploy.prototxt"), Path(folder, "weights.caffemodel")
    for path in (prototxt, weights):
        refuse_existing(path, force)
    source = read(model, inputs or {})
    record = source.record
    if labels is not None or any(own is not None for own in images.values()):
        known = record or Record()
        record = Record(known.preprocessing.overridden(**images), labels or known.labels, known.credit)
    converted = convert(source, fork_layers)
    net = build(converted, source.path)
    if labels is not None:
        _require_fit(labels, net)
    difference, limits = compare(net, converted, source) if verify else (None, [])
    with atomic_path(prototxt) as temporary:
        if record:
            save_model(net, temporary, weights, record)
        else:
            write_prototxt(converted.message, temporary)
            net.save(weights)
        temporary.write_bytes("".join(f"# {line}\n" for line in limits).encode() + temporary.read_bytes())
    return Imported(prototxt, weights, converted.fork_layers, difference, limits)


def _require_fit(labels: Sequence[str], net: Net) -> None:
    """Only a net that gives one row of scores shows how many classes it has."""
    shape = net.blobs[net.outputs[0]].shape[1:] if len(net.outputs) == 1 else ()
    classes = math.prod(shape)
    is_row = classes > 1 and classes in shape
    require(not is_row or len(labels) == classes, f"there are {len(labels)} labels for {classes} classes")
