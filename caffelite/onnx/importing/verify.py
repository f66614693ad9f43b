"""Compares an imported net with what ONNX Runtime makes of the model, and finds out which sizes it takes."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from caffelite.blob import Shape
from caffelite.errors import CaffeError, located
from caffelite.formats.prototxt import net_from_message
from caffelite.net import Net
from caffelite.onnx import runtime
from caffelite.onnx.importing.model import Source
from caffelite.onnx.importing.naming import Converted
from caffelite.onnx.runtime import Values
from caffelite.proto.caffe_pb2 import TEST

# The bottoms that take whole numbers, each with a bound below which all are valid.
INDICES = {
    "Embed": (0, 2),
    "LSTM": (1, 2),
    "RNN": (1, 2),
    "BatchReindex": (1, 1),
    "Upsample": (1, 1),
    "ROIPooling": (1, 1),
}
CHOOSING = ("ArgMax", "Threshold", "CTCGreedyDecoder")
FLIPPED = 0.01  # the share of an output that near ties may change, in a net that chooses
FIXED_BATCH = "Keep the batch size: at another, the net fails or differs from the model."
FIXED_SIZE = "Keep the height and width: at others, the net fails or differs from the model. Import anew with --input."
SOME_SIZES = "The height and width may change by multiples of 32. At others, the net fails or differs from the model."


def build(converted: Converted, path: str) -> Net:
    net = Net(net_from_message(converted.message, f"the net made from {path}"), TEST, observable=False)
    for layer, arrays in zip(converted.message.layer, converted.weights):
        for blob, array in zip(net.params.get(layer.name, ()), arrays, strict=True):
            if blob.count != array.size:
                raise CaffeError(f'{path}: the weights of "{layer.name}" are {array.shape}, but must be {blob.shape}')
            blob.data[...] = array.reshape(blob.shape)
    return net


class _Check:
    def __init__(self, net: Net, converted: Converted, source: Source) -> None:
        self.net, self.inputs, self.random = net, source.inputs, np.random.default_rng(0)
        self.run, layers = runtime.runner(source.path, optimised=False), converted.message.layer
        self.states = [(instance.layer, instance.layer.get_state()) for instance in net.engine.instances]
        chooses = any(own.type in CHOOSING or (own.type == "Pooling" and own.top[1:]) for own in layers)
        self.outliers = FLIPPED * chooses
        self.bounds = {
            name: 256 if own.dtype == np.uint8 else 2 for name, own in self.inputs.items() if own.dtype.kind != "f"
        }
        for own in reversed(layers):
            slot, bound = INDICES.get(own.type, (0, 0))
            if own.type in ("Reshape", "Flatten"):
                bound = self.bounds.get(own.top[0], 0)
            if bound:
                self.bounds.update(dict.fromkeys(own.bottom[slot : slot + 1], bound))

    def example(self, shapes: Mapping[str, Shape]) -> tuple[Values, Values]:
        """Random inputs, and the model's outputs. A model that is undefined below 0 gets no such values."""
        feed = {}
        for name, own in self.inputs.items():
            bound, shape = self.bounds.get(name), shapes[name]
            values = self.random.integers(bound, size=shape) if bound else self.random.normal(size=shape)
            feed[name] = np.asarray(values, own.dtype)
        outputs = self.run(feed)
        if not all(np.isfinite(own).all() for own in outputs.values()):
            feed = {name: np.abs(values) for name, values in feed.items()}
            outputs = self.run(feed)
        return feed, outputs

    def difference(self, feed: Values, theirs: Values) -> float:
        for layer, state in self.states:  # the model's recurrent nodes start afresh in each run
            layer.set_state(state)
        for name, values in feed.items():
            self.net.blobs[name].reshape(*values.shape)
            self.net.blobs[name].data[...] = values
        ours = self.net.forward()
        return max(
            runtime.difference(name, (ours | feed)[name], np.asarray(own, np.float32), self.outliers)
            for name, own in theirs.items()
        )

    def agrees(self, feed: Values, theirs: Values) -> bool:
        try:
            self.difference(feed, theirs)
        except CaffeError:
            return False
        return True

    def follows(self, steps: Mapping[int, int]) -> bool:
        """Whether the net agrees once the dynamic ones of these axes grow, if the model itself takes that size."""
        shapes = {
            name: tuple(size + steps.get(axis, 0) * (axis in own.dynamic) for axis, size in enumerate(own.shape))
            for name, own in self.inputs.items()
        }
        try:
            example = self.example(shapes)
        except CaffeError:
            return True
        return self.agrees(*example)


def _stacked(first: Values, second: Values) -> Values:
    return {name: np.concatenate(np.atleast_1d(first[name], second[name])) for name in first}


def compare(net: Net, converted: Converted, source: Source) -> tuple[float | None, list[str]]:
    """The largest difference as a share of the scale, or None without ONNX Runtime, and the limits on sizes."""
    if not runtime.is_installed():
        return None, []
    shapes, limits = {name: own.shape for name, own in source.inputs.items()}, []
    with located(source.path):
        check = _Check(net, converted, source)
        example = check.example(shapes)
        difference = check.difference(*example)
        if any(0 in own.dynamic for own in source.inputs.values()):
            takes_batches = check.follows({0: 1})
        else:
            takes_batches = check.agrees(*map(_stacked, example, check.example(shapes)))
    if not takes_batches:
        limits.append(FIXED_BATCH)
    if source.has_open_size:
        if not check.follows({2: 32, 3: 64, 4: 32}):
            limits.append(FIXED_SIZE)
        elif not (check.follows({2: 13, 3: 18, 4: 7}) and check.follows({2: 8, 3: 3, 4: 2})):
            limits.append(SOME_SIZES)
    for name, shape in shapes.items():
        net.blobs[name].reshape(*shape)
    return difference, limits
