"""The example that `caffelite demo` trains: plain Caffe files, and a sample of Fashion-MNIST."""

from __future__ import annotations

import json
import os
from importlib.resources import files
from pathlib import Path

import numpy as np

from caffelite.data.datasets import DATASETS, write_class_names
from caffelite.data.images import encode_image
from caffelite.data.writer import write_images
from caffelite.formats.atomic import atomic_path, refuse_existing
from caffelite.formats.text import PathLike

TEXT_FILES = ("train_val.prototxt", "deploy.prototxt", "solver.prototxt", "fashion-mnist-license.txt")
BUNDLED_FOLDER = "caffelite-demo"  # as the bundled files spell their own folder
SAMPLE_CLASSES = {"trouser": 1, "sneaker": 7, "bag": 8, "ankle-boot": 9}


def write_demo(folder: PathLike, force: bool = False) -> Path:
    """Write the example, and return the path of its solver. With `force`, other files in the folder stay."""
    refuse_existing(folder, force)
    if os.path.exists(folder):
        _write_files(Path(folder), Path(folder))
    else:
        with atomic_path(folder) as partial:
            _write_files(partial, Path(folder))
    return Path(folder, "solver.prototxt")


def _write_files(folder: Path, final_folder: Path) -> None:
    bundle = files(__name__)
    with bundle.joinpath("fashion-mnist-sample.npz").open("rb") as file:
        sample = dict(np.load(file))
    for split in ("train", "test"):
        write_images(folder / f"{split}_lmdb", sample[f"{split}_images"], sample[f"{split}_labels"], force=True)
    write_class_names(folder / "labels.txt", DATASETS["fashion-mnist"])

    # Caffe takes paths from the working folder, so only absolute ones work from everywhere.
    location = json.dumps(final_folder.absolute().as_posix(), ensure_ascii=False)[1:-1]  # a prototxt escapes alike
    for name in TEXT_FILES:
        text = bundle.joinpath(name).read_text(encoding="utf-8").replace(f'"{BUNDLED_FOLDER}/', f'"{location}/')
        (folder / name).write_text(text, encoding="utf-8")

    (folder / "samples").mkdir(exist_ok=True)
    for name, label in SAMPLE_CLASSES.items():
        image = sample["test_images"][sample["test_labels"] == label][0]
        (folder / "samples" / f"{name}.png").write_bytes(encode_image(image.transpose(1, 2, 0), "png"))
