"""Builds the engine for a graph, at the declared input sizes or else at the first that are fed, and runs it."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from caffelite.blob import Array, Blob, Shape
from caffelite.dnn.graph import Graph, Listed, Node
from caffelite.dnn.inputs import Inputs, as_matrix
from caffelite.dnn.weights import fit_groups, fitted, hand_out
from caffelite.errors import CaffeError, located, require
from caffelite.execution.engine import Engine
from caffelite.formats.blobs import StoredBlob
from caffelite.formats.weights import StoredLayer, read_weights
from caffelite.graph.fork_weights import rearranged
from caffelite.graph.weights import load_weights, pair_by_name
from caffelite.graph.wiring import LayerInstance
from caffelite.ir.operations import Precision
from caffelite.layers import layer_class
from caffelite.layers.detection.output import DetectionOutput
from caffelite.support.log import quiet
from caffelite.support.turns import Turns

Output = tuple[Blob, LayerInstance | None]  # with its layer, if that is a DetectionOutput


def detection_rows(instance: LayerInstance) -> int:
    """How many rows OpenCV gives, found or not. Without `keep_top_k` that is not known ahead, and this is 0."""
    return max(instance.message.detection_output_param.keep_top_k, 0) * instance.bottoms[0].shape[0]


def _result(blob: Blob, detector: LayerInstance | None) -> Array:
    values = blob.values.read(blob.shape)
    if detector is None:
        return as_matrix(values.copy())
    rows = values[0, 0, : 0 if values[0, 0, 0, 1] < 0 else None]
    padded = np.zeros((1, 1, detection_rows(detector) or len(rows) or 1, 7), "f")
    padded[0, 0, : len(rows)] = rows[np.lexsort((-rows[:, 2], rows[:, 0]))]  # by score, where SSD goes by label
    return padded


class Runner:
    """Callers hold `turns.lock`. Before a change to the graph they call `discard`."""

    def __init__(self, graph: Graph, weights: str | bytes | None) -> None:
        self.graph, self.turns, self.given = graph, Turns(), Inputs()
        self.uses_winograd = True
        self.precision: Precision = "float32"
        self.engine: Engine | None = None
        self._instances: dict[Node, LayerInstance] = {}
        self._requests: dict[tuple[tuple[str, ...], bool], tuple[list[list[Output]], int]] = {}
        self._ticks, self._end = 0, 0
        self._shares: tuple[object, Array] = (None, np.zeros(0))
        self._source = "the weights" if isinstance(weights, bytes) else weights or ""
        self._offered: set[str] = set()  # the names in the file that no layer has
        if weights:
            stored = read_weights(weights)
            hand_out(graph.nodes, stored, self._source)
            self._offered = {layer.name for layer in stored if layer.blobs} - {x.message.name for x in graph.nodes}

    def _new_engine(self, shapes: Mapping[str, Shape]) -> Engine:
        with quiet():  # as OpenCV is
            engine = Engine(self.graph.file, self.graph.state, shapes, observable=False)
        engine.may_learn_afresh = False
        return engine

    def configure(self) -> None:
        """Give the engine the settings that the program has chosen. Each new engine gets them too."""
        if self.engine:
            self.engine.require_exact_windows(not self.uses_winograd)
            self.engine.precision = self.precision

    def _build(self) -> Engine:
        shapes = self.graph.input_shapes({name: blob.shape for name, blob in self.given.blobs.items()})
        engine = self._new_engine(shapes)
        if fit_groups(self.graph.pair(engine.instances)):
            engine = self._new_engine(shapes)
        instances, source = self.graph.pair(engine.instances), self._source or "the assigned weights"
        stored = rearranged(engine.instances, [node.stored for node in instances if node.stored])
        pairs = pair_by_name(engine.instances, ((layer.name, layer) for layer in stored))
        loads = {instance: fitted(layer, instance, source) for instance, layer in pairs}
        engine.unloaded.note(load_weights(list(loads), list(loads.values()), source), [], self._source)
        engine.unloaded.offered |= self._offered
        for node in instances:  # the engine has taken these arrays over, and would take ours for a user's views
            node.stored = None
        self.given.attach(engine.blobs)
        self.engine, self._instances = engine, instances
        self.configure()
        return engine

    def build_as_declared(self) -> None:
        """Files may declare any size, so a failure waits for the first input, unless no input could mend it."""
        with suppress(CaffeError):
            self._build()
        for node in () if self.engine else self.graph.nodes:
            with located(node.place):
                layer_class(node.message.type)(node.message)

    def discard(self) -> None:
        """Have the next pass build the engine anew, with the weights and the inputs that this one has."""
        if self.engine:
            for node, instance in self._instances.items():
                if instance.shapes and instance not in self.engine.unloaded.fillers:
                    node.stored = _stored_layer(node, self.weights(node))
        self.engine, self._instances, self._requests, self._ticks = None, {}, {}, 0
        self._shares = (None, np.zeros(0))

    def weights(self, node: Node) -> list[Array]:
        if self.engine:
            return [blob.values.read(blob.shape).copy() for blob in self._instances[node].layer.blobs]
        return [blob.values.copy() for blob in node.stored.blobs] if node.stored else []

    def set_weights(self, node: Node, arrays: Sequence[Array]) -> None:
        """Only the arrays' sizes must match. A bias that is left out becomes zero."""
        if not self.engine:
            node.stored, node.stored_shapes = _stored_layer(node, arrays) if arrays else None, []
            if arrays:
                hand_out([node], [_stored_layer(node, arrays)], "the assigned weights")
            return
        instance = self._instances[node]
        own = instance.layer.blobs
        require(
            (arrays or not own) and [array.size for array in arrays] == [blob.count for blob in own[: len(arrays)]],
            f"{node.place} has blobs of the shapes {[blob.shape for blob in own]}, not {[x.shape for x in arrays]}",
        )
        for slot, blob in enumerate(own):
            blob.data[...] = arrays[slot].reshape(blob.shape) if slot < len(arrays) else 0
        self.engine.unloaded.cover([instance])

    def _request(self, names: tuple[str, ...], whole: bool) -> tuple[list[list[Output]], int]:
        found = [self.graph.output(name) for name in names]
        require(names, "the list of layer names is empty")
        require(self.given.blobs, "call setInput before forward")
        engine = self.engine or self._build()
        outputs = [self._outputs(engine, layer, blobs if whole else blobs[:1]) for layer, blobs in found]
        engine.watch(blob for own in outputs for blob, _ in own)
        self._requests[names, whole] = outputs, max(self._instances[layer.node].index for layer, _ in found) + 1
        return self._requests[names, whole]

    def _outputs(self, engine: Engine, layer: Listed, names: list[str]) -> list[Output]:
        instance = self._instances[layer.node]
        detector = instance if isinstance(instance.layer, DetectionOutput) else None
        blobs = [engine.blobs[name] for name in names] if layer.tops else (instance.tops or instance.bottoms)[:1]
        return [(blob, detector) for blob in blobs]

    def run(self, names: tuple[str, ...], whole: bool = False) -> Any:
        """Copies of the named layers' first outputs, or if `whole`, a tuple for each with all of its outputs."""
        self.given.bring_back()
        outputs, self._end = self._requests.get((names, whole)) or self._request(names, whole)
        start = time.perf_counter_ns()
        self.engine.forward(0, self._end)  # type: ignore[union-attr]
        self._ticks = time.perf_counter_ns() - start
        if whole:
            return tuple(tuple(_result(*output) for output in own) for own in outputs)
        return tuple([_result(*own[0]) for own in outputs])

    def profile(self) -> tuple[int, Array]:
        """Passes are not timed layer by layer, so the parts follow from one extra pass for each input size."""
        engine = self.engine
        if not (engine and self._ticks):
            return 0, np.zeros(len(self.graph.layers))
        self.given.bring_back()
        key = self._end, [engine.blobs[name].shape for name in self.graph.input_blobs]
        if self._shares[0] != key:
            by_instance = np.zeros(len(engine.instances))
            for timing in engine.profile(lambda: engine.forward(0, self._end)):
                by_instance[timing.layers[0]] += timing.seconds
            seconds = by_instance[[self._instances[layer.node].index for layer in self.graph.layers]]
            self._shares = key, seconds / (seconds.sum() or 1)
        return self._ticks, self._shares[1] * self._ticks


def _stored_layer(node: Node, arrays: Sequence[Array]) -> StoredLayer:
    return StoredLayer(node.message.name, [StoredBlob(np.array(array, np.float32), legacy=False) for array in arrays])
