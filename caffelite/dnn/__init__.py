"""OpenCV 4's interface to Caffe models, which OpenCV 5 dropped. `install()` puts it back into `cv2`."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from caffelite.dnn.custom import registerLayer, unregisterLayer
from caffelite.dnn.net import Layer, Net
from caffelite.errors import CaffeError
from caffelite.formats.prototxt import parse_net, read_net
from caffelite.formats.text import decode

__all__ = ["Layer", "Net", "install", "readNet", "readNetFromCaffe", "registerLayer", "unregisterLayer"]

DNN_BACKEND_DEFAULT, DNN_BACKEND_OPENCV, DNN_TARGET_CPU = 0, 3, 0


def _path_or_bytes(source: Any) -> str | bytes:
    if source is None or isinstance(source, (str, os.PathLike)):
        return os.fspath(source or "")
    try:
        return memoryview(source).tobytes()
    except TypeError:
        raise CaffeError(f"give a path or a buffer of bytes, not {type(source).__name__}") from None


def readNetFromCaffe(
    prototxt: Any = None, caffeModel: Any = None, *, bufferProto: Any = None, bufferModel: Any = None
) -> Net:
    """A net from a prototxt and its weights, each a path or a buffer of bytes."""
    text = _path_or_bytes(prototxt if bufferProto is None else bufferProto)
    weights = _path_or_bytes(caffeModel if bufferModel is None else bufferModel)
    return Net(read_net(text) if isinstance(text, str) else parse_net(decode(text), "the prototxt"), weights or None)


def _caffe_sources(
    model: Any = "",
    config: Any = "",
    framework: Any = "",
    *,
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


def readNet(*arguments: Any, **named: Any) -> Net:
    """`readNet(model, config, framework="")` with the files in either order, or `readNet("caffe", weights, text)`."""
    sources = _caffe_sources(*arguments, **named)
    if sources is None:
        raise CaffeError('readNet takes a .caffemodel and a .prototxt; for other file names, add framework="caffe"')
    return readNetFromCaffe(*sources)


def install() -> None:
    """Give `cv2` its Caffe functions back. Models of other formats still go to OpenCV."""
    try:
        import cv2
    except ImportError as error:
        raise CaffeError("install() needs OpenCV; without it, call caffelite.dnn.readNetFromCaffe") from error
    if getattr(cv2.dnn, "readNetFromCaffe", None) is readNetFromCaffe:
        return
    read_other = cv2.dnn.readNet

    def read_any(*arguments: Any, **named: Any) -> Any:
        sources = _caffe_sources(*arguments, **named)
        return read_other(*arguments, **named) if sources is None else readNetFromCaffe(*sources)

    def both(ours: Callable[..., None], theirs: Callable[..., None]) -> Callable[..., None]:
        def call(*arguments: Any, **named: Any) -> None:
            ours(*arguments, **named)
            theirs(*arguments, **named)

        return call

    vars(cv2.dnn).update(readNetFromCaffe=readNetFromCaffe, readNet=read_any)
    vars(cv2).update(
        dnn_registerLayer=both(registerLayer, vars(cv2)["dnn_registerLayer"]),
        dnn_unregisterLayer=both(unregisterLayer, vars(cv2)["dnn_unregisterLayer"]),
    )
