"""Adapts a trained net to a folder of images, and writes plain Caffe files."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np

from caffelite.blob import Array, Shape
from caffelite.errors import require
from caffelite.formats.atomic import refuse_existing
from caffelite.formats.prototxt import NetFile
from caffelite.formats.text import PathLike
from caffelite.graph.fork_weights import with_stored_meanings
from caffelite.graph.phases import net_state
from caffelite.ir.operations import Precision
from caffelite.methods.feeding import FedSolver, Samples, forward_each, shuffled_rows
from caffelite.methods.image_folder import ImageFolder
from caffelite.methods.record import Record, recall, save_model
from caffelite.methods.surgery import Layers, assemble, copy_layers, read_from_outside
from caffelite.methods.transfer.adaptation import Adaptation, Keep, fixed_prefix
from caffelite.methods.transfer.inputs import PASS_SIZE, Batcher, FrozenLayers, Views, balanced_rows, batcher
from caffelite.methods.transfer.learning import Epoch, Training, feature_sum, set_rates, solver_settings
from caffelite.methods.transfer.report import write_report
from caffelite.methods.transfer.training_files import TrainingFiles, write_lines
from caffelite.net import Net, net_file
from caffelite.preprocessing import Interpolation, Preprocessing
from caffelite.proto.caffe_pb2 import TEST, TRAIN, NetParameter, SolverParameter
from caffelite.reports.page import Report
from caffelite.solvers.diagnosis import DivergenceError
from caffelite.support.log import log
from caffelite.support.progress import track
from caffelite.support.seeds import set_random_seed

DEPLOY, WEIGHTS, LABELS, REPORT = "deploy.prototxt", "weights.caffemodel", "labels.txt", "report"
SMALLEST_NORMALISING_BATCH = 8  # the statistics of fewer images are too noisy to train on


@dataclass(frozen=True)
class Finetuned:
    model: Path
    weights: Path
    labels: Path
    preprocessing: Preprocessing  # which the model remembers
    history: list[Epoch]
    best: Epoch  # the one whose weights were written
    replaced: str | None  # the old classifier's name
    report: Path


def finetune(
    model: PathLike | NetParameter | NetFile,
    weights: PathLike,
    data: PathLike,
    output: PathLike = "finetuned",
    *,
    keep: Keep = None,
    freeze: int | bool = True,
    epochs: int = 20,
    batch_size: int = 32,
    lr: float = 0.001,
    weight_decay: float = 0.05,
    validation: float | PathLike = 0.2,
    mirror: bool = False,
    crop: bool = False,
    balance: bool = False,
    seed: int = 1,
    mean: float | Sequence[float] | PathLike | None = None,
    scale: float | Sequence[float] | None = None,
    rgb: bool | None = None,
    resize: int | tuple[int, int] | None = None,
    interpolation: Interpolation | None = None,
    inputs: Mapping[str, Sequence[int]] | None = None,
    level: int | None = None,
    stages: Sequence[str] | None = None,
    fork: str | None = None,
    precision: Precision = "float32",
    force: bool = False,
    after_epoch: Callable[[Epoch], object] = lambda epoch: None,
    tell: Callable[[str], object] = lambda text: log.info("%s", text),
) -> Finetuned:
    """Give the net a new classifier, train it on `data`, which has one subfolder for each class, and write `output`.

    The first `keep` weighted layers start from `weights`: by default all but the classifier, and with "all" that too.
    `freeze` is how many of those stay fixed, with True for all. `validation` is a share of `data`, or another folder.
    The settings of the images default to those that the model remembers, or else to its data layer's.
    The best epoch is written, also before a KeyboardInterrupt or a divergence is passed on.
    """
    require(min(epochs, batch_size) >= 1, "epochs and batch_size must be at least 1")
    require(0 < lr < math.inf, f"lr is {lr}; it must be a number above 0")
    require(0 <= weight_decay < 1 / lr, f"weight_decay is {weight_decay}; it must be at least 0 and below 1 / lr")
    require(0 <= seed < 2**63, f"seed is {seed}; it must be from 0 to 2^63 - 1")
    output = Path(output)
    require(output.is_dir() or not output.exists(), f"{output} is a file; the output must be a folder")
    for name in (DEPLOY, WEIGHTS, LABELS):
        refuse_existing(output / name, force)
    train, held = ImageFolder.read(data).divided(validation, seed)
    file = with_stored_meanings(net_file(model, fork), weights)
    state = net_state(file.message, TRAIN, level, stages)
    net = Adaptation(file, state, weights, inputs or {}, len(train.classes), keep)
    batch_size = min(batch_size, len(train.paths))
    nets = _Nets(net, weights, keep, freeze, batch_size, precision)
    record = recall(file, weights) or _assumed_record(net, warns=mean is None and scale is None)
    images = record.preprocessing.overridden(
        mean=mean, scale=scale, rgb=rgb, resize=resize, interpolation=interpolation
    )
    plain = Views(images, net.shape)
    images.load(train.paths[0], net.shape)  # a net that takes no images fails here, with the clearest error
    varied = replace(plain, crop=crop, mirror=mirror, rough=True)
    caffes = TrainingFiles(output, varied, {TRAIN: train, TEST: held}, force)
    report = Report(output / REPORT, "Fine-tuning", force=force, has_figures=False)
    notes = [net.describe(), nets.describe(), _describe_images(train, held)]
    tell("\n".join(notes))

    stop: BaseException | None = None
    with ExitStack() as files:

        def taken_in(phase: int, part: ImageFolder, views: Views) -> Batcher:
            name, count = "training" if phase == TRAIN else "validation", len(part.paths)
            pixels = track(caffes.read(phase, views, files), f"Reading the {name} images", count)
            return batcher(pixels, count, views, nets.frozen, seed, files)

        samples_of = taken_in(TRAIN, train, varied)
        held_samples_of = taken_in(TEST, held, plain) if held.paths else samples_of
        order = _order(train.labels, balance, batch_size, seed)
        batches = (samples_of(rows) | {net.label: train.labels[rows]} for rows in order)
        settings = solver_settings(lr, weight_decay, math.ceil(len(train.paths) / batch_size), epochs, seed)
        solver = nets.solver(settings, batches)
        training = Training(solver, nets.validator(solver.net, held_samples_of, len(held.paths)), held.labels, balance)
        try:
            training.run(after_epoch)
        except (KeyboardInterrupt, DivergenceError) as error:
            if not training.best:
                raise
            stop = error
            notes.append(f"Training stopped after {len(training.history)} of {epochs} epochs.")
        assert training.best
        training.return_to_best()
        nets.whole.share_with(solver.net)
        save_model(nets.whole, output / DEPLOY, output / WEIGHTS, Record(images, train.classes, record.credit))
        write_lines(output / LABELS, train.classes)
        caffes.write(net, nets.layers, settings, batch_size)
    best = training.best.epoch
    write_report(report, notes, training.history, training.best, (train, held), plain)
    accuracy = f", with an accuracy of {best.validation_accuracy:.1%}," if held.paths else ""
    tell(f"Wrote the net of epoch {best.number}{accuracy} to {output}. Its report is {report.page}")
    if stop:
        raise stop
    paths = output / DEPLOY, output / WEIGHTS, output / LABELS
    return Finetuned(*paths, images, training.history, best, net.replaced, report.page)


def _assumed_record(net: Adaptation, warns: bool) -> Record:
    """For a model that remembers nothing."""
    transform = net.source.transform_param
    if warns and not net.source.HasField("transform_param"):
        log.warning(
            "This model does not say how it takes its images, so it gets BGR pixels from 0 to 255. "
            "If it was trained on others, pass --mean, --scale or --rgb."
        )
    return Record(Preprocessing(transform.mean_file or list(transform.mean_value) or 0.0, transform.scale))


def _describe_images(train: ImageFolder, held: ImageFolder) -> str:
    return f"{len(train.paths):,} images are for training, and {len(held.paths):,} for validation."


def _order(labels: Array, balance: bool, batch_size: int, seed: int) -> Iterator[Array]:
    return (
        balanced_rows(labels, batch_size, seed) if balance else shuffled_rows(np.arange(len(labels)), batch_size, seed)
    )


class _Nets:
    """The whole net, and its two parts: the frozen start, which only ever goes forward, and the rest."""

    def __init__(
        self, net: Adaptation, weights: PathLike, keep: Keep, freeze: int | bool, batch_size: int, precision: Precision
    ) -> None:
        count, more = len(net.groups), ', or "all"' if net.replaced else ""
        keep = count if keep is None or keep == "all" else keep
        require(
            isinstance(keep, int) and 1 <= keep <= count,
            f"keep is {keep}; it must be from 1 to {count}, the weighted layers before the classifier{more}",
        )
        frozen = keep if freeze is True else int(freeze)
        require(0 <= frozen <= keep, f"freeze is {frozen}; it must be from 0 to {keep}, the number of kept layers")
        self._net, self._precision, self._counts = net, precision, (frozen, keep - frozen, count - keep)
        self._kept = {*net.names(keep), *net.constants}
        deploy = assemble(net.name, {net.image: (1, *net.shape)}, net.for_deploying())
        self.whole = Net(deploy, TEST, weights=weights, observable=False, precision=precision)
        self.whole.engine.unloaded.refuse_use(0, max(map(self.whole.engine.layer_index, net.names(keep))) + 1)
        self.layers = layers = net.for_training(keep, frozen, batch_size < SMALLEST_NORMALISING_BATCH)
        learning = {net.scores, *net.names(count)} - set(net.names(frozen))
        self._cut = cut = fixed_prefix(layers, learning) if frozen else 0

        def start(size: int) -> Net:
            return self._sharing(self.whole, {net.image: (size, *net.shape)}, layers[:cut])

        self.frozen = FrozenLayers(net.image, read_from_outside(layers[cut:-1]), start if cut else None)

    def describe(self) -> str:
        fates = ("frozen", "trained further", "started afresh")
        parts = [f"{count} {fate}" for count, fate in zip(self._counts, fates) if count]
        return f"Weighted layers before it: {', '.join(parts)}."

    def _sharing(self, owner: Net, inputs: Mapping[str, Shape], layers: Layers) -> Net:
        net = Net(assemble(self._net.name, inputs, layers), TEST, observable=False, precision=self._precision)
        net.share_with(owner)
        return net

    def solver(self, settings: SolverParameter, batches: Iterator[Samples]) -> FedSolver:
        """A solver for the rest, whose rates follow from a trial pass."""
        first, net, rest = next(batches), self._net, self.layers[self._cut :]
        shapes, batches = {name: values.shape for name, values in first.items()}, chain([first], batches)
        set_random_seed(settings.random_seed)
        trial = Net(assemble(net.name, shapes, rest), TRAIN, observable=False, precision=self._precision)
        copy_layers(self.whole, trial, trial.params.keys() & self._kept)
        set_rates(rest[:-1], trial, self._kept, feature_sum(trial, net.features, batches))
        solver = FedSolver(settings, assemble(net.name, shapes, rest), batches, self._precision)
        copy_layers(trial, solver.net, trial.params)
        return solver

    def validator(self, trained: Net, samples_of: Batcher, count: int) -> Callable[[], Array]:
        """A function that gives the probabilities of `count` samples, by the weights that `trained` then has."""
        net, size = self._net, min(PASS_SIZE, count or 1)
        shapes = {name: (size, *trained.blobs[name].shape[1:]) for name in trained.inputs if name != net.label}
        rest = self._sharing(trained, shapes, net.for_deploying()[self._cut :])
        batches = np.resize(np.arange(count), (math.ceil(count / size), size))  # the last is filled up from the start
        return lambda: forward_each(rest, map(samples_of, batches), net.probabilities)[:count]
