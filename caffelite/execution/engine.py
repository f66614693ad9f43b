"""The engine behind a net: builds it from a file, gives it weights, and runs any range of its layers."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NoReturn, get_args

import numpy as np
from numpy.typing import ArrayLike

from caffelite.blob import Array, Blob, State
from caffelite.errors import CaffeError, require, suggestion
from caffelite.execution.context import Context, Timing
from caffelite.execution.description import describe
from caffelite.execution.runners import EagerRunner, PlannedRunner
from caffelite.execution.trace import ADD_TO_DIFFS, GradientUse
from caffelite.formats.prototxt import NetFile
from caffelite.formats.record import CarriedRecord
from caffelite.formats.text import PathLike
from caffelite.formats.weights import read_weights
from caffelite.graph.exactness import mark_exact
from caffelite.graph.gradients import mark_gradients
from caffelite.graph.weights import Unloaded, inline_weights, load_weights, shared_blobs
from caffelite.graph.wiring import Wiring
from caffelite.ir.operations import Precision
from caffelite.layers.base import EagerLayer
from caffelite.layers.planned import PlannedLayer
from caffelite.proto.caffe_pb2 import TRAIN, LayerParameter, NetState
from caffelite.support import cores
from caffelite.support.log import log

LayerCallback = Callable[[int], object]


class Engine:
    """Layers are given by index, in half-open ranges, and an `end` of None means the last.

    Unless `observable`, passes keep only the outputs, the losses and the watched blobs.
    """

    def __init__(
        self, file: NetFile, state: NetState, inputs: Mapping[str, Sequence[int]], observable: bool = True
    ) -> None:
        self.file, self.state = file, state
        wiring = Wiring(file, state, inputs)
        wiring.prepare()
        self.instances, self.parameters, self.blobs = wiring.instances, wiring.parameters, wiring.blobs
        self.inputs, self.outputs = wiring.inputs, wiring.outputs
        mark_gradients(self.instances, file.message.force_backward)
        mark_exact(self.instances)
        self.layer_names = [instance.message.name for instance in self.instances]
        self._indices = {name: index for index, name in reversed(list(enumerate(self.layer_names)))}
        self.losses = [
            (instance, blob, weight)
            for instance in self.instances
            for blob, weight in zip(instance.tops, instance.loss_weights)
            if weight
        ]
        self.callbacks: dict[str, list[LayerCallback]] = {}  # under "before_forward" and the like
        self.unloaded = Unloaded(self.instances)
        self.record = CarriedRecord(file.record, file.message.layer)
        # Whether layers that no weights file covers may run all the same, which is how fine-tuning starts.
        self.may_learn_afresh = bool(self.losses) or state.phase == TRAIN
        self._context = context = Context(wiring, observable, state.phase == TRAIN, file.message.force_backward)
        self.buffers, self.turns, self._threads = context.buffers, context.turns, cores.threads
        self.watch(blob for _, blob, _ in self.losses)
        self._runners: list[PlannedRunner | EagerRunner] = []
        working = [instance for instance in self.instances if instance.message.type != "Input"]
        for eager, group in itertools.groupby(working, lambda instance: isinstance(instance.layer, EagerLayer)):
            members = list(group)
            if eager:
                self._runners += [EagerRunner(context, instance) for instance in members]
            else:
                self._runners.append(PlannedRunner(context, members[0].index, members[-1].index + 1))
        for name in self.outputs:
            log.info("This network produces output %s", name)
        log.info("Network initialization done.")
        if inline := inline_weights(self.instances):
            load_weights(self.instances, inline, file.source)

    def __reduce__(self) -> NoReturn:
        raise CaffeError(
            "a net cannot be copied or pickled, as in Caffe. Build another from its prototxt, "
            "and give it these weights with save() and copy_from(), or with share_with()."
        )

    def layer_index(self, name: str) -> int:
        if name not in self._indices:
            raise CaffeError(f'the net has no layer "{name}".{suggestion(str(name), self.layer_names)}')
        return self._indices[name]

    def blob(self, name: str) -> Blob:
        if name not in self.blobs:
            raise CaffeError(f'the net has no blob "{name}".{suggestion(str(name), self.blobs)}')
        return self.blobs[name]

    def feed(self, arrays: Mapping[str, ArrayLike], names: list[str], part: str = "data") -> None:
        """Copy an array into the "data" or the "diff" of each of the named blobs."""
        if arrays.keys() != set(names):
            raise CaffeError(f"the arguments name {sorted(arrays)}, but the net needs exactly {names}")
        for name, values in arrays.items():
            blob = self.blobs[name]
            try:
                array = np.asarray(values)
                if array.shape[:1] != blob.shape[:1] or array.dtype.kind not in "biuf":
                    raise ValueError(f"these are {array.dtype} of shape {array.shape}")
                getattr(blob, part)[...] = array
            except ValueError as error:
                raise CaffeError(
                    f'"{name}" takes numbers of shape {blob.shape}: {error}. '
                    f'For another size, call net.blobs["{name}"].reshape() first.'
                ) from None

    def watch(self, blobs: Iterable[Blob]) -> None:
        """Keep these blobs in every later pass, which is cheaper than deriving them afterwards."""
        self._context.watched.update(blob.values for blob in blobs)

    def reshape(self) -> None:
        with self.turns.lock:
            for instance in self.instances:
                instance.reshape()

    def forward(self, start: int = 0, end: int | None = None) -> None:
        end = len(self.instances) if end is None else end
        with self.turns.lock:
            if self._threads != cores.threads:  # plans are cut for a number of threads
                self._threads = cores.threads
                self.buffers.forget_plans()
            self.require_weights(start, end)
            if self.callbacks:
                self._layer_by_layer("forward", range(start, end), lambda index: self._forward(index, index + 1))
            elif start < end:
                self._forward(start, end)

    def _forward(self, start: int, end: int) -> None:
        for runner in self._runners:
            if start <= runner.start and runner.end <= end:
                runner.forward(runner.start, runner.end)
            elif runner.start < end and start < runner.end:
                runner.forward(max(start, runner.start), min(end, runner.end))

    def forward_loss(self, start: int = 0, end: int | None = None) -> float:
        """Run the layers, and return the weighted sum of their losses."""
        ran = range(len(self.instances))[start:end]
        with self.turns.lock:
            self.forward(start, end)
            return float(sum(w * x.values.read(x.shape).sum() for own, x, w in self.losses if own.index in ran))

    def backward(self, start: int = 0, end: int | None = None, use: GradientUse = ADD_TO_DIFFS) -> None:
        """Go back through the layers from the last of the range to `start`."""
        end = len(self.instances) if end is None else end
        with self.turns.lock:
            self.buffers.follow_replacements()
            if "before_backward" in self.callbacks or "after_backward" in self.callbacks:
                self._layer_by_layer("backward", range(start, end)[::-1], lambda i: self._backward(i, i + 1, use))
            else:
                self._backward(start, end, use)

    @property
    def layers_with_statistics(self) -> list[PlannedLayer]:
        """Those whose blobs each forward pass changes."""
        layers = (layer for each in self.instances if isinstance(layer := each.layer, PlannedLayer))
        return [layer for layer in layers if not layer.repeatable and (layer.statistic_slots or not layer.learns)]

    @property
    def last_backward_range(self) -> range:
        """The layers whose backward passes run as the last program, after everything that could raise an error."""
        ranges = (range(runner.start, runner.end) for runner in self._runners)
        return next((own for own in ranges if any(self.instances[index].needs_backward for index in own)), range(0))

    def _backward(self, start: int, end: int, use: GradientUse) -> None:
        for instance, blob, weight in self.losses:
            if blob.gradient.state is State.BLANK and start <= instance.index < end:  # it grew, and lost its weights
                blob.diff[...] = weight
        for runner in reversed(self._runners):
            if runner.start < end and start < runner.end:
                runner.backward(max(start, runner.start), min(end, runner.end), use)

    def _layer_by_layer(self, direction: str, indices: range, run: LayerCallback) -> None:
        before, after = (self.callbacks.get(f"{moment}_{direction}", []) for moment in ("before", "after"))
        for index in indices:
            for step in (*before, run, *after):
                step(index)

    def profile(self, work: Callable[[], object]) -> list[Timing]:
        """Call `work`, such as a solver's step, and time each eager layer and fused group that this net runs in it."""
        timings = self._context.timings = []
        try:
            work()
        finally:
            self._context.timings = None
        return timings

    def load(self, *files: PathLike | bytes) -> None:
        """Take the weights of the layers whose names match, from paths or a file's content. Later files win."""
        for file in files:
            if isinstance(file, bytes) and os.path.isfile(file):
                file = os.fsdecode(file)
            source = "the weights" if isinstance(file, bytes) else os.fspath(file)
            stored = read_weights(file)
            with self.turns.lock:
                self.unloaded.note(load_weights(self.instances, stored, source), stored, source)
                self.record.note(stored, source)
        for instance in self.unloaded.fillers if self.may_learn_afresh else ():
            log.warning("%s It starts from its filler.", self.unloaded.describe(instance))

    def require_weights(self, start: int = 0, end: int | None = None) -> None:
        """Raise if one of these layers would predict from its filler, because the weights files left it out."""
        if self.unloaded.fillers and self.unloaded.sources and not self.may_learn_afresh:
            self.unloaded.refuse_use(start, len(self.instances) if end is None else end)

    def share_with(self, other: Engine) -> None:
        """Use the very same parameter values as the other net's layers of the same names."""
        pairs = shared_blobs(self.instances, other.instances)
        # Blobs with one diff are one parameter. Equal values alone may be left over from an earlier call.
        moves = {own.gradient: theirs.values for blobs in pairs.values() for own, theirs in blobs}
        with self.turns.lock:
            for blob in (blob for instance in self.instances for blob in instance.layer.blobs):
                blob.values = moves.get(blob.gradient, blob.values)
            self.unloaded.cover(pairs)

    def require_exact_windows(self, is_exact: bool) -> None:
        """Choose whether every convolution does without Winograd's method, and not only those that must."""
        with self.turns.lock:
            if is_exact != self._context.is_exact:
                self._context.is_exact = is_exact
                self.buffers.forget_plans()

    @property
    def precision(self) -> Precision:
        return self._context.precision

    @precision.setter
    def precision(self, precision: Precision) -> None:
        require(precision in get_args(Precision), f'precision is {precision!r}; it must be "float32" or "bf16"')
        with self.turns.lock:
            if precision != self._context.precision:
                self._context.precision = precision
                self.buffers.forget_plans()

    def describe(self) -> str:
        """The operations and the kernel calls of the passes that ran last."""
        planned = [each for runner in self._runners if isinstance(runner, PlannedRunner) for each in runner.ran_last]
        return "\n".join(describe(self._context, self.blobs, planned))

    def stored_layers(self, part: str = "values") -> list[tuple[LayerParameter, list[Array]]]:
        """Each layer's message, with its parameters' "values" or "gradient"."""
        return [
            (instance.message, [getattr(blob, part).read(blob.shape) for blob in instance.layer.blobs])
            for instance in self.instances
        ] + self.record.layers(instance.message for instance in self.instances)
