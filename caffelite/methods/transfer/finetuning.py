"""Adapts a trained net to a folder of images, and writes plain Caffe files."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from caffelite.blob import Array
from caffelite.data.workers import Workers
from caffelite.errors import require
from caffelite.formats.atomic import atomic_path, refuse_existing
from caffelite.formats.prototxt import NetFile, write_prototxt
from caffelite.formats.text import PathLike
from caffelite.graph.phases import net_state
from caffelite.ir.operations import Precision
from caffelite.methods.feeding import (
    FedSolver,
    Samples,
    collect,
    feed,
    forward_each,
    in_batches,
    rows_of,
    score,
    shuffled_rows,
)
from caffelite.methods.image_folder import ImageFolder
from caffelite.methods.surgery import Layers, assemble, copy_layers, read_from_outside, unused_name
from caffelite.methods.transfer.adaptation import Adaptation, fixed_prefix
from caffelite.net import Net, net_file
from caffelite.preprocessing import Preprocessing
from caffelite.proto.caffe_pb2 import TEST, TRAIN, LayerParameter, NetParameter, SolverParameter
from caffelite.solvers.diagnosis import require_finite_weights
from caffelite.support.progress import progress_bar, track

DEPLOY, WEIGHTS, LABELS = "deploy.prototxt", "weights.caffemodel", "labels.txt"
TRAIN_VAL, SOLVER, LISTS = "train_val.prototxt", "solver.prototxt", {TRAIN: "train.txt", TEST: "val.txt"}
FEATURE_BATCH = 16
# Adam moves a score by up to the rate times the sum of the features' sizes. The default rate suits this sum.
USUAL_FEATURE_SUM = 2000


class Epoch(NamedTuple):
    number: int
    train_loss: float
    validation_loss: float  # NaN with no validation set, like the accuracy
    validation_accuracy: float


@dataclass(frozen=True)
class Finetuned:
    model: Path
    weights: Path
    labels: Path
    preprocessing: Preprocessing  # what `predict` must be given too
    history: list[Epoch]


def finetune(
    model: PathLike | NetParameter | NetFile,
    weights: PathLike,
    data: PathLike,
    output: PathLike = "finetuned",
    *,
    keep: int | None = None,
    freeze: int | bool = True,
    epochs: int = 20,
    batch_size: int = 32,
    lr: float = 0.001,
    validation: float = 0.2,
    mirror: bool = False,
    seed: int = 1,
    mean: float | Sequence[float] | PathLike | None = None,
    scale: float | None = None,
    rgb: bool = False,
    resize: int | tuple[int, int] | None = None,
    inputs: Mapping[str, Sequence[int]] | None = None,
    level: int | None = None,
    stages: Sequence[str] | None = None,
    fork: str | None = None,
    precision: Precision = "float32",
    force: bool = False,
    after_epoch: Callable[[Epoch], object] = lambda epoch: None,
) -> Finetuned:
    """Give the net a new classifier, train it on `data`, which has one subfolder for each class, and write `output`.

    The first `keep` weighted layers start from `weights`: by default all but the classifier. `freeze` is how many of
    those stay fixed, with True for all. `mean` and `scale` default to those of the net's data layer, if it has one.
    """
    require(min(epochs, batch_size) >= 1, "epochs and batch_size must be at least 1")
    require(0 < lr < math.inf, f"lr is {lr}; it must be a number above 0")
    require(0 <= validation < 1, f"validation is {validation}; it is a share, at least 0 and below 1")
    require(0 <= seed < 2**63, f"seed is {seed}; it must be from 0 to 2^63 - 1")
    output = Path(output)
    require(output.is_dir() or not output.exists(), f"{output} is a file; the output must be a folder")
    for name in (DEPLOY, WEIGHTS, LABELS, TRAIN_VAL, SOLVER, *LISTS.values()):
        refuse_existing(output / name, force)
    folder, file = ImageFolder.read(data), net_file(model, fork)
    net = Adaptation(file, net_state(file.message, TRAIN, level, stages), weights, inputs or {}, len(folder.classes))
    keep = len(net.groups) if keep is None else keep
    frozen = keep if freeze is True else int(freeze)
    require(
        1 <= keep <= len(net.groups),
        f"keep is {keep}; it must be from 1 to {len(net.groups)}, the weighted layers before the classifier",
    )
    require(0 <= frozen <= keep, f"freeze is {frozen}; it must be from 0 to {keep}, the number of kept layers")
    transform = net.source.transform_param
    own_mean = transform.mean_file or list(transform.mean_value) or 0.0
    preprocessing = Preprocessing(
        own_mean if mean is None else mean, transform.scale if scale is None else scale, rgb, resize
    )

    deploy = assemble(net.name, {net.image: (1, *net.shape)}, net.for_deploying())
    whole = Net(deploy, TEST, weights=weights, observable=False, precision=precision)
    whole.engine.unloaded.refuse_use(0, max(map(whole.engine.layer_index, net.names(keep))) + 1)
    output.mkdir(parents=True, exist_ok=True)  # a place that cannot be written fails now, not after the training

    layers = net.for_training(keep, frozen)
    cut = 0 if mirror else fixed_prefix(layers, {net.scores, *net.names(len(net.groups))} - set(net.names(frozen)))
    samples = _features(net, whole, layers[:cut], read_from_outside(layers[cut:-1]), folder, preprocessing)
    classifier = layers[-2]
    if classifier.bottom[0] in samples and frozen == len(net.groups):
        sizes = np.abs(samples[classifier.bottom[0]][:: math.ceil(len(folder.paths) / 100)])
        classifier.param.add(lr_mult=USUAL_FEATURE_SUM / (float(sizes.sum(dtype=np.float64)) / len(sizes) or 1))

    rows = dict(zip((TRAIN, TEST), folder.split(validation, seed)))
    batch_size = min(batch_size, len(rows[TRAIN]))
    settings = _settings(lr, math.ceil(len(rows[TRAIN]) / batch_size), epochs, seed)
    batches: Iterator[Samples] = (rows_of(samples, chosen) for chosen in shuffled_rows(rows[TRAIN], batch_size, seed))
    shapes = {name: (batch_size, *values.shape[1:]) for name, values in samples.items()}
    batches = _mirrored(batches, net.image, seed) if mirror else batches
    solver = FedSolver(settings, assemble(net.name, shapes, layers[cut:]), batches, precision)
    copy_layers(whole, solver.net, solver.net.params.keys() & net.names(keep))
    del shapes[net.label]
    head = Net(assemble(net.name, shapes, net.for_deploying()[cut:]), TEST, observable=False, precision=precision)
    head.share_with(solver.net)

    history = []
    for number in range(1, epochs + 1):
        with progress_bar(f"Epoch {number} of {epochs}", settings.average_loss) as advance:
            solver.after_iteration[:] = [advance]
            solver.step(settings.average_loss)
        error = loss = math.nan
        if len(rows[TEST]):
            predicted = forward_each(head, in_batches(samples, batch_size, rows[TEST]), net.probabilities)
            error, loss = score(predicted, folder.labels[rows[TEST]])
        history.append(Epoch(number, solver.smoothed_loss, loss, 1 - error))
        after_epoch(history[-1])

    require_finite_weights(solver.net, solver.iter)
    whole.share_with(solver.net)
    whole.save(output / WEIGHTS)
    write_prototxt(deploy, output / DEPLOY)
    _write_lines(output / LABELS, folder.classes)
    for phase, name in LISTS.items():
        _write_lines(output / name, [f"{folder.paths[row].absolute()} {folder.labels[row]}" for row in rows[phase]])
    _write_training_files(output, net, layers, settings, preprocessing, batch_size, len(rows[TEST]), mirror)
    return Finetuned(output / DEPLOY, output / WEIGHTS, output / LABELS, preprocessing, history)


def _features(
    net: Adaptation, whole: Net, prefix: Layers, blobs: list[str], folder: ImageFolder, preprocessing: Preprocessing
) -> Samples:
    """Each image's label, and its values of these blobs after the prefix, which may be empty."""
    runner = Net(assemble(net.name, {net.image: (FEATURE_BATCH, *net.shape)}, prefix), TEST, observable=False)
    runner.precision = whole.precision
    runner.share_with(whole)
    workers = Workers()

    def batches() -> Iterator[Samples]:
        for start in track(range(0, len(folder.paths), FEATURE_BATCH), "Reading the images"):
            paths = folder.paths[start : start + FEATURE_BATCH]
            feed(runner, {net.image: np.stack(workers.map(lambda path: preprocessing.load(path, net.shape), paths))})
            values = runner.forward(blobs)
            for name in blobs:
                require(values[name].shape[:1] == (len(paths),), f'"{name}" does not have one row for each image')
                require(
                    np.isfinite(values[name]).all(), f'"{name}" is not finite; check the weights, --mean and --scale'
                )
            yield {name: values[name] for name in blobs}

    return collect(batches(), len(folder.paths)) | {net.label: folder.labels}


def _mirrored(batches: Iterator[Samples], image: str, seed: int) -> Iterator[Samples]:
    generator = np.random.default_rng([seed, 1])
    for batch in batches:
        images: Array = batch[image]
        flipped = generator.random(len(images)) < 0.5
        images[flipped] = images[flipped, ..., ::-1]
        yield batch


def _settings(lr: float, steps_per_epoch: int, epochs: int, seed: int) -> SolverParameter:
    return SolverParameter(
        type="Adam",
        base_lr=lr,
        lr_policy="poly",
        power=1,
        momentum=0.9,
        max_iter=steps_per_epoch * epochs,
        average_loss=steps_per_epoch,
        display=steps_per_epoch,
        random_seed=seed,
        solver_mode=SolverParameter.CPU,
    )


def _write_lines(path: Path, lines: Sequence[str]) -> None:
    with atomic_path(path) as temporary:
        temporary.write_bytes(b"".join(os.fsencode(line) + b"\n" for line in lines))


def _reversed_channels(bottom: str, top: str, others: Layers) -> Layers:
    planes = [unused_name(colour, others) for colour in ("blue", "green", "red")]
    return [
        LayerParameter(name=unused_name("planes", others), type="Slice", bottom=[bottom], top=planes),
        LayerParameter(name=unused_name("rgb", others), type="Concat", bottom=planes[::-1], top=[top]),
    ]


def _write_training_files(
    output: Path,
    net: Adaptation,
    layers: Layers,
    settings: SolverParameter,
    preprocessing: Preprocessing,
    batch_size: int,
    held_out: int,
    mirror: bool,
) -> None:
    """A net and a solver with which Caffe goes on training. ImageData stretches images, and takes a mean by channel."""
    channels, height, width = net.shape
    sources, image = [], net.image
    if swapped := preprocessing.rgb and channels == 3:  # ImageData gives only BGR
        image = unused_name("bgr", layers)
        layers = [*_reversed_channels(image, net.image, layers), *layers]
    mean = preprocessing.mean_for(net.shape).mean((1, 2))[:: -1 if swapped else 1]
    for phase in (TRAIN, TEST) if held_out else (TRAIN,):
        source = LayerParameter(name=unused_name("images", layers), type="ImageData", top=[image, net.label])
        source.include.add(phase=phase)
        source.transform_param.scale, source.transform_param.mirror = preprocessing.scale, mirror and phase == TRAIN
        source.transform_param.mean_value.extend(mean.tolist())
        listed = source.image_data_param
        listed.source, listed.shuffle, listed.is_color = str(output / LISTS[phase]), phase == TRAIN, channels == 3
        listed.new_height, listed.new_width, listed.batch_size = height, width, batch_size if phase == TRAIN else 1
        sources.append(source)
    name = unused_name("accuracy", layers)
    accuracy = LayerParameter(name=name, type="Accuracy", bottom=[net.scores, net.label], top=[name])
    accuracy.include.add(phase=TEST)
    write_prototxt(NetParameter(name=net.name, layer=[*sources, *layers, accuracy]), output / TRAIN_VAL)
    settings = copy.deepcopy(settings)
    settings.net, settings.snapshot_prefix = str(output / TRAIN_VAL), str(output / "snapshot")
    if held_out:
        settings.MergeFrom(SolverParameter(test_iter=[held_out], test_interval=settings.display))
    write_prototxt(settings, output / SOLVER)
