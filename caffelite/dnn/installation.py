"""Puts the Caffe interface into `cv2`. Whatever is not about a Caffe model still goes to OpenCV."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from caffelite.dnn import constants, models, wechat
from caffelite.dnn.custom import registerLayer, unregisterLayer
from caffelite.dnn.errors import opencv
from caffelite.dnn.layer import Layer
from caffelite.dnn.net import Net
from caffelite.dnn.reading import caffe_sources, readNet, readNetFromCaffe, shrinkCaffeModel
from caffelite.support import cores

_TASKS = ("Classification", "Detection", "Segmentation", "Keypoints")


def _then(theirs: Callable[..., None], ours: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(theirs)
    def call(*arguments: Any, **named: Any) -> None:
        theirs(*arguments, **named)
        ours(*arguments, *named.values())

    return call


def _follow_threads(count: int) -> None:
    """In OpenCV, 0 means one thread, and a negative count the default."""
    cores.set_threads(None if count < 0 else min(count, cores.CORES))


def _either(theirs: Any, ours: type, is_caffe: Callable[..., bool] = lambda *arguments, **named: False) -> type:
    """A class that makes and recognises both kinds of object. OpenCV crashes on freeing an object of a subclass."""

    def make(*arguments: Any, **named: Any) -> Any:
        return (ours if is_caffe(*arguments, **named) else theirs)(*arguments, **named)

    class Either(type):
        def __call__(cls, *arguments: Any, **named: Any) -> Any:
            return make(*arguments, **named) if cls is either else super().__call__(*arguments, **named)

        def __instancecheck__(cls, instance: object) -> bool:
            return issubclass(type(instance), cls)

        def __subclasscheck__(cls, other: type) -> bool:
            original = getattr(other, "_original", other)
            return (cls is either and issubclass(original, (theirs, ours))) or super().__subclasscheck__(other)

    # An object of a program's own subclass holds one of either kind, and passes calls on to it.
    def __init__(self: Any, *arguments: Any, **named: Any) -> None:
        self._held = make(*arguments, **named)

    def method(name: str) -> Any:
        @functools.wraps(getattr(theirs, name))
        def call(self: Any, *arguments: Any, **named: Any) -> Any:
            return getattr(getattr(self, "_held", self), name)(*arguments, **named)

        return call if inspect.ismethoddescriptor(getattr(theirs, name)) else getattr(theirs, name)

    members = {name: method(name) for name in dir(theirs) if not name.startswith("_")}
    members.update(__init__=__init__, __module__=theirs.__module__, _original=theirs)
    either = Either(theirs.__name__, (), members)
    return either


def _is_caffe_model(model: Any = "", config: Any = "", *, network: Any = None) -> bool:
    return isinstance(model, Net) or isinstance(network, Net) or caffe_sources(model, config) is not None


def _is_caffe_reader(*paths: Any, **named: Any) -> bool:
    """OpenCV 5's reader takes two ONNX files, where OpenCV 4's took four of Caffe's."""
    if len(paths) > 2 or any("prototxt" in name or "caffe" in name for name in named):
        return True
    return caffe_sources(*paths) is not None


def _publish(cv2: ModuleType, module: str, name: str, value: type) -> None:
    """A class has two names, such as `cv2.dnn.Net` and `cv2.dnn_Net`."""
    setattr(getattr(cv2, module), name, value)
    setattr(cv2, f"{module}_{name}", value)


def _install_reader(cv2: Any) -> None:
    reader: type = wechat.WeChatQRCode
    if hasattr(cv2, "wechat_qrcode"):
        wechat.original_reader = cv2.wechat_qrcode.WeChatQRCode
        reader = _either(cv2.wechat_qrcode.WeChatQRCode, reader, _is_caffe_reader)
    else:
        cv2.wechat_qrcode = sys.modules["cv2.wechat_qrcode"] = ModuleType("cv2.wechat_qrcode")
    _publish(cv2, "wechat_qrcode", "WeChatQRCode", reader)


def install() -> None:
    """Give `cv2` OpenCV 4's interface to Caffe models."""
    cv2: Any = opencv()
    dnn = cv2.dnn
    if getattr(dnn, "readNetFromCaffe", None) is readNetFromCaffe:
        return
    read_other = dnn.readNet

    @functools.wraps(read_other)
    def read_any(*arguments: Any, **named: Any) -> Any:
        return (read_other if caffe_sources(*arguments, **named) is None else readNet)(*arguments, **named)

    vars(dnn).update(readNetFromCaffe=readNetFromCaffe, readNet=read_any, shrinkCaffeModel=shrinkCaffeModel)
    for name in constants.__all__:
        vars(dnn).setdefault(name, getattr(constants, name))
    _publish(cv2, "dnn", "Net", _either(dnn.Net, Net))
    _publish(cv2, "dnn", "Layer", _either(dnn.Layer, Layer))
    _publish(cv2, "dnn", "Model", _either(dnn.Model, models.Model, _is_caffe_model))
    for name in (f"{task}Model" for task in _TASKS):
        _publish(cv2, "dnn", name, _either(getattr(dnn, name), getattr(models, name), _is_caffe_model))
    _install_reader(cv2)
    cv2.dnn_registerLayer = _then(cv2.dnn_registerLayer, registerLayer)
    cv2.dnn_unregisterLayer = _then(cv2.dnn_unregisterLayer, unregisterLayer)
    cv2.setNumThreads = _then(cv2.setNumThreads, _follow_threads)
    if cv2.getNumThreads() < min(cv2.getNumberOfCPUs(), cores.threads):  # the program has set it already
        _follow_threads(cv2.getNumThreads())
