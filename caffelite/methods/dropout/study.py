"""What dropout does for a net: the comparison of Hinton, Srivastava, Krizhevsky, Sutskever and Salakhutdinov (2012)."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from caffelite.blob import Array
from caffelite.errors import require
from caffelite.formats.text import PathLike
from caffelite.ir.operations import Precision
from caffelite.layers import traits_of
from caffelite.layers.traits import Trait
from caffelite.methods.dropout.averaging import ThinnedNets
from caffelite.methods.experiment import Experiment, Runs
from caffelite.methods.feeding import Samples, Score, collect, in_batches, rows_of, score, shuffled_rows, size_of
from caffelite.methods.surgery import Layers, unused_name
from caffelite.net import Net
from caffelite.proto.caffe_pb2 import LayerParameter
from caffelite.reports.page import Report
from caffelite.reports.style import COLOURS, MUTED, plain_log_ticks
from caffelite.solvers.settings import SolverSource

if TYPE_CHECKING:
    from matplotlib.axes import Axes

DEFAULT_DECAY, DEFAULT_MAX_NORM = 0.0005, 3.0
SAMPLE_COUNTS = (1, 2, 5, 10, 20, 50, 100, 200, 500)


class Variant(NamedTuple):
    dropout: bool = False
    decay: bool = False
    max_norm: bool = False


VARIANTS = {
    "no dropout": Variant(),
    "weight decay": Variant(decay=True),
    "dropout": Variant(dropout=True),
    "dropout and max-norm": Variant(dropout=True, max_norm=True),
}


class Point(NamedTuple):
    """Both scores are the test net's, so with no unit dropped."""

    iteration: int
    train_error: float
    train_loss: float
    test_error: float
    test_loss: float


@dataclass(frozen=True)
class DropoutRun:
    variant: str
    seed: int
    curve: list[Point]
    averaged: dict[int, Score]  # the test score of the mean of this many thinned nets


@dataclass(frozen=True)
class DropoutStudy:
    runs: list[DropoutRun]
    report: Path

    def curves(self, variant: str, field: str) -> Array:
        """One of `Point`'s fields, as (seeds, tests)."""
        return np.array([[getattr(at, field) for at in run.curve] for run in self.runs if run.variant == variant])


def study_dropout(
    solver: SolverSource,
    output: PathLike = "dropout-study",
    *,
    seeds: int = 3,
    train_size: int | None = None,
    max_norm: float | None = None,
    samples: int = 50,
    precision: Precision = "float32",
    force: bool = False,
) -> DropoutStudy:
    """Train the solver's net in each of the four `VARIANTS`, and write a report to `output`.

    `train_size` keeps to the first so many training samples. `samples` is the most thinned nets that are averaged.
    """
    require(samples >= 1, f"samples is {samples}; it must be at least 1")
    require(train_size is None or train_size >= 1, f"train_size is {train_size}; it must be at least 1")
    require(max_norm is None or 0 < max_norm < math.inf, f"max_norm is {max_norm}; it must be a number above 0")
    experiment = Experiment(solver, seeds, precision)
    trainer = _Trainer(experiment, train_size, max_norm, samples)
    subject = f"{experiment.fingerprint} {train_size} {max_norm}"
    report = Report(output, "Dropout study", subject=subject, force=force)
    record, runs = Runs(report.folder, experiment.fingerprint, seeds * len(VARIANTS)), []
    for seed in experiment.seeds:
        for name, variant in VARIANTS.items():
            settings = train_size, variant.max_norm and max_norm, variant.dropout and samples
            curve, averaged = record.result(name, seed, partial(trainer.run, record, variant, seed), *settings)
            runs.append(DropoutRun(name, seed, [Point(*at) for at in curve], {n: Score(*at) for n, at in averaged}))
    study = DropoutStudy(runs, report.page)
    _write_report(report, study, trainer)
    return study


def _has_dropout(layers: Layers) -> bool:
    return any(layer.type == "Dropout" for layer in layers)


def with_dropout(layers: Layers) -> Layers:
    """The net's own Dropout layers or, if it has none, one of ratio 0.5 before each InnerProduct of hidden units."""
    if _has_dropout(layers):
        return copy.deepcopy(layers)
    result: Layers = []
    after_weights = False
    for layer in copy.deepcopy(layers):
        if Trait.WEIGHTED | Trait.WHOLE_IMAGE in traits_of(layer) and after_weights:
            name = unused_name(f"{layer.name}_dropout", layers)
            result.append(LayerParameter(name=name, type="Dropout", bottom=layer.bottom, top=[name]))
            layer.bottom[0] = name
        after_weights |= Trait.WEIGHTED in traits_of(layer)
        result.append(layer)
    return result


def variant_of(layers: Layers, variant: Variant, max_norm: float | None = None) -> Layers:
    """Without `max_norm`, the net's own limits hold, or else the default on all weights."""
    layers = with_dropout(layers)
    has_limits = any(spec.max_norm for layer in layers for spec in layer.param)
    for layer in layers:
        if layer.type == "Dropout":
            layer.dropout_param.sample_weights_test = False
            if not variant.dropout:
                layer.dropout_param.dropout_ratio = 0
        if not variant.max_norm:
            for spec in layer.param:
                spec.ClearField("max_norm")
        elif Trait.WEIGHTED in traits_of(layer) and (max_norm or not has_limits):
            (layer.param[0] if layer.param else layer.param.add()).max_norm = max_norm or DEFAULT_MAX_NORM
    return layers


class _Trainer:
    def __init__(self, experiment: Experiment, train_size: int | None, max_norm: float | None, samples: int) -> None:
        self.experiment, self.train_size, self.max_norm = experiment, train_size, max_norm
        self.decay = experiment.settings.weight_decay or DEFAULT_DECAY
        self.counts = [*(count for count in SAMPLE_COUNTS if count < samples), samples]
        require(
            all(_has_dropout(with_dropout(side.layers)) for side in (experiment.train, experiment.test)),
            f"{experiment.source}: the net has no Dropout layer and no hidden InnerProduct; add Dropout in both phases",
        )
        require(
            experiment.test.shapes.keys() <= experiment.train.shapes.keys(),
            f"{experiment.source}: the test net also scores training samples, so their data layers need the same tops",
        )
        self.seen = collect(experiment.train.stream(0), train_size or experiment.test_size)

    def run(self, record: Runs, variant: Variant, seed: int) -> tuple[list[Point], list[tuple[int, Score]]]:
        experiment = self.experiment
        layers = variant_of(experiment.train.layers, variant, self.max_norm)
        solver = experiment.solver(layers, self._batches(seed), seed, weight_decay=self.decay * variant.decay)
        net = experiment.scoring_net(solver.net, variant_of(experiment.test.layers, variant))
        parts = (rows_of(self.seen, slice(experiment.test_size)), experiment.test_samples)
        curve = []

        def look() -> None:
            train, test = (score(experiment.predict(net, part), part[experiment.test.labels]) for part in parts)
            curve.append(Point(solver.iter, *train, *test))

        record.train(solver, experiment.settings.test_interval, look)
        return curve, self._averaged(net) if variant.dropout else []

    def _batches(self, seed: int) -> Iterator[Samples]:
        side = self.experiment.train
        if self.train_size is None:
            return side.stream(seed)
        return (
            rows_of(self.seen, rows) for rows in shuffled_rows(np.arange(size_of(self.seen)), side.batch_size, seed)
        )

    def _averaged(self, net: Net) -> list[tuple[int, Score]]:
        """The score for each count of thinned nets. A larger count reuses the nets of the smaller ones."""
        experiment, thinned = self.experiment, ThinnedNets(net)
        samples, total, scores = experiment.test_samples, np.zeros(()), []
        for done, count in zip([0, *self.counts], self.counts):
            means = [
                thinned.forward(count - done, None, **{name: batch[name] for name in net.inputs})[
                    experiment.probabilities
                ].mean
                for batch in in_batches(samples, experiment.test.batch_size)
            ]
            total = total + (count - done) * np.concatenate(means)
            scores.append((count, score(total / count, samples[experiment.test.labels])))
        return scores


def _write_report(report: Report, study: DropoutStudy, trainer: _Trainer) -> None:
    experiment = trainer.experiment
    layers = variant_of(experiment.train.layers, Variant(dropout=True, max_norm=True), trainer.max_norm)
    ratios = [f"{each.dropout_param.dropout_ratio:g} on {each.bottom[0]}" for each in layers if each.type == "Dropout"]
    limits = sorted({f"{spec.max_norm:g}" for layer in layers for spec in layer.param if spec.max_norm})
    data = f" on {trainer.train_size:,} samples" if trainer.train_size else ""
    report.text(
        f"{experiment.source}: {len(study.runs)} runs of {experiment.settings.max_iter:,} iterations{data}, "
        f"tested on {experiment.test_size:,} samples. Dropout is {', '.join(ratios)}. "
        f"Weight decay is {trainer.decay:g}, and max-norm is {', '.join(limits)}. "
        "Figures are means over the seeds, with their standard deviation."
    )
    report.heading("At the end of training")
    columns = {
        "Test error (%)": "test_error",
        "Test loss": "test_loss",
        "Train error (%)": "train_error",
        "Train loss": "train_loss",
    }
    report.table(
        ["Variant", *columns],
        [[name, *(_final(study, name, field) for field in columns.values())] for name in VARIANTS],
    )
    report.heading("Training and test curves")
    with report.figure("curves", 9, 6, "Both kinds of sample are scored with no unit dropped.") as figure:
        for axes, (title, field) in zip(figure.subplots(2, 2, sharex=True).flat, columns.items()):
            for name, colour in zip(VARIANTS, COLOURS):
                _band(axes, study.curves(name, "iteration")[0], _scaled(study.curves(name, field), field), colour, name)
            axes.set(title=title, xlabel="iteration" if field.startswith("train") else "")
        axes.legend()
    report.heading("Averaging thinned nets")
    caption = "The mean prediction of N thinned nets. Dotted lines show the one scaled net that stands in for them all."
    with report.figure("averaging", 9, 3.4, caption) as figure:
        for axes, title, field in zip(figure.subplots(1, 2), columns, Score._fields):
            for name, colour in zip(VARIANTS, COLOURS):
                if VARIANTS[name].dropout:
                    scores = [
                        [getattr(at, field) for at in run.averaged.values()]
                        for run in study.runs
                        if run.variant == name
                    ]
                    _band(axes, np.array(trainer.counts), _scaled(np.array(scores), field), colour, name)
                    axes.axhline(
                        _scaled(study.curves(name, f"test_{field}"), field)[:, -1].mean(), color=colour, linestyle=":"
                    )
            axes.set(title=title, xlabel="N", xscale="log")
            plain_log_ticks(axes.xaxis)
        axes.plot([], [], ":", color=MUTED, label="the scaled net")
        axes.legend()
    report.csv(
        "curves",
        ["variant", "seed", *Point._fields],
        ([run.variant, run.seed, *at] for run in study.runs for at in run.curve),
    )
    report.csv(
        "averaging",
        ["variant", "seed", "samples", "test_error", "test_loss"],
        ([run.variant, run.seed, count, *at] for run in study.runs for count, at in run.averaged.items()),
    )
    report.save()


def _scaled(values: Array, field: str) -> Array:
    return 100 * values if field.endswith("error") else values


def _final(study: DropoutStudy, variant: str, field: str) -> str:
    values, digits = _scaled(study.curves(variant, field), field)[:, -1], 2 if field.endswith("error") else 3
    return f"{values.mean():.{digits}f} ± {values.std():.{digits}f}"


def _band(axes: Axes, x: Array, by_seed: Array, colour: str, label: str) -> None:
    mean, spread = by_seed.mean(0), by_seed.std(0)
    axes.plot(x, mean, color=colour, label=label, marker="o" if len(x) < 10 else "")
    axes.fill_between(x, mean - spread, mean + spread, color=colour, alpha=0.15, linewidth=0)
