"""A net as OpenCV 4 shows it: layers numbered from 1 with no Input or Split among them, and outputs named by layer."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from caffelite.blob import Array, Shape
from caffelite.dnn.custom import SUFFIX, adopt_custom_layers
from caffelite.dnn.inputs import Inputs
from caffelite.errors import CaffeError, located, require, suggestion
from caffelite.execution.engine import Engine
from caffelite.formats.prototxt import NetFile
from caffelite.graph.phases import is_included, net_state
from caffelite.graph.wiring import LayerInstance
from caffelite.layers.detection.output import DetectionOutput
from caffelite.proto.caffe_pb2 import TEST, LayerParameter, NetState
from caffelite.support.log import quiet
from caffelite.support.turns import Turns

IN_PLACE = " after layer "


def _as_matrix(array: Array) -> Array:
    """OpenCV 4 has no array with fewer than two axes."""
    return array if array.ndim > 1 else array.reshape(-1, 1)


class Layer:
    """A layer's `name`, `type` and `blobs`."""

    def __init__(self, name: str, engine: Engine, instance: LayerInstance, slot: int = 0) -> None:
        self.name, self.type, self._instance = name, instance.message.type.removesuffix(SUFFIX), instance
        self._engine = engine
        self._output = (instance.tops or instance.bottoms)[slot]  # Silence passes its bottom on

    @property
    def blobs(self) -> tuple[Array, ...]:
        """Copies of the weights. Assign a list of arrays to change them; a bias that it leaves out becomes zero."""
        return tuple(_as_matrix(blob.values.read(blob.shape).copy()) for blob in self._instance.layer.blobs)

    @blobs.setter
    def blobs(self, arrays: Sequence[ArrayLike]) -> None:
        own, given = self._instance.layer.blobs, [np.asarray(array) for array in arrays]
        require(
            (given or not own) and [array.size for array in given] == [blob.count for blob in own[: len(given)]],
            f"{self._instance.place} has blobs of the shapes {[blob.shape for blob in own]}, "
            f"not {[array.shape for array in given]}",
        )
        with self._engine.turns.lock:
            for slot, blob in enumerate(own):
                blob.data[...] = given[slot].reshape(blob.shape) if slot < len(given) else 0
            self._engine.unloaded.cover([self._instance])

    def _result(self) -> Array:
        values, layer = self._output.values.read(self._output.shape), self._instance.layer
        if not isinstance(layer, DetectionOutput):
            return _as_matrix(values.copy())
        rows = values[0, 0, : 0 if values[0, 0, 0, 1] < 0 else None]
        padded = np.zeros(
            (1, 1, (layer.keep_top_k or 0) * self._instance.bottoms[0].shape[0] or len(rows) or 1, 7), "f"
        )
        padded[0, 0, : len(rows)] = rows[np.lexsort((-rows[:, 2], rows[:, 0]))]  # by score, where SSD goes by label
        return padded


def _separate_tops(layers: Sequence[LayerParameter]) -> None:
    """Give each layer that works in place a top of its own, so that any layer's result can be asked for."""
    latest: dict[str, str] = {}
    for index, layer in enumerate(layers):
        bottoms = list(layer.bottom)
        layer.bottom[:] = [latest.get(name, name) for name in bottoms]
        if layer.type != "Python":  # which may count on sharing the blob
            latest.update({name: f"{name}{IN_PLACE}{index}" for name in layer.top if name in bottoms})
        layer.top[:] = [latest.get(name, name) for name in layer.top]


def _listed(engine: Engine, written: set[str]) -> list[Layer]:
    """OpenCV makes a layer of each top of a Convolution, under the top's name, and numbers names that repeat."""
    layers, seen = [], Counter[str]()
    for instance in engine.instances:
        message = instance.message
        if message.name in written and message.type != "Input" and (instance.tops or instance.bottoms):
            by_top = message.type == "Convolution" and IN_PLACE not in message.top[0]
            for slot, name in enumerate(message.top if by_top else [message.name]):
                layers.append(Layer(f"{name}_{seen[name]}" if seen[name] else name, engine, instance, slot))
                seen[name] += 1
    return layers


class _Model:
    """A built net, and the ways to find its layers."""

    def __init__(self, file: NetFile, weights: str | bytes | None, inputs: Mapping[str, Shape]) -> None:
        with quiet():  # as OpenCV is
            self.engine = engine = Engine(file, net_state(file.message, TEST, None, None), inputs, observable=False)
            engine.may_learn_afresh = False
            if weights is None:
                engine.unloaded.sources.append("")
            else:
                engine.load(weights)
        self.layers = _listed(engine, {message.name for message in file.message.layer})
        require(self.layers, f"{file.source} has no layer besides its inputs")
        # A layer answers to OpenCV's name for it, else to the prototxt's, else to that of the blob that it writes last.
        numbered = list(enumerate(self.layers, 1))
        self.ids = {layer._instance.message.name: number for number, layer in reversed(numbered)}
        self.ids.update({layer.name: number for number, layer in numbered})
        tops = {blob: name.partition(IN_PLACE)[0] for name, blob in engine.blobs.items()}
        self.outputs = {tops[layer._output]: layer for layer in self.layers if layer._output in tops}
        self.outputs.update({name: self.layers[number - 1] for name, number in self.ids.items()})
        self.outputs[""] = self.layers[-1]


class Net:
    """What `readNetFromCaffe` returns. Threads may share it: they take turns, each with its own inputs."""

    def __init__(self, file: NetFile, weights: str | bytes | None = None) -> None:
        state = NetState(phase=TEST, level=file.message.state.level, stage=file.message.state.stage)
        with located(file.source):
            messages = [layer for layer in file.message.layer if is_included(layer, state)]
        adopt_custom_layers(messages, weights)
        _separate_tops(messages)
        inputs = [message for message in messages if message.type == "Input"]
        self._inputs = [top for message in inputs for top in message.top]
        require(self._inputs, f"{file.source} declares no input; use the model's deploy prototxt")
        self._file, self._weights = file, weights
        self._unsized = {top for message in inputs if not message.input_param.shape for top in message.top}
        self._turns, self._given = Turns(), Inputs()
        self._requests: dict[tuple[str, ...], tuple[list[Layer], int]] = {}
        self._ticks, self._end, self._uses_winograd = 0, 0, True
        self._shares: tuple[object, Array] = (None, np.zeros(0))
        self._built = None if self._unsized else self._build()

    def __reduce__(self) -> NoReturn:
        raise CaffeError("a net cannot be copied or pickled, as in OpenCV. Read another from its files.")

    def _build(self) -> _Model:
        missing = ", ".join(sorted(self._unsized - set(self._given.blobs)))
        require(not missing, f"{self._file.source} gives no shape for {missing}; call setInput first")
        model = _Model(self._file, self._weights, {name: blob.shape for name, blob in self._given.blobs.items()})
        model.engine.require_exact_windows(not self._uses_winograd)
        self._given.attach(model.engine.blobs)
        return model

    @property
    def _model(self) -> _Model:
        """Where the prototxt gives an input no shape, the net is built once that input has been set."""
        if self._built is None:
            with self._turns.lock:
                self._built = self._built or self._build()
        return self._built

    def empty(self) -> bool:
        return not self._file.message.layer

    def setInput(self, blob: ArrayLike, name: str = "", scalefactor: float = 1.0, mean: Any = 0) -> None:
        """Set an input, of any size, to `(blob - mean) * scalefactor`. `mean` has a value for each channel."""
        name, values = name or self._inputs[0], np.asarray(blob)
        if name not in self._inputs:
            raise CaffeError(f'the net has no input "{name}".{suggestion(str(name), self._inputs)}')
        if values.dtype.kind not in "biuf" or not values.size or not values.ndim:
            raise CaffeError(f"setInput takes an array of numbers, not {values.dtype} of shape {values.shape}")
        with self._turns.lock:
            data = self._given.claim(name, values.shape)
            data[...] = values
            if not isinstance(mean, int) or mean:
                offsets = np.ravel(mean if mean is not None else 0)
                for channel, offset in zip(np.atleast_2d(data).swapaxes(0, 1), offsets):
                    channel -= np.float32(offset)
            if scalefactor != 1:
                data *= np.float32(scalefactor)

    def _request(self, names: tuple[str, ...]) -> tuple[list[Layer], int]:
        for name in names:
            if name not in self._model.outputs:
                raise CaffeError(f'the net has no layer "{name}".{suggestion(str(name), self._model.ids)}')
        require(names, "the list of layer names is empty")
        require(self._given.blobs, "call setInput before forward")
        layers = [self._model.outputs[name] for name in names]
        self._model.engine.watch(layer._output for layer in layers)
        request = self._requests[names] = layers, max(layer._instance.index for layer in layers) + 1
        return request

    def forward(self, outputName: str | Sequence[str] | None = None, *, outBlobNames: Any = None) -> Any:
        """A copy of the last layer's output or of the named layer's, or a tuple of them for a list of names."""
        wanted = outBlobNames or ("" if outputName is None else outputName)
        names = (wanted,) if isinstance(wanted, str) else tuple(wanted)
        with self._turns.lock:
            layers, self._end = self._requests.get(names) or self._request(names)
            self._given.bring_back()
            start = time.perf_counter_ns()
            self._model.engine.forward(0, self._end)
            self._ticks = time.perf_counter_ns() - start
            return layers[0]._result() if isinstance(wanted, str) else tuple([layer._result() for layer in layers])

    def getLayerNames(self) -> tuple[str, ...]:
        return tuple(layer.name for layer in self._model.layers)

    def getLayerId(self, layer: str) -> int:
        """The layer's number, from 1, or -1 if there is no such layer."""
        return self._model.ids.get(layer, -1)

    def getLayer(self, layerId: int | str) -> Layer:
        number = self.getLayerId(layerId) if isinstance(layerId, str) else int(layerId)
        if not 1 <= number <= len(self._model.layers):
            hint = suggestion(str(layerId), self._model.ids) or f" The ids run from 1 to {len(self._model.layers)}."
            raise CaffeError(f"the net has no layer {layerId!r}.{hint}")
        return self._model.layers[number - 1]

    def getParam(self, layer: int | str, numParam: int = 0) -> Array:
        blobs = self.getLayer(layer).blobs
        require(0 <= numParam < len(blobs), f"layer {layer!r} has {len(blobs)} blobs, so none has the index {numParam}")
        return blobs[numParam]

    def getUnconnectedOutLayers(self) -> Array:
        """The ids of the layers that no other layer reads."""
        unread = [set(layer._instance.message.top) <= set(self._model.engine.outputs) for layer in self._model.layers]
        return np.flatnonzero(unread).astype(np.int32) + 1

    def getUnconnectedOutLayersNames(self) -> tuple[str, ...]:
        return tuple(self._model.layers[number - 1].name for number in self.getUnconnectedOutLayers())

    def getPerfProfile(self) -> tuple[int, Array]:
        """The last pass's time and each layer's part of it, in OpenCV's ticks. A layer fused into another has 0.

        Passes are not timed layer by layer, so the parts follow from one extra pass for each input size.
        """
        if not self._ticks:
            return 0, np.zeros(len(self._model.layers))
        engine = self._model.engine
        with self._turns.lock:
            self._given.bring_back()
            key = self._end, [engine.blobs[name].shape for name in self._inputs]
            if self._shares[0] != key:
                by_instance = np.zeros(len(engine.instances))
                for timing in engine.profile(lambda: engine.forward(0, self._end)):
                    by_instance[timing.layers[0]] += timing.seconds
                seconds = by_instance[[layer._instance.index for layer in self._model.layers]]
                self._shares = key, seconds / (seconds.sum() or 1)
            return self._ticks, self._shares[1] * self._ticks

    def setPreferableBackend(self, backendId: int) -> None:
        """Accepted and ignored: there is one back end."""

    def setPreferableTarget(self, targetId: int) -> None:
        """Accepted and ignored: nets run on the CPU in float32."""

    def enableFusion(self, fusion: bool) -> None:
        """Accepted and ignored: any layer's output can be asked for, fused or not."""

    def enableWinograd(self, useWinograd: bool) -> None:
        """With False, every convolution is computed directly. Otherwise each one chooses its own algorithm."""
        with self._turns.lock:
            self._uses_winograd = bool(useWinograd)
            if self._built:
                self._built.engine.require_exact_windows(not useWinograd)
