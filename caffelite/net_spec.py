"""Write nets in Python.

from caffe import NetSpec, layers as L, params as P

n = NetSpec()
n.data = L.Input(shape=dict(dim=[1, 3, 32, 32]))
n.conv = L.Convolution(n.data, num_output=8, kernel_size=3)
n.pool = L.Pooling(n.conv, pool=P.Pooling.MAX, kernel_size=2, stride=2)
print(n.to_proto())
"""

from __future__ import annotations

import sys
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from google.protobuf.message import Message

from caffelite.errors import CaffeError, located, require, suggestion
from caffelite.proto import caffe_pb2


def param_name_dict() -> dict[str, str]:
    """Each layer type with settings of its own, and their field less `_param`: InnerProduct has inner_product."""
    return {
        field.message_type.name.removesuffix("Parameter"): field.name.removesuffix("_param")
        for field in caffe_pb2.LayerParameter.DESCRIPTOR.fields
        if field.name.endswith("_param") and field.message_type is not None
    }


_BORROWED_SETTINGS = {
    **dict.fromkeys(("Deconvolution", "Im2col", "ConvolutionDepthwise", "DepthwiseConvolution"), "convolution"),
    **dict.fromkeys(("SoftmaxWithLoss", "SigmoidCrossEntropyLoss"), "loss"),
    **dict.fromkeys(("LSTM", "RNN"), "recurrent"),  # LSTMParameter is that of the forks' Lstm
    **dict.fromkeys(("CtcLoss", "WarpCTCLoss"), "ctc_loss"),
    "Lstm": "lstm",
    "NdConvolution": "convolution",
    "NdPooling": "pooling",
    "ImageSegData": "image_data",
    "CTCGreedyDecoder": "ctc_decoder",
}
_SETTINGS = param_name_dict() | _BORROWED_SETTINGS


def _field_names(message: Message) -> list[str]:
    return list(message.DESCRIPTOR.fields_by_name)


def _scalar(value: Any) -> Any:
    """The value as today's protobuf takes it. Older ones let `True` and `3.0` stand for integers."""
    value = value.item() if isinstance(value, np.generic) else value
    whole = isinstance(value, bool) or (isinstance(value, float) and value.is_integer())
    return int(value) if whole else value


def _fill(message: Message, values: object) -> None:
    if isinstance(values, Message):
        message.MergeFrom(values)
    elif isinstance(values, Mapping):
        for name, value in values.items():
            assign_proto(message, name, value)
    else:
        raise TypeError(f"it takes a dict of {message.DESCRIPTOR.name}'s fields")


def assign_proto(proto: Message, name: str, val: Any) -> None:
    """Set a field. A dict fills a message, a list a repeated field, and one value stands for a list of one."""
    field = proto.DESCRIPTOR.fields_by_name.get(name)
    if field is None:
        raise CaffeError(f'{proto.DESCRIPTOR.name} has no field "{name}".{suggestion(name, _field_names(proto))}')
    target = getattr(proto, name)
    values: Any = val.tolist() if isinstance(val, np.ndarray) else val
    try:
        if hasattr(target, "extend"):
            for value in values if isinstance(values, (list, tuple, range)) else [values]:
                if field.message_type is None:
                    target.append(_scalar(value))
                else:
                    _fill(target.add(), value)
        elif field.message_type is None:
            setattr(proto, name, _scalar(values))
        else:
            _fill(target, values)
    except (TypeError, ValueError) as error:
        raise CaffeError(f"{name} cannot be {val!r}: {error}") from None


class Top:
    """Output number `n` of the layer `fn`."""

    def __init__(self, fn: Function, n: int) -> None:
        self.fn, self.n = fn, n

    def to_proto(self) -> caffe_pb2.NetParameter:
        """The net that computes this top."""
        return to_proto(self)

    def __repr__(self) -> str:
        return f"<top {self.n} of a {self.fn.type_name} layer>"


class Function:
    """One layer: its type, the tops that it reads, and its settings."""

    def __init__(self, type_name: str, inputs: Iterable[Top], params: Mapping[str, Any]) -> None:
        self.type_name, self.inputs, self.params = type_name, tuple(inputs), dict(params)
        for index, bottom in enumerate(self.inputs):
            if not isinstance(bottom, Top):
                raise TypeError(f"{type_name} input {index} is not a Top (type is {type(bottom)})")
        self.ntop: int = self.params.pop("ntop", 1)
        self.in_place: bool = self.params.pop("in_place", False)
        self.tops = tuple(Top(self, n) for n in range(self.ntop))

    def write_settings(self, layer: caffe_pb2.LayerParameter) -> None:
        """A keyword goes to the type's own message if that has such a field, and otherwise to the layer."""
        own = getattr(layer, f"{_SETTINGS[self.type_name]}_param") if self.type_name in _SETTINGS else layer
        for name, value in self.params.items():
            if name in own.DESCRIPTOR.fields_by_name and not name.endswith("param"):
                assign_proto(own, name, value)
            elif name in layer.DESCRIPTOR.fields_by_name:
                assign_proto(layer, name, value)
            else:
                nearest = suggestion(name, _field_names(own) + _field_names(layer))
                blocks = [
                    block
                    for block in _field_names(layer)
                    if block.endswith("_param") and hasattr(getattr(layer, block), name)
                ]
                elsewhere = f" It is in {' and '.join(blocks[:3])}; give such a block as a dict." if blocks else ""
                raise CaffeError(f'{self.type_name} has no setting "{name}".{nearest}{elsewhere}')


def _in_running_order(outputs: Iterable[Top | Function]) -> Iterator[Function]:
    """Each layer once, after those that it reads. The stack is our own, since nets outgrow Python's."""
    seen: set[Function] = set()
    stack = [(output.fn if isinstance(output, Top) else output, False) for output in outputs][::-1]
    while stack:
        function, inputs_done = stack.pop()
        if inputs_done:
            yield function
        elif function not in seen:
            seen.add(function)
            stack.append((function, True))
            stack += [(top.fn, False) for top in reversed(function.inputs)]


def _build(outputs: Iterable[Top | Function], names: dict[Top | Function, str]) -> caffe_pb2.NetParameter:
    unnamed: Counter[str] = Counter()

    def name_of(thing: Top | Function, type_name: str) -> str:
        if thing not in names:
            unnamed[type_name] += 1
            names[thing] = f"{type_name}{unnamed[type_name]}"
        return names[thing]

    net = caffe_pb2.NetParameter()
    written: dict[Function, caffe_pb2.LayerParameter] = {}
    for function in _in_running_order(outputs):
        kind = function.type_name
        bottoms = [written[top.fn].top[top.n] for top in function.inputs]
        tops = bottoms if function.in_place else [name_of(top, kind) for top in function.tops]
        name = name_of(function.tops[0] if function.tops else function, kind)
        layer = written[function] = net.layer.add(name=name, type=kind, bottom=bottoms, top=tops)
        with located(f'layer "{name}"'):
            require(len(tops) >= function.ntop, "in_place needs one input for each top")
            function.write_settings(layer)
    return net


def to_proto(*tops: Top) -> caffe_pb2.NetParameter:
    """The net that computes these tops, with names such as Convolution1."""
    return _build(tops, {})


class NetSpec:
    """Named tops. Assign them as attributes or items; each layer takes the name of its first top."""

    tops: OrderedDict[str, Any]

    def __init__(self) -> None:
        vars(self)["tops"] = OrderedDict()

    def __setattr__(self, name: str, top: Any) -> None:
        self.tops[name] = top

    def __getattr__(self, name: str) -> Any:
        tops = vars(self).get("tops", {})  # absent while copy and pickle rebuild the object
        if name not in tops:
            raise AttributeError(f'the net has no top "{name}".{suggestion(name, tops)}')
        return tops[name]

    def __setitem__(self, name: str, top: Any) -> None:
        self.tops[name] = top

    def __getitem__(self, name: str) -> Any:
        return self.tops[name]

    def __delitem__(self, name: str) -> None:
        del self.tops[name]

    def __contains__(self, name: object) -> bool:
        return name in self.tops

    def __iter__(self) -> Iterator[str]:
        return iter(self.tops)

    def keys(self) -> list[str]:
        return list(self.tops)

    def vals(self) -> list[Any]:
        return list(self.tops.values())

    def update(self, tops: Mapping[str, Any] | str, params: Mapping[str, Any] | None = None) -> None:
        """Add named tops or, as SSD's scripts do with `update(name, settings)`, change the settings of a layer."""
        if isinstance(tops, str):
            top = self.__getattr__(tops)
            (top.fn if isinstance(top, Top) else top).params.update(params or {})
        else:
            self.tops.update(tops)

    def to_proto(self) -> caffe_pb2.NetParameter:
        """The net that computes every named top."""
        for name, top in self.tops.items():
            if not isinstance(top, (Top, Function)):
                raise CaffeError(f'"{name}" is a {type(top).__name__}; give each name one top, as in n.a, n.b = ...')
        return _build(self.tops.values(), {top: name for name, top in self.tops.items()})


class Layers:
    """`L.Type(*bottoms, ntop=1, in_place=False, **settings)` makes a layer, and gives its top or tops."""

    def __getattr__(self, type_name: str) -> Callable[..., Any]:
        if type_name.startswith("_"):
            raise AttributeError(type_name)
        # This object has the place of the subpackage in `caffelite.layers`, so it passes on the way to its modules.
        module: Any = sys.modules.get(f"caffelite.layers.{type_name}")

        def make_layer(*bottoms: Top, **settings: Any) -> Any:
            function = Function(type_name, bottoms, settings)
            return function.tops[0] if function.ntop == 1 else function.tops or function

        return module or make_layer


class Parameters:
    """`P.Pooling.MAX` and the other constants of the layers' settings."""

    def __getattr__(self, type_name: str) -> Any:
        return getattr(caffe_pb2, f"{type_name}Parameter")


layers = Layers()
params = Parameters()
