"""OpenCV 4's functions for Caffe's files."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from google.protobuf.message import DecodeError

from caffelite.dnn import custom
from caffelite.dnn.errors import with_opencv_errors
from caffelite.dnn.graph import Graph
from caffelite.dnn.net import Net
from caffelite.dnn.other_settings import lift_other_settings
from caffelite.errors import CaffeError, require
from caffelite.formats.atomic import atomic_path
from caffelite.formats.blobs import blob_to_array
from caffelite.formats.prototxt import parse_net, read_net, with_fork
from caffelite.formats.text import PathLike, decode, open_input, read_text
from caffelite.formats.upgrade import upgrade_net
from caffelite.proto.caffe_pb2 import BlobProto, NetParameter

LARGEST_HALF = 65504


def _path_or_bytes(source: Any) -> str | bytes:
    if source is None or isinstance(source, (str, os.PathLike)):
        return os.fspath(source or "")
    try:
        return bytes(source if isinstance(source, (bytes, list, tuple)) else memoryview(source))
    except (TypeError, ValueError):
        raise CaffeError(f"give a path or a buffer of bytes, not {type(source).__name__}") from None


def _read_graph(prototxt: str | bytes, fork: str) -> Graph:
    if isinstance(prototxt, str) and not custom.registered:
        return Graph(with_fork(read_net(prototxt), fork))
    text, source = (read_text(prototxt), prototxt) if isinstance(prototxt, str) else (decode(prototxt), "the prototxt")
    text, other_settings = lift_other_settings(text, custom.registered) if custom.registered else (text, {})
    return Graph(with_fork(parse_net(text, source), fork), other_settings)


@with_opencv_errors
def readNetFromCaffe(
    prototxt: Any = None,
    caffeModel: Any = None,
    *,
    bufferProto: Any = None,
    bufferModel: Any = None,
    fork: str = "opencv",
) -> Net:
    """A net from a prototxt and its weights, each a path or a buffer of bytes.

    Where a layer type means several things, it has OpenCV's meaning, or that of the `fork`.
    """
    text = _path_or_bytes(prototxt if bufferProto is None else bufferProto)
    weights = _path_or_bytes(caffeModel if bufferModel is None else bufferModel)
    return Net(_read_graph(text, fork), weights or None)


def caffe_sources(
    model: Any = "",
    config: Any = "",
    framework: Any = "",
    *engine: Any,
    bufferModel: Any = None,
    bufferConfig: Any = None,
    **others: Any,
) -> tuple[Any, Any] | None:
    """The prototxt and the weights among the arguments of `readNet`, or None if they are of another format."""
    if not isinstance(config, (str, os.PathLike)) and config is not None:
        framework, bufferModel, bufferConfig = model, config, framework if bufferConfig is None else bufferConfig
    if bufferModel is not None:
        return (bufferConfig, bufferModel) if str(framework or model).lower() == "caffe" else None
    first, second = (os.path.splitext(str(path))[1].lower() for path in (model, config))
    if first == ".prototxt" or second == ".caffemodel":
        return model, config
    if first == ".caffemodel" or second == ".prototxt" or str(framework).lower() == "caffe":
        return config, model
    return None


@with_opencv_errors
def readNet(*arguments: Any, **named: Any) -> Net:
    """`readNet(model, config, framework="")` with the files in either order, or `readNet("caffe", weights, text)`."""
    sources = caffe_sources(*arguments, **named)
    if sources is None:
        raise CaffeError('readNet takes a .caffemodel and a .prototxt; for other file names, add framework="caffe"')
    require(len(_path_or_bytes(sources[0])), "a .caffemodel needs its .prototxt too; give both files")
    return readNetFromCaffe(*sources)


@with_opencv_errors
def shrinkCaffeModel(src: PathLike, dst: PathLike, layersTypes: Sequence[str] = ()) -> None:
    """Copy a weights file, with 16-bit floats in the layers of these types: by default Convolution and InnerProduct."""
    with open_input(src) as file:
        try:
            net = NetParameter.FromString(file.read())
        except DecodeError:
            net = NetParameter()
    upgrade_net(net, [str(src)] * (len(net.layer) + len(net.layers)), str(src))
    require(net.layer, f"{src} is not a .caffemodel, or is damaged")
    for layer in net.layer:
        for blob in layer.blobs if layer.type in (layersTypes or ("Convolution", "InnerProduct")) else ():
            values = blob_to_array(blob)
            require(not (abs(values) > LARGEST_HALF).any(), f'{src}: layer "{layer.name}" has weights beyond 16 bits')
            del blob.data[:], blob.double_data[:]
            blob.raw_data_type, blob.raw_data = BlobProto.FLOAT16, values.astype("<f2").tobytes()
    with atomic_path(dst) as temporary:
        temporary.write_bytes(net.SerializePartialToString())
