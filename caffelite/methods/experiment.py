"""What the studies share: a solver's classification net, parted from its data layers, and the record of runs."""

from __future__ import annotations

import copy
import hashlib
import json
import logging
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from caffelite.blob import Array
from caffelite.errors import CaffeError, located, require
from caffelite.formats.atomic import atomic_path
from caffelite.ir.operations import Precision
from caffelite.layers import traits_of, types_with
from caffelite.layers.traits import Trait
from caffelite.methods.feeding import FedSolver, Samples, collect, forward_each, in_batches
from caffelite.methods.surgery import (
    Layers,
    assemble,
    is_source,
    layers_in,
    name_apart,
    needed_for,
    read_from_outside,
    unused_name,
)
from caffelite.net import Net
from caffelite.proto.caffe_pb2 import TEST, TRAIN, LayerParameter, NetParameter, SolverParameter
from caffelite.solvers.nets import build_nets
from caffelite.solvers.settings import Settings, SolverSource, check_settings, load_settings
from caffelite.support.log import log
from caffelite.support.progress import progress_bar
from caffelite.support.seeds import set_random_seed


def digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()[:16]


def seed_for(*purpose: object) -> int:
    return zlib.crc32(repr(purpose).encode())


@contextmanager
def _quietly() -> Iterator[None]:
    """A study builds hundreds of nets, whose descriptions would bury its progress."""
    level = log.level
    log.setLevel(max(level, logging.WARNING))
    try:
        yield
    finally:
        log.setLevel(level)


class Side:
    """The training or the test net: its data layers, the rest, and which blobs hold scores and labels."""

    def __init__(self, net: Net) -> None:
        layers = layers_in(net.engine.file, net.engine.state)
        name_apart(layers, net)
        self.phase = net.phase
        self.sources = [layer for layer in layers if is_source(layer)]
        self.layers = [layer for layer in layers if not is_source(layer)]
        self.shapes = {name: net.blobs[name].shape for name in read_from_outside(self.layers)}
        self.blob_counts = {name: len(blobs) for name, blobs in net.params.items()}
        losses = [each for each in self.layers if Trait.CLASS_LOSS in traits_of(each) and each.bottom[1] in self.shapes]
        with located(net.engine.file.source):
            kinds = ", ".join(types_with(Trait.CLASS_LOSS))
            require(losses, f"a study needs a classifier: one of {kinds} on a data layer's labels")
            require(not net.inputs, "a study needs data layers, and this net has an Input layer")
            self.loss = losses[-1]
            self.scores, self.labels = self.loss.bottom[:2]
            self.batch_size, self.classes = net.blobs[self.scores].shape[:2]
            require(
                net.blobs[self.labels].count == self.batch_size
                and all(shape[:1] == (self.batch_size,) for shape in self.shapes.values()),
                "a study needs one label for each sample, and one batch size in all data layers",
            )

    @_quietly()
    def stream(self, seed: int) -> Iterator[Samples]:
        """The data layers' endless batches, each valid until the next."""
        set_random_seed(seed)
        net = Net(NetParameter(layer=self.sources), self.phase)
        return iter(lambda: {name: values for name, values in net.forward().items() if name in self.shapes}, None)


class Experiment:
    """Trains variants of a solver's net, and scores them on the samples of its first test."""

    @_quietly()
    def __init__(self, solver: SolverSource, seeds: int, precision: Precision = "float32") -> None:
        require(seeds >= 1, f"seeds is {seeds}; it must be at least 1")
        settings = load_settings(solver)
        self.source, self.settings = settings.source, settings.message
        with located(self.source):
            check_settings(self.settings)
            require(self.settings.max_iter, "max_iter is missing; it is the length of each of the study's runs")
            require(sum(self.settings.test_iter[:1]) > 0, "a study needs a test net; set test_iter and test_interval")
        net, test_nets = build_nets(Settings(self.settings, settings.path), observable=False)
        self.precision = net.precision = precision  # which the net checks
        self.name, self.train, self.test = net.name, Side(net), Side(test_nets[0])
        first_seed = self.settings.random_seed if self.settings.random_seed >= 0 else 1
        self.seeds = range(first_seed, first_seed + seeds)
        self.probabilities = unused_name("prob", self.test.layers)
        self.test_size = self.settings.test_iter[0] * self.test.batch_size

    @cached_property
    def test_samples(self) -> Samples:
        return collect(self.test.stream(0), self.test_size)

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the solver, the nets, the precision, the test samples and the first training batch."""
        layers = [layer for side in (self.train, self.test) for layer in (*side.sources, *side.layers)]
        arrays = [*self.test_samples.values(), *next(self.train.stream(0)).values()]
        return digest(
            *(message.SerializeToString(deterministic=True) for message in (self.settings, *layers)),
            *(hashlib.sha256(array.data).digest() for array in arrays),
            *([] if self.precision == "float32" else [self.precision.encode()]),
        )

    def solver(self, layers: Layers, batches: Iterator[Samples], seed: int, **changes: Any) -> FedSolver:
        settings = copy.deepcopy(self.settings)
        settings.MergeFrom(SolverParameter(random_seed=seed, **changes))
        return FedSolver(settings, assemble(self.name, self.train.shapes, layers), batches, self.precision)

    def scoring_net(self, trained: Net, layers: Layers) -> Net:
        """A net of these test layers that gives probabilities, on the very weights of the trained one."""
        # That loss reads probabilities already, and a Power layer without settings copies them.
        kind = "Power" if self.test.loss.type == "MultinomialLogisticLoss" else "Softmax"
        last = LayerParameter(name=self.probabilities, type=kind, bottom=[self.test.scores], top=[self.probabilities])
        layers = [*needed_for(layers, last.bottom), last]
        inputs = {name: self.test.shapes[name] for name in read_from_outside(layers)}
        net = Net(assemble(self.name, inputs, layers), TEST, observable=False, precision=self.precision)
        net.share_with(trained)
        return net

    def predict(self, net: Net, samples: Samples, rows: Array | None = None) -> Array:
        return forward_each(net, in_batches(samples, self.test.batch_size, rows), self.probabilities)

    def load(self, weights: Path) -> Net:
        return Net(assemble(self.name, self.train.shapes, self.train.layers), TRAIN, weights=weights, observable=False)


class Runs:
    """Each finished run's result is a JSON file whose name depends on all its settings."""

    def __init__(self, folder: Path, fingerprint: str, total: int) -> None:
        self._folder, self._fingerprint, self._total = folder / "runs", fingerprint, total
        self._count, self.current = 0, ""

    def path(self, name: str, seed: int, suffix: str, *settings: object) -> Path:
        key = digest(self._fingerprint.encode(), repr(settings).encode())
        return self._folder / f"{name.replace(' ', '-')}-seed{seed}-{key}{suffix}"

    def result(self, name: str, seed: int, run: Callable[[], Any], *settings: object) -> Any:
        """The recorded result, after running and recording it if there is none."""
        path = self.path(name, seed, ".json", *settings)
        self._count += 1
        self.current = f"Run {self._count} of {self._total}: {name}, seed {seed}"
        if not path.exists():
            with located(self.current), _quietly():
                result = run()
            with atomic_path(path) as temporary:
                temporary.write_text(json.dumps(result))
            log.info("%s is done.", self.current)
        try:
            return json.loads(path.read_bytes())
        except ValueError:
            raise CaffeError(f"{path} is damaged; delete it, and that run will be repeated") from None

    def train(self, solver: FedSolver, every: int = 0, look: Callable[[], object] = lambda: None) -> None:
        """Train to the end with a progress bar, and `look` at the net at that interval and at the end."""
        last = solver.param.max_iter
        with progress_bar(self.current, last) as advance:
            solver.after_iteration.append(lambda: advance(note=f"loss {solver.smoothed_loss:.3f}"))
            while solver.iter < last:
                solver.step(min(every or last, last - solver.iter))
                look()
        solver.after_iteration.clear()  # the callback would keep the solver alive until a collection
