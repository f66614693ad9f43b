"""The methods of OpenCV 4's `dnn.Net`."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from caffelite.blob import Array, Shape, checked_shape
from caffelite.dnn import constants, dumps
from caffelite.dnn.errors import methods_with_opencv_errors
from caffelite.dnn.graph import Graph
from caffelite.dnn.inputs import as_array
from caffelite.dnn.layer import Layer
from caffelite.dnn.measures import Measure, measure
from caffelite.dnn.runner import Runner
from caffelite.errors import CaffeError, require, suggestion
from caffelite.formats.atomic import atomic_path
from caffelite.formats.text import PathLike
from caffelite.support.log import log

INPUT_TYPE = "__NetInputLayer__"
_NOT_QUANTIZED = "caffelite has no 8-bit nets. Export the model to ONNX, and quantize that"


class AsyncArray:
    """What `forwardAsync` returns. Its result is ready at once."""

    def __init__(self, result: Array) -> None:
        self._result: Array | None = result

    def get(self, timeoutNs: float | None = None, dst: object = None) -> Any:
        return (True, self._result) if isinstance(timeoutNs, (int, float)) else self._result

    def valid(self) -> bool:
        return self._result is not None

    def wait_for(self, timeoutNs: float) -> bool:
        return True

    def release(self) -> None:
        self._result = None


@functools.cache
def _say_it_runs_on_the_cpu(device: str) -> None:
    log.warning("%s was asked for; caffelite runs Caffe models on the CPU.", device)


def _either(*spellings: Any) -> Any:
    """OpenCV's overloads have several keywords for one argument."""
    given = [value for value in spellings if value is not None]
    require(len(given) == 1, "an argument is missing, or is given twice")
    return given[0]


@methods_with_opencv_errors
class Net:
    """What `readNetFromCaffe` returns. Threads may share it: they take turns, each with its own inputs."""

    def __init__(self, graph: Graph, weights: str | bytes | None = None) -> None:
        self._graph = graph
        self._runner = Runner(self._graph, weights)
        self._runner.build_as_declared()
        self._turns, self._given = self._runner.turns, self._runner.given

    def __reduce__(self) -> NoReturn:
        raise CaffeError("a net cannot be copied or pickled, as in OpenCV. Read another from its files.")

    def empty(self) -> bool:
        return False

    # Running

    def _input(self, name: str) -> str:
        if name and name not in self._graph.inputs:
            raise CaffeError(f'the net has no input "{name}".{suggestion(str(name), self._graph.inputs)}')
        return self._graph.inputs[name] if name else self._graph.input_blobs[0]

    def setInput(self, blob: ArrayLike, name: str = "", scalefactor: float = 1.0, mean: Any = 0) -> None:
        """Set an input, of any size, to `(blob - mean) * scalefactor`. `mean` has a value for each channel."""
        name, values = self._input(name), as_array(blob, "setInput")
        with self._turns.lock:
            data = self._given.claim(name, values.shape)
            data[...] = values
            if not isinstance(mean, int) or mean:
                offsets = np.ravel(mean if mean is not None else 0)
                for channel, offset in zip(np.atleast_2d(data).swapaxes(0, 1), offsets):
                    channel -= np.float32(offset)
            if scalefactor != 1 and scalefactor is not None:
                data *= np.float32(scalefactor)

    def setInputsNames(self, inputBlobNames: Sequence[str]) -> None:
        """Give the inputs other names, in order."""
        self._graph.inputs = dict(zip(inputBlobNames, self._graph.input_blobs))

    def setInputShape(self, inputName: str, shape: Sequence[int]) -> None:
        """Declare an input's shape, as the prototxt may. `setInput` takes other sizes all the same."""
        self._graph.declared[self._input(inputName)] = checked_shape(shape)

    def forward(self, names: Any = None, other: Any = None, /, **named: Any) -> Any:
        """`forward([outputName])` gives the first output of the last or the named layer.

        `forward(outBlobNames)` gives that of each, and `forward(outputBlobs, outputName)` all outputs of one layer.
        """
        if named or other is not None:
            return self._forward_spelled_out(names, other, **named)
        with self._turns.lock:
            if names is None or isinstance(names, str):
                return self._runner.run((names or "",))[0]
            if len(names) and isinstance(names[0], str):
                return self._runner.run(tuple(names))
            return self._runner.run(("",), whole=True)[0]

    def _forward_spelled_out(
        self, first: Any, second: Any, outputName: Any = None, outBlobNames: Any = None, outputBlobs: Any = ...
    ) -> Any:
        if outBlobNames is not None or (first is not None and len(first) and isinstance(first[0], str)):
            return self.forward(_either(first, outBlobNames))
        if first is None and second is None and outputBlobs is ...:
            return self.forward(outputName)
        with self._turns.lock:
            return self._runner.run((second or outputName or "",), whole=True)[0]

    def forwardAndRetrieve(self, outBlobNames: Sequence[str]) -> tuple[tuple[Array, ...], ...]:
        """All outputs of each named layer."""
        with self._turns.lock:
            return self._runner.run(tuple(outBlobNames), whole=True)

    def forwardAsync(self, outputName: str = "") -> AsyncArray:
        return AsyncArray(self.forward(outputName))

    def getPerfProfile(self) -> tuple[int, Array]:
        """The last pass's time and each layer's part of it, in OpenCV's ticks. A layer fused into another has 0."""
        with self._turns.lock:
            return self._runner.profile()

    # Layers and weights

    def getLayerNames(self) -> tuple[str, ...]:
        return tuple(layer.name for layer in self._graph.layers)

    def getLayerId(self, layer: str) -> int:
        """The layer's number, or -1 if there is no such layer."""
        return self._graph.find(layer)

    def getLayer(self, layerId: int | str | None = None, *, layerName: str | None = None) -> Layer:
        return Layer(self._runner, self._graph.checked_id(_either(layerId, layerName)))

    def getLayerTypes(self) -> tuple[str, ...]:
        return tuple(sorted({INPUT_TYPE, *(node.type for node in self._graph.nodes)}))

    def getLayersCount(self, layerType: str) -> int:
        return [INPUT_TYPE, *(layer.node.type for layer in self._graph.layers)].count(layerType)

    def getUnconnectedOutLayers(self) -> Array:
        """The ids of the layers that no other layer reads."""
        return np.array(self._graph.unconnected(), np.int32)

    def getUnconnectedOutLayersNames(self) -> tuple[str, ...]:
        return tuple(self._graph.layers[number - 1].name for number in self._graph.unconnected())

    def _blobs(self, layer: Layer, index: int) -> list[Array]:
        blobs = list(layer.blobs)
        require(0 <= index < len(blobs), f'layer "{layer.name}" has {len(blobs)} blobs, so none has the index {index}')
        return blobs

    def getParam(self, layer: int | str | None = None, numParam: int = 0, *, layerName: str | None = None) -> Array:
        return self._blobs(self.getLayer(layer, layerName=layerName), numParam)[numParam]

    def setParam(
        self, layer: int | str | None = None, numParam: int = 0, blob: Any = None, *, layerName: str | None = None
    ) -> None:
        found = self.getLayer(layer, layerName=layerName)
        with self._turns.lock:
            blobs = self._blobs(found, numParam)
            blobs[numParam] = as_array(blob, "setParam")
            found.blobs = blobs

    # Changing the graph

    def addLayer(self, name: str, type: str, dtype: int, params: Mapping[str, Any]) -> int:
        """Append a layer with the settings of its prototxt block, for `connect` to give it inputs. Returns its id."""
        with self._turns.lock:
            self._runner.discard()
            return self._graph.append(name, type, params)

    def addLayerToPrev(self, name: str, type: str, dtype: int, params: Mapping[str, Any]) -> int:
        with self._turns.lock:
            number = self.addLayer(name, type, dtype, params)
            self._graph.connect(number - 1, 0, number, 0)
            return number

    def _pin(self, pin: str) -> tuple[int, int]:
        name, _, index = pin.rpartition(".")
        if pin and self._graph.find(pin) < 0 and index.isdecimal():
            return self._graph.checked_id(name or 0), int(index)
        return self._graph.checked_id(pin or 0), 0

    def connect(self, outPin: str, inpPin: str) -> None:
        """A pin is a layer's name, with ".1" after it for its second output or input. No name means layer 0."""
        with self._turns.lock:
            self._runner.discard()
            self._graph.connect(*self._pin(outPin), *self._pin(inpPin))

    def registerOutput(self, outputName: str, layerId: int, outputPort: int) -> int:
        """Name a layer's output. From then on, such outputs are what `getUnconnectedOutLayers` lists."""
        with self._turns.lock:
            number = source = self._graph.checked_id(layerId)
            count = len(self._graph.outputs_of(source))
            require(0 <= outputPort < count, f"layer {source} has {count} outputs, so none has the index {outputPort}")
            if (self._graph.find(outputName), outputPort) != (source, 0):
                number = self.addLayer(outputName, "Identity", 0, {})
                self._graph.connect(source, outputPort, number, 0)
            return self._graph.registered_outputs.setdefault(outputName, number)

    # Measuring and describing

    def _measure(self, shapes: Any) -> list[Measure]:
        """`shapes` is one shape, or a list of them in the inputs' order. Other inputs have their present ones."""
        given = [] if not len(shapes) else shapes if np.ndim(shapes[0]) else [shapes]
        names = self._graph.input_blobs
        require(len(given) <= len(names), f"there are {len(given)} shapes for the net's {len(names)} inputs")
        with self._turns.lock:
            present = {name: blob.shape for name, blob in self._given.blobs.items()}
            return measure(self._graph, present | dict(zip(names, map(checked_shape, given))))

    def _chosen(
        self, *arguments: Any, layerId: Any = None, netInputShape: Any = None, netInputShapes: Any = None
    ) -> Any:
        if arguments and isinstance(arguments[0], (int, np.integer)):
            layerId, arguments = arguments[0], arguments[1:]
        measures = self._measure(_either(*arguments, netInputShape, netInputShapes))
        return measures if layerId is None else [measures[self._graph.checked_id(layerId)]]

    def getLayersShapes(self, netInputShapes: Any = None, *, netInputShape: Any = None) -> tuple[Array, Any, Any]:
        """The ids, and for each the shapes of the layer's inputs and of its outputs."""

        def arrays(shapes: list[Shape]) -> tuple[Array, ...]:
            return tuple(np.array(shape, np.int32) for shape in shapes)

        measures = self._measure(_either(netInputShapes, netInputShape))
        ids = np.arange(len(measures), dtype=np.int32)
        return ids, tuple(arrays(each.inputs) for each in measures), tuple(arrays(each.outputs) for each in measures)

    def getFLOPS(self, *arguments: Any, **named: Any) -> int:
        """`getFLOPS([layerId,] netInputShapes)`, by OpenCV's way of counting."""
        return sum(each.operations for each in self._chosen(*arguments, **named))

    def getMemoryConsumption(self, *arguments: Any, **named: Any) -> tuple[int, int]:
        """`getMemoryConsumption([layerId,] netInputShapes)`: the bytes of the weights, and of all outputs."""
        measures = self._chosen(*arguments, **named)
        return sum(each.weight_bytes for each in measures), sum(each.blob_bytes for each in measures)

    def dump(self) -> str:
        """The layers, with their settings and shapes, in Graphviz's language."""
        return dumps.as_dot(self._graph, self._measure([]))

    def dumpToFile(self, path: PathLike) -> None:
        _write(path, self.dump())

    def dumpToPbtxt(self, path: PathLike) -> None:
        """Write the layers in a form that Netron opens."""
        _write(path, dumps.as_pbtxt(self._graph, self._measure([])))

    # How it runs

    def setPreferableBackend(self, backendId: int) -> None:
        """There is one back end. Asking for another is no error, since programs do so whatever the machine."""
        if device := constants.OTHER_BACKENDS.get(backendId):
            _say_it_runs_on_the_cpu(device)

    def setPreferableTarget(self, targetId: int) -> None:
        """Nets run on the CPU. Asking for another device is no error, since programs do so whatever the machine."""
        if device := constants.OTHER_TARGETS.get(targetId):
            _say_it_runs_on_the_cpu(device)
        with self._turns.lock:
            self._runner.precision = "bf16" if targetId == constants.DNN_TARGET_CPU_FP16 else "float32"
            self._runner.configure()

    def setHalideScheduler(self, scheduler: str) -> None:
        """Accepted and ignored, as in an OpenCV without Halide."""

    def enableFusion(self, fusion: bool) -> None:
        """Accepted and ignored: any layer's output can be asked for, fused or not."""

    def enableWinograd(self, useWinograd: bool) -> None:
        """With False, every convolution is computed directly. Otherwise each one chooses its own algorithm."""
        with self._turns.lock:
            self._runner.uses_winograd = bool(useWinograd)
            self._runner.configure()

    def quantize(self, *arguments: Any, **named: Any) -> NoReturn:
        raise CaffeError(_NOT_QUANTIZED)

    def getInputDetails(self) -> NoReturn:
        raise CaffeError(_NOT_QUANTIZED)

    def getOutputDetails(self) -> NoReturn:
        raise CaffeError(_NOT_QUANTIZED)


def _write(path: PathLike, text: str) -> None:
    with atomic_path(path) as temporary:
        temporary.write_bytes(text.encode())
