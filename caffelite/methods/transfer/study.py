"""How transferable each layer's features are: the experiment of Yosinski, Clune, Bengio and Lipson (2014)."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path

import numpy as np

from caffelite.blob import Array
from caffelite.errors import require
from caffelite.formats.text import PathLike
from caffelite.ir.operations import Precision
from caffelite.methods.experiment import Experiment, Runs, seed_for
from caffelite.methods.feeding import FedSolver, Samples, rows_of, score, size_of
from caffelite.methods.surgery import copy_layers, freeze, weighted_layers
from caffelite.reports.page import Report
from caffelite.reports.style import COLOURS, MUTED
from caffelite.solvers.settings import SolverSource

# Whose layers are copied, and whether they stay frozen.
TREATMENTS = {"BnB": ("B", True), "BnB+": ("B", False), "AnB": ("A", True), "AnB+": ("A", False)}
MAX_SKIPPED_SAMPLES = 5_000_000  # in a row, before a half counts as absent from the training data


@dataclass(frozen=True)
class TransferRun:
    treatment: str  # baseA, baseB or one of TREATMENTS
    n: int  # how many layers were copied
    seed: int
    accuracy: float  # top-1, on the test samples of the half that it was trained on


@dataclass(frozen=True)
class TransferStudy:
    runs: list[TransferRun]
    report: Path

    def accuracies(self, treatment: str, n: int = 0) -> Array:
        """One for each seed."""
        return np.array([run.accuracy for run in self.runs if (run.treatment, run.n) == (treatment, n)])


def study_transfer(
    solver: SolverSource,
    output: PathLike = "transfer-study",
    *,
    seeds: int = 3,
    layers: Sequence[int] | None = None,
    classes_a: Sequence[int] | None = None,
    precision: Precision = "float32",
    force: bool = False,
) -> TransferStudy:
    """Train on two halves of the classes, move the first n layers between them, and write a report to `output`.

    `layers` lists the values of n. Without `classes_a`, each seed splits the classes at random.
    """
    experiment = Experiment(solver, seeds, precision)
    groups = weighted_layers(experiment.train.layers, experiment.train.blob_counts)
    require(len(groups) > 1, f"{experiment.source}: the net needs at least two weighted layers")
    depths = sorted(set(layers or range(1, len(groups))))
    require(0 < depths[0] <= depths[-1] < len(groups), f"layers must be from 1 to {len(groups) - 1} for this net")
    splits = {seed: _split(experiment, seed, classes_a) for seed in experiment.seeds}
    report = Report(output, "Transfer study", subject=f"{experiment.fingerprint} {classes_a}", force=force)
    record = Runs(report.folder, experiment.fingerprint, seeds * (2 + len(TREATMENTS) * len(depths)))
    runs = []
    for seed, halves in splits.items():
        trial = _Trial(experiment, record, seed, halves)
        for half in halves:
            accuracy = record.result(f"base{half}", seed, partial(trial.base, half), halves)
            runs.append(TransferRun(f"base{half}", 0, seed, accuracy))
        for n in depths:
            copied = [name for group in groups[:n] for name in group]
            for treatment, (half, frozen) in TREATMENTS.items():
                run = partial(trial.transfer, half, copied, frozen)
                runs.append(
                    TransferRun(treatment, n, seed, record.result(treatment.replace("n", str(n)), seed, run, halves))
                )
    study = TransferStudy(runs, report.page)
    _write_report(report, study, experiment, {n: groups[n - 1][0] for n in depths}, splits)
    return study


def _split(experiment: Experiment, seed: int, classes_a: Sequence[int] | None) -> dict[str, list[int]]:
    classes = np.unique(experiment.test_samples[experiment.test.labels]).astype(int).tolist()
    require(len(classes) >= 4, f"the test samples have {len(classes)} classes, and two halves need at least 4")
    if classes_a is None:
        classes_a = np.random.default_rng(seed).permutation(classes)[: len(classes) // 2].tolist()
    a, b = sorted(set(classes_a)), sorted(set(classes) - set(classes_a))
    require(set(a) <= set(classes), f"classes_a has {sorted(set(a) - set(classes))}, which no test sample has")
    require(min(len(a), len(b)) >= 2, "classes_a must leave at least 2 classes in each half")
    return {"A": a, "B": b}


def only_classes(batches: Iterator[Samples], labels: str, classes: Sequence[int], size: int) -> Iterator[Samples]:
    """Batches of the same stream's samples of these classes."""
    waiting: list[Samples] = []
    count = skipped = 0
    for batch in batches:
        chosen = np.flatnonzero(np.isin(batch[labels].reshape(-1), classes))
        skipped = 0 if len(chosen) else skipped + size_of(batch)
        require(
            skipped < MAX_SKIPPED_SAMPLES, f"{skipped:,} training samples in a row have none of the classes {classes}"
        )
        if len(chosen):
            waiting.append(rows_of(batch, chosen))
            count += len(chosen)
        while count >= size:
            joined = {name: np.concatenate([part[name] for part in waiting]) for name in batch}
            yield rows_of(joined, slice(size))
            waiting, count = [rows_of(joined, slice(size, None))], count - size


@dataclass
class _Trial:
    """The runs of one seed."""

    experiment: Experiment
    record: Runs
    seed: int
    halves: dict[str, list[int]]

    def base(self, half: str) -> float:
        solver = self._solver(half, seed_for(self.seed, half), frozen=())
        accuracy = self._train(solver, half)
        solver.net.save(self._weights(half))
        return accuracy

    def transfer(self, half: str, copied: list[str], frozen: bool) -> float:
        # All treatments start their upper layers alike, and differently from both bases.
        solver = self._solver("B", seed_for(self.seed, "upper layers"), frozen=copied if frozen else ())
        copy_layers(self.experiment.load(self._weights(half)), solver.net, copied)
        return self._train(solver, "B")

    def _weights(self, half: str) -> Path:
        return self.record.path(f"base{half}", self.seed, ".caffemodel", self.halves)

    def _solver(self, half: str, seed: int, frozen: Sequence[str]) -> FedSolver:
        side = self.experiment.train
        layers = copy.deepcopy(side.layers)
        for layer in layers:
            if layer.name in frozen:
                freeze(layer, side.blob_counts[layer.name])
        batches = only_classes(side.stream(seed), side.labels, self.halves[half], side.batch_size)
        return self.experiment.solver(layers, batches, seed)

    def _train(self, solver: FedSolver, half: str) -> float:
        self.record.train(solver)
        experiment = self.experiment
        labels = experiment.test_samples[experiment.test.labels].reshape(-1)
        rows = np.flatnonzero(np.isin(labels, self.halves[half]))
        net = experiment.scoring_net(solver.net, experiment.test.layers)
        return 1 - score(experiment.predict(net, experiment.test_samples, rows), labels[rows]).error


def _write_report(
    report: Report,
    study: TransferStudy,
    experiment: Experiment,
    names: dict[int, str],
    splits: dict[int, dict[str, list[int]]],
) -> None:
    base = 100 * study.accuracies("baseB")
    percent = {kind: 100 * np.array([study.accuracies(kind, n) for n in names]) for kind in TREATMENTS}
    report.text(
        f"{experiment.source}: {len(study.runs)} runs of {experiment.settings.max_iter:,} iterations. "
        "baseA and baseB each learn half of the classes. The others copy the first n layers from one of them, "
        "start the rest afresh, and learn half B. In BnB and AnB the copied layers are frozen; with a + they learn."
    )
    report.heading("Accuracy on half B")
    caption = "Means over the seeds, with one standard deviation. On the right, each split's difficulty cancels."
    with report.figure("transfer", 9, 3.8, caption) as figure:
        titles = ("Top-1 accuracy (%)", "Against the same seed's baseB (points)")
        for axes, title, offset in zip(figure.subplots(1, 2), titles, (0, base)):
            middle, spread = np.mean(base - offset), np.std(base - offset)
            axes.axhline(middle, color=MUTED, linestyle=":", label="baseB")
            axes.axhspan(middle - spread, middle + spread, color=MUTED, alpha=0.08, linewidth=0)
            for kind, (half, frozen) in TREATMENTS.items():
                values, colour = percent[kind] - offset, COLOURS[half == "A"]
                mean, spread = values.mean(1), values.std(1)
                axes.plot(list(names), mean, "o-" if frozen else "s--", color=colour, label=kind)
                axes.fill_between(list(names), mean - spread, mean + spread, color=colour, alpha=0.12, linewidth=0)
            axes.set(title=title, xlabel="n, and the last copied layer")
            axes.set_xticks(list(names), [f"{n}\n{name}" if len(names) < 10 else str(n) for n, name in names.items()])
        axes.legend()
    report.table(
        ["n", "Last copied layer", *(f"{kind} (%)" for kind in TREATMENTS)],
        [
            [n, name, *(f"{each[row].mean():.1f} ± {each[row].std():.1f}" for each in percent.values())]
            for row, (n, name) in enumerate(names.items())
        ],
    )
    report.text(
        f"baseB reaches {base.mean():.1f} ± {base.std():.1f}%. "
        "Where BnB falls below it, the layers at the cut had adapted to each other. "
        "Where AnB falls below BnB, the features are specific to half A. "
        "Where AnB+ is above BnB+, half A has left a lasting gain."
    )
    report.heading("The halves")
    bases = zip(splits.items(), 100 * study.accuracies("baseA"), base)
    report.table(
        ["Seed", "Classes of A", "Classes of B", "baseA (%)", "baseB (%)"],
        [[seed, *(" ".join(map(str, half)) for half in halves.values()), a, b] for (seed, halves), a, b in bases],
        "halves",
    )
    report.csv("runs", ["treatment", "n", "seed", "accuracy"], map(astuple, study.runs))
    report.save()
