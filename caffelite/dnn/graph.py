"""A net's layers as OpenCV 4 lists them, which is known before any shape is: from 1, and with no Input among them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from caffelite.blob import Shape
from caffelite.dnn import custom
from caffelite.errors import CaffeError, located, require, suggestion
from caffelite.formats.prototxt import NetFile
from caffelite.formats.weights import StoredLayer
from caffelite.graph.phases import is_included, net_state
from caffelite.graph.wiring import LayerInstance
from caffelite.layers import layer_class
from caffelite.net_spec import Function
from caffelite.proto.caffe_pb2 import TEST, LayerParameter

INPUT_LAYER = "_input"
RENAMED = " after layer "

_CAFFE_TYPES = {
    "Identity": "Split",
    "Selu": "SeLu",
    "SoftMax": "Softmax",
    "ChannelsPReLU": "PReLU",
    "NormalizeBBox": "Normalize",
}
_OPENCV_TYPES = {"ConvolutionDepthwise": "Convolution", "Resample": "Resize"}


@dataclass(eq=False)
class Node:
    """A layer of the prototxt. Its weights lie in `stored` until the net is built, and in the net from then on."""

    message: LayerParameter
    place: str
    type: str  # as OpenCV shows it
    stored: StoredLayer | None = None
    stored_shapes: list[Shape] = field(default_factory=list)


class Listed(NamedTuple):
    """OpenCV makes a layer of each top of a Convolution, so several of these may share a node."""

    name: str
    node: Node
    slots: range  # of the node's tops

    @property
    def tops(self) -> list[str]:
        return self.node.message.top[self.slots.start : self.slots.stop]

    @property
    def bottoms(self) -> list[str]:
        bottoms = self.node.message.bottom
        return bottoms[self.slots.start : self.slots.stop] if self.node.message.type == "Convolution" else bottoms[:]

    @property
    def outputs(self) -> list[str]:
        """Silence passes its bottom on."""
        return self.tops or self.bottoms[:1]


def _drop_unused_settings(message: LayerParameter) -> None:
    """OpenCV never reads these, so nothing has checked them, and programs expect no files to be written."""
    for name in ("save_output_param", "visualize") if message.HasField("detection_output_param") else ():
        message.detection_output_param.ClearField(name)  # type: ignore[arg-type]
    del message.loss_weight[:], message.propagate_down[:]
    if not any(spec.name for spec in message.param):  # names tie weights together
        del message.param[:]


def _in_caffe_terms(kind: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """OpenCV's `addLayer` takes these two choices in either case, and its Softmax goes along the last axis."""
    choices = {name: settings[name].upper() for name in ("pool", "operation") if isinstance(settings.get(name), str)}
    return {**({"axis": -1} if kind == "Softmax" else {}), **settings, **choices}


class Graph:
    """Takes the file over. Each layer that works in place gets a top of its own, so that any result can be had."""

    def __init__(self, file: NetFile, other_settings: Mapping[str, Mapping[str, Any]] | None = None) -> None:
        """`other_settings` has what the schema has no field for, by the name of its custom layer."""
        self.file, self.state = file, net_state(file.message, TEST, None, None)
        self.inputs: dict[str, str] = {}  # each input's blob, by the name that `setInput` takes
        self.declared: dict[str, Shape] = {}  # by blob. Placeholders such as -1 make no shape.
        self.nodes: list[Node] = []
        self.layers: list[Listed] = []
        self.ids: dict[str, int] = {INPUT_LAYER: 0}
        self.registered_outputs: dict[str, int] = {}
        self._own_names: dict[str, int] = {}  # the prototxt's, where OpenCV has others
        self._seen = Counter[str]()
        self._latest: dict[str, str] = {}  # the blob that each name in the prototxt stands for by now
        for message, line in zip(file.message.layer, file.places):
            with located(place := f'{line}: layer "{message.name}"'):
                if not is_included(message, self.state):
                    continue
                if message.type == "Input":
                    self._add_inputs(message)
                else:
                    self._add_layer(message, place, (other_settings or {}).get(message.name, {}))
        require(self.inputs, f"{file.source} declares no input; use the model's deploy prototxt")
        require(self.layers, f"{file.source} has no layer besides its inputs")
        self.input_blobs = list(self.inputs.values())

    def _add_inputs(self, message: LayerParameter) -> None:
        shapes, tops = [tuple(shape.dim) for shape in message.input_param.shape], message.top
        require(len(shapes) in (0, 1, len(tops)), f"there are {len(shapes)} shapes for {len(tops)} tops; give one each")
        for name, shape in zip(tops, shapes * len(tops)):
            if shape and min(shape) > 0:
                self.declared[name] = shape
        for name in tops:
            self.inputs[name] = self._latest[name] = name
        message.ClearField("input_param")

    def _add_layer(self, message: LayerParameter, place: str, other_settings: Mapping[str, Any]) -> None:
        bottoms, tops, kind = list(message.bottom), list(message.top), message.type
        for name in bottoms:
            if name not in self._latest:
                hint = suggestion(name, self._latest) or f' If it is an input, add the line input: "{name}".'
                raise CaffeError(f'it reads "{name}", which no earlier layer writes.{hint}')
        message.bottom[:] = [self._latest[name] for name in bottoms]
        for name in tops:
            if name not in bottoms:
                self._latest[name] = name
            elif kind != "Python":  # which may count on sharing the blob
                self._latest[name] = f"{name}{RENAMED}{len(self.nodes)}"
        message.top[:] = [self._latest[name] for name in tops]
        _drop_unused_settings(message)
        self.nodes.append(node := Node(message, place, _OPENCV_TYPES.get(kind, kind)))
        if kind in custom.registered:
            custom.bind(message, other_settings, node)
        else:
            message.type = _CAFFE_TYPES.get(kind, kind)
        self._own_names.setdefault(message.name, len(self.layers) + 1)
        if kind == "Convolution" and tops and tops[0] not in bottoms:
            for slot, name in enumerate(tops):
                self._list(name, node, range(slot, slot + 1))
        else:
            self._list(message.name, node, range(len(tops)))

    def _list(self, name: str, node: Node, slots: range) -> None:
        self.layers.append(Listed(f"{name}_{self._seen[name]}" if self._seen[name] else name, node, slots))
        self.ids[self.layers[-1].name] = len(self.layers)
        self._seen[name] += 1

    def append(self, name: str, kind: str, settings: Mapping[str, Any]) -> int:
        """Add a layer with one top that reads nothing yet, and return its id."""
        require(name not in self.ids, f'the net has a layer "{name}" already')
        top = f"{name}{RENAMED}{len(self.nodes)}" if name in self._latest else name
        message = LayerParameter(name=name, type=_CAFFE_TYPES.get(kind, kind), top=[top], fork="opencv")
        with located(place := f'addLayer: layer "{name}"'):
            if kind not in custom.registered:
                Function(message.type, (), _in_caffe_terms(message.type, settings)).write_settings(message)
                layer_class(message.type)(message)
        message.type = kind
        self.file.message.layer.append(message)
        self.file.places.append("addLayer")
        self._add_layer(self.file.message.layer[-1], place, dict(settings))
        return len(self.layers)

    def connect(self, source: int, output: int, target: int, slot: int) -> None:
        require(source < target, "a layer can read only those that come before it")
        blobs, layer = self.outputs_of(source), self.layers[target - 1]
        require(0 <= output < len(blobs), f"layer {source} has {len(blobs)} outputs, so none has the index {output}")
        bottoms = layer.node.message.bottom
        if bottoms[slot : slot + 1] != [blobs[output]]:
            require(
                slot == len(bottoms), f'"{layer.name}" has {len(bottoms)} inputs; connect "{layer.name}.{len(bottoms)}"'
            )
            bottoms.append(blobs[output])

    def outputs_of(self, number: int) -> list[str]:
        return self.layers[number - 1].outputs if number else self.input_blobs

    def find(self, name: str) -> int:
        """A layer answers to OpenCV's name for it, and otherwise to the prototxt's. -1 stands for none."""
        return self.ids.get(name, self._own_names.get(name, -1))

    def checked_id(self, layer: int | str) -> int:
        number = self.find(layer) if isinstance(layer, str) else int(layer)
        if not 0 <= number <= len(self.layers):
            hint = suggestion(str(layer), self.ids) or f" The ids run from 0 to {len(self.layers)}."
            raise CaffeError(f"the net has no layer {layer!r}.{hint}")
        return number

    def output(self, name: str) -> tuple[Listed, list[str]]:
        """A layer and its outputs, or for a blob's name its last writer and that blob. No name means the last layer."""
        number = self.find(name) if name else len(self.layers)
        if number > 0:
            return self.layers[number - 1], self.outputs_of(number)
        for layer in self.layers[::-1]:
            if self._latest.get(name) in layer.tops:
                return layer, [self._latest[name]]
        hint = suggestion(str(name), (layer.name for layer in self.layers))
        raise CaffeError(f'the net has no layer "{name}" that computes an output.{hint}')

    def unconnected(self) -> list[int]:
        if self.registered_outputs:
            return [number for _, number in sorted(self.registered_outputs.items())]
        last_reader = {name: number for number, layer in enumerate(self.layers, 1) for name in layer.bottoms}
        numbered = enumerate(self.layers, 1)
        return [number for number, layer in numbered if all(last_reader.get(top, 0) <= number for top in layer.tops)]

    def input_shapes(self, given: Mapping[str, Shape]) -> dict[str, Shape]:
        """Those that are given, and the declared ones for the other inputs."""
        shapes = {**self.declared, **given}
        missing = ", ".join(name for name in self.input_blobs if name not in shapes)
        require(not missing, f"{self.file.source} gives no shape for {missing}; call setInput first")
        return shapes

    def pair(self, instances: Iterable[LayerInstance]) -> dict[Node, LayerInstance]:
        """Each node's layer in a built net, which also has Input and Split layers."""
        remaining = (each for each in instances if each.message.type != "Input")
        return {node: next(x for x in remaining if x.message.name == node.message.name) for node in self.nodes}
