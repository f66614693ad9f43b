"""The report on a fine-tuned net: its curves, its accuracy by class, and what it gets wrong."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from caffelite.blob import Array
from caffelite.data.images import encode_image, resize_antialiased
from caffelite.methods.image_folder import ImageFolder
from caffelite.methods.transfer.inputs import Views
from caffelite.methods.transfer.learning import Best, Epoch, class_accuracies
from caffelite.reports.inline import gallery, line_chart, shaded_matrix
from caffelite.reports.page import Report

MOST_CLASSES = 24  # in the confusion matrix
MISTAKES, THUMBNAIL_SIDE = 24, 192


def write_report(
    report: Report,
    notes: Sequence[str],
    history: Sequence[Epoch],
    best: Best,
    parts: tuple[ImageFolder, ImageFolder],
    views: Views,
) -> None:
    train, held = parts
    if held.paths:
        report.text(
            f"The saved net is that of epoch {best.epoch.number}. It is right for {best.epoch.validation_accuracy:.1%} "
            f"of the {len(held.paths):,} validation images. They also chose the epoch, so new images may score lower."
        )
    else:
        report.text(f"The saved net is that of epoch {best.epoch.number}. No images were held out to measure it.")
    report.text(" ".join(notes))
    _curves(report, history, best.epoch.number)
    if held.paths:
        predicted = best.probabilities.argmax(1)
        _classes(report, train, held, predicted)
        _confusions(report, held, predicted)
        _mistakes(report, held, best.probabilities, views)
    report.save()


def _curves(report: Report, history: Sequence[Epoch], saved: int) -> None:
    _, train_loss, loss, accuracy = np.array(history).T
    if np.isfinite(loss).all():
        charts = line_chart("Loss", "Epoch", {"training": train_loss, "validation": loss}, saved)
        charts += line_chart("Accuracy (%)", "Epoch", {"validation": 100 * accuracy}, saved, first_colour=1)
    else:
        charts = line_chart("Loss", "Epoch", {"training": train_loss}, saved)
    report.heading("Training")
    report.markup(charts, "The dotted line marks the saved epoch.")
    report.csv("epochs", ["epoch", "train_loss", "validation_loss", "validation_accuracy"], history)


def _classes(report: Report, train: ImageFolder, held: ImageFolder, predicted: Array) -> None:
    count = len(held.classes)
    recall, precision = class_accuracies(predicted, held.labels, count), class_accuracies(held.labels, predicted, count)
    sizes = [np.bincount(part.labels, minlength=count).tolist() for part in (train, held)]
    shares = [["" if np.isnan(share) else round(100 * share, 1) for share in each] for each in (recall, precision)]
    rows = list(zip(held.classes, *sizes, *shares))
    report.heading("Accuracy by class")
    report.text(
        f"The mean over the classes is {np.nanmean(recall):.1%}, and the weakest come first. "
        "Precision is how often the net is right when it names the class."
    )
    header = ["Class", "Training images", "Validation images", "Accuracy (%)", "Precision (%)"]
    report.table(header, [rows[index] for index in np.argsort(recall, kind="stable")], "classes")


def _confusions(report: Report, held: ImageFolder, predicted: Array) -> None:
    count, wrong = len(held.classes), predicted != held.labels
    involved = np.bincount(np.concatenate([held.labels[wrong], predicted[wrong]]), minlength=count)
    shown = np.sort(np.argsort(-involved, kind="stable")[:MOST_CLASSES])
    counts = np.array([np.bincount(predicted[held.labels == label], minlength=count) for label in shown])
    caption = "Each row has the images of one class, and each column what the net took them for."
    if count > MOST_CLASSES:
        caption += f" Of {count:,} classes, these {MOST_CLASSES} are in the most mistakes."
    report.heading("Confusion matrix")
    report.markup(shaded_matrix([held.classes[label] for label in shown], counts[:, shown], counts.sum(1)), caption)


def _mistakes(report: Report, held: ImageFolder, probabilities: Array, views: Views) -> None:
    predicted, names = probabilities.argmax(1), held.classes
    sureness, due = probabilities.max(1), probabilities[np.arange(len(predicted)), held.labels]
    rows = [
        (path, names[label], names[guess], float(sure), float(own))
        for path, label, guess, sure, own in zip(held.paths, held.labels, predicted, sureness, due)
    ]
    report.csv("predictions", ["image", "class", "predicted", "probability", "probability_of_class"], rows)
    wrong = [rows[row] for row in np.argsort(due, kind="stable") if predicted[row] != held.labels[row]]
    report.heading("Worst mistakes")
    if not wrong:
        report.text("The net is right for every validation image.")
        return

    def thumbnail(path: Path) -> bytes:
        pixels = views.read(path)
        factor = THUMBNAIL_SIDE / max(pixels.shape[:2])
        height, width = (max(1, round(side * factor)) for side in pixels.shape[:2])
        return encode_image(resize_antialiased(pixels, height, width, "bicubic"), "jpg")

    worst = wrong[:MISTAKES]
    pictures = views.workers.map(thumbnail, [path for path, *_ in worst])
    cards = [
        (jpeg, name, f"taken for {guess}, {sure:.0%}", path.name)
        for jpeg, (path, name, guess, sure, _) in zip(pictures, worst)
    ]
    caption = (
        f"{len(worst)} of {len(wrong):,} mistakes, as the net saw them, starting where it gave the folder's class the "
        "least chance. Images in the wrong folder tend to show up here."
    )
    report.markup(gallery(cards), caption)
