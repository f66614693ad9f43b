"""A net as OpenCV 4 shows it: layers numbered from 1 with no Input or Split among them, and outputs named by layer."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from caffelite import net as core
from caffelite.blob import Array, Blob, checked_shape
from caffelite.dnn.custom import SUFFIX, adopt_custom_layers
from caffelite.errors import CaffeError, located, require, suggestion
from caffelite.formats.prototxt import NetFile
from caffelite.graph.rules import is_included
from caffelite.graph.wiring import Site
from caffelite.layers.detection import DetectionOutput
from caffelite.log import log
from caffelite.proto.caffe_pb2 import TEST, LayerParameter, NetState

IN_PLACE = " after layer "


def _as_matrix(array: Array) -> Array:
    """OpenCV 4 has no array with fewer than two axes."""
    return array if array.ndim > 1 else array.reshape(-1, 1)


class Layer:
    """A layer's `name`, `type` and `blobs`."""

    def __init__(self, name: str, site: Site, slot: int = 0) -> None:
        self.name, self.type, self._site = name, site.message.type.removesuffix(SUFFIX), site
        self._output = (site.tops or site.bottoms)[slot]  # Silence passes its bottom on

    @property
    def blobs(self) -> tuple[Array, ...]:
        """Copies of the weights. Assign a list of arrays to change them; a bias that it leaves out becomes zero."""
        return tuple(_as_matrix(blob.values.read(blob.shape).copy()) for blob in self._site.layer.blobs)

    @blobs.setter
    def blobs(self, arrays: Sequence[ArrayLike]) -> None:
        own, given = self._site.layer.blobs, [np.asarray(array) for array in arrays]
        require(
            (given or not own) and [array.size for array in given] == [blob.count for blob in own[: len(given)]],
            f"{self._site.place} has blobs of the shapes {[blob.shape for blob in own]}, "
            f"not {[array.shape for array in given]}",
        )
        for slot, blob in enumerate(own):
            blob.data[...] = given[slot].reshape(blob.shape) if slot < len(given) else 0

    def _result(self) -> Array:
        values, layer = self._output.values.read(self._output.shape), self._site.layer
        if not isinstance(layer, DetectionOutput):
            return _as_matrix(values.copy())
        rows = values[0, 0, : 0 if values[0, 0, 0, 1] < 0 else None]
        padded = np.zeros((1, 1, (layer.keep_top_k or 0) * self._site.bottoms[0].shape[0] or len(rows) or 1, 7), "f")
        padded[0, 0, : len(rows)] = rows[np.lexsort((-rows[:, 2], rows[:, 0]))]  # by score, where SSD goes by label
        return padded


def _separate_tops(layers: Sequence[LayerParameter]) -> dict[str, str]:
    """Give each layer that works in place a top of its own, so that any layer's result can be asked for.

    Returns the last name that each renamed blob has.
    """
    latest: dict[str, str] = {}
    for index, layer in enumerate(layers):
        bottoms = list(layer.bottom)
        layer.bottom[:] = [latest.get(name, name) for name in bottoms]
        if layer.type != "Python":  # which may count on sharing the blob
            latest.update({name: f"{name}{IN_PLACE}{index}" for name in layer.top if name in bottoms})
        layer.top[:] = [latest.get(name, name) for name in layer.top]
    return latest


def _listed(sites: Sequence[Site], written: set[str]) -> list[Layer]:
    """OpenCV makes a layer of each top of a Convolution, under the top's name, and numbers names that repeat."""
    layers, seen = [], Counter[str]()
    for site in sites:
        message = site.message
        if message.name in written and message.type != "Input" and (site.tops or site.bottoms):
            by_top = message.type == "Convolution" and IN_PLACE not in message.top[0]
            for slot, name in enumerate(message.top if by_top else [message.name]):
                layers.append(Layer(f"{name}_{seen[name]}" if seen[name] else name, site, slot))
                seen[name] += 1
    return layers


def _is_warning(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.WARNING


class Net:
    """What `readNetFromCaffe` returns. Use each net from one thread at a time."""

    def __init__(self, file: NetFile, weights: str | bytes | None = None) -> None:
        state = NetState(phase=TEST, level=file.message.state.level, stage=file.message.state.stage)
        with located(file.source):
            messages = [layer for layer in file.message.layer if is_included(layer, state)]
        adopt_custom_layers(messages, weights)
        renamed = _separate_tops(messages)
        log.addFilter(_is_warning)  # OpenCV loads silently
        try:
            self._net = net = core.Net(file, TEST, weights=weights, observable=False)
        finally:
            log.removeFilter(_is_warning)

        self._layers = _listed(net._wiring.sites, {message.name for message in messages})
        require(self._layers and net.inputs, f"{file.source} needs an input and a layer; use the deploy prototxt")
        # A layer answers to OpenCV's name for it, else to the prototxt's, else to that of the blob that it writes last.
        self._ids: dict[str, int] = {}
        numbers = {layer._output: number for number, layer in enumerate(self._layers, 1)}
        for number, layer in enumerate(self._layers, 1):
            self._ids.setdefault(layer._site.message.name, number)
        self._ids.update({layer.name: number for number, layer in enumerate(self._layers, 1)})
        blobs = {name: net.blobs[renamed.get(name, name)] for name in net.blobs}
        self._outputs = {name: numbers[blob] for name, blob in blobs.items() if blob in numbers} | self._ids
        self._outputs[""] = len(self._layers)
        self._inputs = {name: net.blobs[name] for name in net.inputs} | {"": net.blobs[net.inputs[0]]}
        self._fed: set[Blob] = set()
        self._requests: dict[tuple[str, ...], tuple[list[Layer], int]] = {}
        self._ticks, self._end = 0, 0
        self._shares: tuple[object, Array] = (None, np.zeros(0))

    def empty(self) -> bool:
        return not self._layers

    def setInput(self, blob: ArrayLike, name: str = "", scalefactor: float = 1.0, mean: Any = 0) -> None:
        """Set an input, of any size, to `(blob - mean) * scalefactor`. `mean` has a value for each channel."""
        target, values = self._inputs.get(name), np.asarray(blob)
        if target is None:
            raise CaffeError(f'the net has no input "{name}".{suggestion(str(name), self._net.inputs)}')
        if values.dtype.kind not in "biuf" or not values.size or not values.ndim:
            raise CaffeError(f"setInput takes an array of numbers, not {values.dtype} of shape {values.shape}")
        if values.shape != target.shape:
            target.resize(checked_shape(values.shape))
        data = target.data
        data[...] = values
        if not isinstance(mean, int) or mean:
            for channel, offset in zip(np.atleast_2d(data).swapaxes(0, 1), np.ravel(mean if mean is not None else 0)):
                channel -= np.float32(offset)
        if scalefactor != 1:
            data *= np.float32(scalefactor)
        self._fed.add(target)

    def _request(self, names: tuple[str, ...]) -> tuple[list[Layer], int]:
        for name in names:
            if name not in self._outputs:
                raise CaffeError(f'the net has no layer "{name}".{suggestion(str(name), self._ids)}')
        require(names, "the list of layer names is empty")
        require(self._fed, "call setInput before forward")
        layers = [self._layers[self._outputs[name] - 1] for name in names]
        self._net._executor.watch(layer._output for layer in layers)
        request = self._requests[names] = layers, max(layer._site.index for layer in layers) + 1
        return request

    def forward(self, outputName: str | Sequence[str] | None = None, *, outBlobNames: Any = None) -> Any:
        """A copy of the last layer's output or of the named layer's, or a tuple of them for a list of names."""
        wanted = outBlobNames or ("" if outputName is None else outputName)
        names = (wanted,) if isinstance(wanted, str) else tuple(wanted)
        layers, self._end = self._requests.get(names) or self._request(names)
        start = time.perf_counter_ns()
        self._net._run_forward(0, self._end)
        self._ticks = time.perf_counter_ns() - start
        return layers[0]._result() if isinstance(wanted, str) else tuple([layer._result() for layer in layers])

    def getLayerNames(self) -> tuple[str, ...]:
        return tuple(layer.name for layer in self._layers)

    def getLayerId(self, layer: str) -> int:
        """The layer's number, from 1, or -1 if there is no such layer."""
        return self._ids.get(layer, -1)

    def getLayer(self, layerId: int | str) -> Layer:
        number = self.getLayerId(layerId) if isinstance(layerId, str) else int(layerId)
        if not 1 <= number <= len(self._layers):
            hint = suggestion(str(layerId), self._ids) or f" The ids run from 1 to {len(self._layers)}."
            raise CaffeError(f"the net has no layer {layerId!r}.{hint}")
        return self._layers[number - 1]

    def getParam(self, layer: int | str, numParam: int = 0) -> Array:
        blobs = self.getLayer(layer).blobs
        require(0 <= numParam < len(blobs), f"layer {layer!r} has {len(blobs)} blobs, so none has the index {numParam}")
        return blobs[numParam]

    def getUnconnectedOutLayers(self) -> Array:
        """The ids of the layers that no other layer reads."""
        unread = [set(layer._site.message.top) <= set(self._net.outputs) for layer in self._layers]
        return np.flatnonzero(unread).astype(np.int32) + 1

    def getUnconnectedOutLayersNames(self) -> tuple[str, ...]:
        return tuple(self._layers[number - 1].name for number in self.getUnconnectedOutLayers())

    def getPerfProfile(self) -> tuple[int, Array]:
        """The last pass's time and each layer's part of it, in OpenCV's ticks. A layer fused into another has 0.

        Passes are not timed layer by layer, so the parts follow from one extra pass for each input size.
        """
        if not self._ticks:
            return 0, np.zeros(len(self._layers))
        key = self._end, [blob.shape for blob in self._inputs.values()]
        if self._shares[0] != key:
            by_site = np.zeros(len(self._net.layers))
            for timing in self._net._executor.profile(lambda: self._net._run_forward(0, self._end)):
                by_site[timing.layers[0]] += timing.seconds
            seconds = by_site[[layer._site.index for layer in self._layers]]
            self._shares = key, seconds / (seconds.sum() or 1)
        return self._ticks, self._shares[1] * self._ticks

    def setPreferableBackend(self, backendId: int) -> None:
        """Accepted and ignored: there is one back end."""

    def setPreferableTarget(self, targetId: int) -> None:
        """Accepted and ignored: nets run on the CPU in float32."""
