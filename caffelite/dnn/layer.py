"""What `getLayer` returns."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from caffelite.blob import Array
from caffelite.dnn.errors import methods_with_opencv_errors
from caffelite.dnn.graph import INPUT_LAYER, Graph
from caffelite.dnn.inputs import as_array, as_matrix
from caffelite.dnn.runner import Runner
from caffelite.errors import require
from caffelite.formats.prototxt import NetFile
from caffelite.proto.caffe_pb2 import NetParameter


@methods_with_opencv_errors
class Layer:
    """A layer of a net. Layer 0 stands for the net's inputs."""

    preferableTarget = 0  # the CPU

    def __init__(self, runner: Runner, number: int) -> None:
        self._runner, self._listed = runner, runner.graph.layers[number - 1] if number else None
        self.name, self.type = (self._listed.name, self._listed.node.type) if self._listed else (INPUT_LAYER, "")

    def __repr__(self) -> str:
        return f"<{self.type or 'Input'} layer {self.name!r}>"

    @property
    def blobs(self) -> tuple[Array, ...]:
        """Copies of the weights, in OpenCV's shapes. Assign a list of arrays to change them."""
        if self._listed is None:
            return ()
        with self._runner.turns.lock:
            arrays, shapes = self._runner.weights(self._listed.node), self._listed.node.stored_shapes
        if self.type == "InnerProduct":
            rows = self._listed.node.message.inner_product_param.num_output, 1
            arrays = [array.reshape(count, -1) for array, count in zip(arrays, rows)]
        elif [array.size for array in arrays] == [math.prod(shape) for shape in shapes]:
            arrays = [array.reshape(shape) for array, shape in zip(arrays, shapes)]
        return tuple(map(as_matrix, arrays))

    @blobs.setter
    def blobs(self, arrays: Sequence[ArrayLike]) -> None:
        require(self._listed or not len(arrays), "layer 0 stands for the inputs, and has no weights")
        if self._listed:
            with self._runner.turns.lock:
                self._runner.set_weights(self._listed.node, [as_array(array, "blobs") for array in arrays])

    def outputNameToIndex(self, outputName: str) -> int:
        """For layer 0, the number of the named input, or -1. As in OpenCV, other layers always answer 0."""
        if self._listed:
            return 0
        names = list(self._runner.graph.inputs)
        return names.index(outputName) if outputName in names else -1

    def finalize(self, inputs: Sequence[ArrayLike], outputs: Sequence[Array] | None = None) -> tuple[Array, ...]:
        """`run` needs no preparation, so this only hands the outputs back."""
        return () if outputs is None else tuple(outputs)

    def run(
        self, inputs: Sequence[ArrayLike], internals: Sequence[Array] = (), outputs: Sequence[Array] | None = None
    ) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
        """Apply this layer alone. Returns the outputs, which also go into any arrays that are given for them."""
        arrays = [as_array(array, "run") for array in inputs]
        results = self._alone(arrays) if self._listed else tuple(array.astype(np.float32) for array in arrays)
        for given, result in zip(() if outputs is None else outputs, results):
            if isinstance(given, np.ndarray) and given.shape == result.shape:
                given[...] = result
        return results, tuple(internals)

    def _alone(self, arrays: list[Array]) -> Any:
        assert self._listed
        net, names = NetParameter(), [f"input {index}" for index in range(len(arrays))]
        net.layer.add(type="Input", top=names)
        net.layer.add().CopyFrom(self._listed.node.message)
        net.layer[1].bottom[:], net.layer[1].top[:] = names, self._listed.tops
        runner = Runner(Graph(NetFile(net, ["run", "run"], "run")), None)
        with self._runner.turns.lock:
            runner.set_weights(runner.graph.nodes[0], self._runner.weights(self._listed.node))
        for name, array in zip(names, arrays):
            runner.given.claim(name, array.shape)[...] = array
        return runner.run(("",), whole=True)[0]

    def empty(self) -> bool:
        return False

    def clear(self) -> None:
        """Does nothing, as in OpenCV."""

    def getDefaultName(self) -> str:
        return "my_object"  # OpenCV's, for any layer
