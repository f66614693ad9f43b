"""The files that features.py works on. Each is made when it is first asked for."""

import itertools
import shutil
from functools import cache
from pathlib import Path

import h5py
import numpy as np
from architectures import net_message, solver_text
from net_jobs import set_statistics
from PIL import Image

import caffelite
from caffelite.data.writer import write_images

CLASSES, PHOTO_HEIGHT, PHOTO_WIDTH = 10, 180, 240
_numbers = itertools.count()


def new_path(suffix=""):
    """In the working directory, which is a temporary one."""
    return Path(f"file{next(_numbers)}{suffix}").resolve()


def written(content):
    path = new_path(".txt")
    path.write_text(str(content))
    return path


@cache
def model(body, *shape):
    """A deploy prototxt, and its weights."""
    net_file, weights = written(net_message(body, shape)), new_path(".caffemodel")
    net = caffelite.Net(net_file, caffelite.TEST)
    set_statistics(net)
    net.save(weights)
    return net_file, weights


def solver(body, shape, settings="momentum: 0.9", source=None):
    return written(solver_text(written(net_message(body, shape, True, source)), settings))


@cache
def photos(count):
    """A folder with one subfolder of JPEG files for each class, and the paths. They are smooth, as photos are."""
    folder, rng = new_path(), np.random.default_rng(0)
    paths = [folder / f"{index % CLASSES}/{index}.jpg" for index in range(count)]
    for index, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        if index < 100:
            coarse = Image.fromarray(rng.integers(0, 256, (18, 24, 3), np.uint8))
            coarse.resize((PHOTO_WIDTH, PHOTO_HEIGHT)).save(path, quality=90)
        else:
            shutil.copy(paths[index % 100], path)
    return folder, paths


def photo_list(count):
    return written("".join(f"{path} {path.parent.name}\n" for path in photos(count)[1]))


def window_list(count):
    windows = "2\n1 0.9 20 20 150 140\n0 0.1 60 30 220 170\n"
    entries = (f"# {i}\n{path}\n3\n{PHOTO_HEIGHT}\n{PHOTO_WIDTH}\n{windows}" for i, path in enumerate(photos(count)[1]))
    return written("".join(entries))


def _samples(count, shape):
    return np.random.default_rng(0).integers(0, 256, (count, *shape), np.uint8), np.arange(count) % CLASSES


@cache
def database(count, shape, backend="lmdb"):
    write_images(path := new_path(), *_samples(count, shape), backend)
    return str(path)


def hdf5_list(count, shape):
    with h5py.File(path := new_path(".h5"), "w") as file:
        file["data"], file["label"] = (array.astype(np.float32) for array in _samples(count, shape))
    return written(f"{path}\n")
