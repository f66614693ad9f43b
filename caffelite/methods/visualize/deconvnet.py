"""Projects one activation back to the input: Zeiler and Fergus's deconvnet, guided backpropagation, or the gradient.

The work happens in a twin of the layers that lead to the blob, over the net's own weights. The twin repeats the net's
last pass and goes back through each layer's usual backward, except where the method has a rule of its own.
"""

from __future__ import annotations

from functools import partial
from typing import TypeGuard
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from caffelite.blob import Array, Blob, Shape
from caffelite.errors import CaffeError, require
from caffelite.graph.wiring import LayerInstance
from caffelite.ir import Plan, Tensor, maximum
from caffelite.layers.base import overwrite
from caffelite.layers.batch_norm import Standardising
from caffelite.layers.planned import BackwardRule, Gradients, LayerTensors, PlannedLayer, Stochastic
from caffelite.layers.traits import Trait
from caffelite.net import Net
from caffelite.proto.caffe_pb2 import NetParameter

METHODS = ("deconvnet", "guided", "gradient")
MOST_TWINS = 4  # that are kept for each net

_twins: WeakKeyDictionary[Net, dict[tuple[str, str], Twin]] = WeakKeyDictionary()


def deconvnet(
    net: Net, blob: str, channel: ArrayLike, position: ArrayLike | None = None, method: str = "deconvnet"
) -> Array:
    """What in each image of the last forward pass excited one unit, as an array shaped like the input.

    The unit is at `position`, such as (row, column), or else where the channel is strongest. `channel` and `position`
    may also be given for each image. `method` is "deconvnet", "guided" or "gradient". The net is left as it was.
    """
    twins, key = _twins.setdefault(net, {}), (blob, method)
    twin = twins[key] = twins.pop(key) if key in twins else Twin(net, blob, method)  # the last used comes last
    if len(twins) > MOST_TWINS:
        del twins[next(iter(twins))]
    twin.repeat_pass()
    return twin.project(channel, position)


class Twin:
    """A copy of the layers that `blob` comes from, whose backward pass follows `method`."""

    def __init__(self, net: Net, blob: str, method: str) -> None:
        require(method in METHODS, f'method is "{method}"; it must be one of {", ".join(METHODS)}')
        self._name, target = blob, net.engine.blob(blob)
        instances, self._sources = _lineage(net.engine.instances, target)
        require(self._sources, f'"{blob}" does not depend on any input')
        net.engine.require_weights(0, instances[-1].index + 1 if instances else 0)
        message, names = _twin_message(instances, self._sources)
        message.name = net.engine.file.source
        self._net = Net(message, net.phase, observable=False, precision=net.precision)
        self._target = self._net.blobs[names[target]]
        self._inputs = [self._net.blobs[name] for name in self._net.inputs]
        self._net.engine.watch([self._target])
        copies = [instance for instance in self._net.engine.instances[1:] if instance.message.type != "Split"]
        self._pairs = list(zip((instance for instance in instances if instance.message.type != "Split"), copies))
        for original, copy in self._pairs:
            copy.place, copy.learning = original.place, [False] * len(copy.learning)
            if isinstance(copy.layer, PlannedLayer):
                copy.backward_rule = _rule(copy.layer, method)
            elif method != "gradient" and Trait.RECTIFIER in copy.layer.traits:
                raise CaffeError(f"{copy.place}: {method} needs a layer with Trait.RECTIFIER to be a PlannedLayer")
        self._weights = [
            pair
            for original, copy in self._pairs
            if not _uses_batch_statistics(copy.layer)  # its running averages stay its own, since a pass changes them
            for pair in zip(original.layer.blobs, copy.layer.blobs)
        ]
        self._repeated: object = None

    def repeat_pass(self) -> None:
        """Run on the net's inputs with the random numbers that it drew last, unless that is done already."""
        for blob, own in self._weights:
            own.values = blob.values
        random = [(a.layer, b.layer) for a, b in self._pairs if isinstance(a.layer, Stochastic)]
        versions = [blob.values.poll() for blob, _ in self._weights]
        state = versions, [layer.get_state() for layer, _ in random]
        inputs = [(own, source.values.read(source.shape)) for own, source in zip(self._inputs, self._sources)]
        if state == self._repeated and all(np.array_equal(own.values.read(own.shape), x) for own, x in inputs):
            return
        self._repeated = None
        for layer, copy in random:
            assert isinstance(copy, Stochastic)
            copy.seed, copy.passes, copy.rank = layer.seed, max(layer.passes - 1, 0), layer.rank
        for own, values in inputs:
            overwrite(own, values)
        self._net.engine.forward()
        self._repeated = state

    def project(self, channel: ArrayLike, position: ArrayLike | None) -> Array:
        """Go back from one activation of each image, at its own value, to the first input."""
        values = self._target.values.read(self._target.shape)
        unit = _unit(self._name, values, channel, position)
        kept = np.zeros_like(values)
        kept[unit] = values[unit]
        self._target.diff[...] = kept
        self._net.engine.backward()
        return self._inputs[0].gradient.read(self._inputs[0].shape).copy()


def _lineage(instances: list[LayerInstance], target: Blob) -> tuple[list[LayerInstance], list[Blob]]:
    """The layers that lead to the blob's last value, and the tops of Input and data layers that they start from.

    A layer that works in place on such a top has replaced its values, so it counts as a part of the input.
    """
    given = [top for instance in instances if Trait.SOURCE in instance.layer.traits for top in instance.tops]
    needed, lineage = {target}, []
    for instance in reversed(instances):
        if any(top in needed and top not in given for top in instance.tops):
            lineage.append(instance)
            needed.update(instance.bottoms)
    return lineage[::-1], [blob for blob in given if blob in needed]


def _twin_message(instances: list[LayerInstance], sources: list[Blob]) -> tuple[NetParameter, dict[Blob, str]]:
    """A net of those layers, with no loss and nothing in place, and the name there of each blob's last value."""
    message = NetParameter(force_backward=True)
    names = {blob: f"input{index}" for index, blob in enumerate(sources)}
    shapes = [{"dim": blob.shape} for blob in sources]
    message.layer.add(name="input", type="Input", top=names.values(), input_param={"shape": shapes})
    for instance in instances:
        if instance.message.type == "Split":  # building the twin inserts its own Split layers
            names.update(dict.fromkeys(instance.tops, names[instance.bottoms[0]]))
            continue
        layer = message.layer.add()
        layer.CopyFrom(instance.message)
        for field in ("include", "exclude", "param", "blobs", "propagate_down"):
            layer.ClearField(field)
        layer.bottom[:] = [names[blob] for blob in instance.bottoms]
        names.update({blob: f"top{instance.index}.{slot}" for slot, blob in enumerate(instance.tops)})
        layer.top[:], layer.loss_weight[:] = [names[blob] for blob in instance.tops], [0] * len(instance.tops)
    return message, names


def _uses_batch_statistics(layer: object) -> TypeGuard[Standardising]:
    return isinstance(layer, Standardising) and not layer.uses_stored


def _rule(layer: PlannedLayer, method: str) -> BackwardRule:
    if Trait.RECTIFIER in layer.traits and method != "gradient":
        return partial(_rectified, layer.backward if method == "guided" else _unchanged)
    if method == "deconvnet" and Trait.GAIN in layer.traits:
        return _unchanged
    if method != "gradient" and _uses_batch_statistics(layer):
        # Through the batch's mean and variance, one image's unit would show in every pixel of every image.
        return layer.backward_with_fixed_statistics
    return layer.backward


def _unchanged(plan: Plan, tensors: LayerTensors, diffs: list[Tensor]) -> Gradients:
    return diffs


def _rectified(then: BackwardRule, plan: Plan, tensors: LayerTensors, diffs: list[Tensor]) -> Gradients:
    return then(plan, tensors, [plan.compute(maximum(diffs[0], 0), tensors.tops[0].order)])


def _unit(name: str, values: Array, channel: ArrayLike, position: ArrayLike | None) -> tuple[Array, ...]:
    """The index of the kept activation of each image."""
    require(values.ndim >= 2 and values.size, f'"{name}" has the shape {values.shape}, so it has no channels')
    (count, channels), size = values.shape[:2], values.shape[2:]
    images = np.arange(count)
    (chosen,) = _indices("channel", np.asarray(channel)[..., None], count, (channels,), name)
    if position is not None:
        return images, chosen, *_indices("position", np.atleast_1d(position), count, size, name)
    strongest = values[images, chosen].reshape(count, -1).argmax(1)
    return images, chosen, *(np.unravel_index(strongest, size) if size else ())


def _indices(what: str, given: Array, count: int, limits: Shape, name: str) -> Array:
    """One row for each axis, with a column for each image."""
    fits = given.shape in ((len(limits),), (count, len(limits))) and (given.dtype.kind in "iu" or not given.size)
    require(
        fits and ((given >= 0) & (given < limits)).all(),
        f'{what} is {given.squeeze().tolist()}; for "{name}" it must be whole, from 0, and below '
        f"{limits[0] if len(limits) == 1 else limits}, given once or for each of the {count} images",
    )
    return np.broadcast_to(given, (count, len(limits))).T
