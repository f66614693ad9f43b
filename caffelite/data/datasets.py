"""Standard data sets, from their original archives to the databases that Caffe's examples name."""

from __future__ import annotations

import gzip
import math
import struct
import tarfile
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from caffelite.blob import Array
from caffelite.data.datum import image_record
from caffelite.data.writer import create_database, refuse_database
from caffelite.errors import CaffeError, located, require
from caffelite.formats.atomic import atomic_path, refuse_existing
from caffelite.formats.blobs import write_blob
from caffelite.formats.text import PathLike
from caffelite.support.log import log

Split = tuple[Array, Array]  # uint8 images of (count, channels, height, width), and their labels

MAX_UNPACKED_BYTES = 2**30
CIFAR_ARCHIVE = "cifar-10-binary.tar.gz"
CIFAR_SHAPE = (3, 32, 32)
CIFAR_BATCHES = {"train": [f"data_batch_{number}.bin" for number in range(1, 6)], "test": ["test_batch.bin"]}
CIFAR_FILES = [name for names in CIFAR_BATCHES.values() for name in names]


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    with located(str(path)):
        require(path.is_file(), "there is no such file")
        try:
            yield
        except (OSError, EOFError, zlib.error, tarfile.TarError) as error:
            raise CaffeError(f"the archive cannot be read: {error}") from error


def _archive(folder: Path, name: str) -> Path:
    path = folder / name
    require(path.is_file(), f"{path}: there is no such file; --from takes the folder of the original archives")
    return path


def _read_idx(path: Path, axes: int) -> Array:
    """An array of bytes in MNIST's format, from the archive or the file unpacked from it."""
    with _reading(path), gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        header = file.read(4 + 4 * axes)
        require(len(header) == 4 + 4 * axes and header[:4] == bytes([0, 0, 8, axes]), "it is not in MNIST's format")
        shape = struct.unpack(f">{axes}I", header[4:])
        require(0 < math.prod(shape) <= MAX_UNPACKED_BYTES, f"its size, {shape}, is out of range")
        data = file.read(math.prod(shape) + 1)
        require(len(data) == math.prod(shape), f"it does not hold the {shape} values that it announces")
    return np.frombuffer(data, np.uint8).reshape(shape)


def read_idx_pair(images_file: Path, labels_file: Path) -> Split:
    images, labels = _read_idx(images_file, axes=3), _read_idx(labels_file, axes=1)
    require(len(images) == len(labels), f"{images_file}: {len(images)} images have {len(labels)} labels")
    return images[:, None], labels


def read_mnist(folder: Path) -> dict[str, Split]:
    def find(name: str) -> Path:
        return folder / name if (folder / name).is_file() else _archive(folder, f"{name}.gz")

    return {
        split: read_idx_pair(find(f"{prefix}-images-idx3-ubyte"), find(f"{prefix}-labels-idx1-ubyte"))
        for split, prefix in (("train", "train"), ("test", "t10k"))
    }


def _cifar_records(name: str, size: int, file: IO[bytes]) -> Array:
    record_size = 1 + math.prod(CIFAR_SHAPE)
    require(0 < size <= MAX_UNPACKED_BYTES and size % record_size == 0, f"{name} does not hold whole CIFAR-10 records")
    return np.frombuffer(file.read(), np.uint8).reshape(-1, record_size)


def _cifar_splits(batches: dict[str, Array]) -> dict[str, Split]:
    records = {split: np.concatenate([batches.pop(name) for name in names]) for split, names in CIFAR_BATCHES.items()}
    return {split: (rows[:, 1:].reshape(-1, *CIFAR_SHAPE), rows[:, 0]) for split, rows in records.items()}


def read_cifar10(folder: Path) -> dict[str, Split]:
    path, batches = _archive(folder, CIFAR_ARCHIVE), {}
    with _reading(path), gzip.open(path) as unpacked:
        with tarfile.open(fileobj=unpacked, mode="r:") as archive:
            for member in archive:
                if (name := Path(member.name).name) in CIFAR_FILES and member.isfile():
                    file = archive.extractfile(member)
                    assert file is not None
                    batches[name] = _cifar_records(name, member.size, file)
        unpacked.read(MAX_UNPACKED_BYTES // 1024)  # gzip checks its CRC on reaching the end
        missing = [name for name in CIFAR_FILES if name not in batches]
        require(not missing, f"it lacks {', '.join(missing)}")
    return _cifar_splits(batches)


def read_cifar10_batches(folder: Path) -> dict[str, Split]:
    """From the files that were unpacked from the archive."""
    batches = {}
    for name in CIFAR_FILES:
        with _reading(path := folder / name), path.open("rb") as file:
            batches[name] = _cifar_records("it", path.stat().st_size, file)
    return _cifar_splits(batches)


def write_split(path: PathLike, split: Split, backend: str, force: bool, key_digits: int = 8) -> None:
    """A database of images and labels that are all bytes. Their Datums differ only in the pixels and the ending."""
    images, labels = split
    whole = image_record(images[0])
    head, endings = whole[: -images[0].size], [image_record(images[0], label)[len(whole) :] for label in range(256)]
    key = b"%%0%dd" % max(key_digits, len(str(len(images) - 1)))
    with create_database(path, backend, force) as writer:
        for number, (image, label) in enumerate(zip(images, labels.tolist())):
            writer.put(key % number, b"".join((head, image, endings[label])))
    log.info(f"Wrote {len(images)} images to {path}")


@dataclass(frozen=True)
class Dataset:
    prefix: str  # of its databases' names
    mirrors: tuple[str, ...]
    checksums: dict[str, str]  # MD5, by archive
    read: Callable[[Path], dict[str, Split]]
    classes: tuple[str, ...]


DATASETS = {
    "mnist": Dataset(
        "mnist",
        ("https://ossci-datasets.s3.amazonaws.com/mnist", "https://storage.googleapis.com/cvdf-datasets/mnist"),
        {
            "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
            "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
            "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
        },
        read_mnist,
        tuple("0123456789"),
    ),
    "fashion-mnist": Dataset(
        "mnist",  # it stands in for MNIST under any net
        (
            "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion",
            "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
        ),
        {
            "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
        },
        read_mnist,
        ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    ),
    "cifar10": Dataset(
        "cifar10",
        ("https://www.cs.toronto.edu/~kriz",),
        {CIFAR_ARCHIVE: "c32a1d4ab5d03f1284b67883e8d87530"},
        read_cifar10,
        ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"),
    ),
}


def build_dataset(
    dataset: Dataset, folder: PathLike, archives: PathLike | None = None, backend: str = "lmdb", force: bool = False
) -> None:
    """Write both databases, the training images' mean and the class names. Without `archives`, download them."""
    databases = {split: Path(folder, f"{dataset.prefix}_{split}_{backend}") for split in ("train", "test")}
    mean_file, labels_file = Path(folder, "mean.binaryproto"), Path(folder, "labels.txt")
    for path in databases.values():
        refuse_database(path, force)
    for path in (mean_file, labels_file):
        refuse_existing(path, force)

    splits = _download_and_read(dataset) if archives is None else dataset.read(Path(archives))
    for split, path in databases.items():
        write_split(path, splits[split], backend, force)
    write_blob(mean_file, splits["train"][0].mean(axis=0, keepdims=True))
    write_class_names(labels_file, dataset)


def write_class_names(path: Path, dataset: Dataset) -> None:
    with atomic_path(path) as partial:
        partial.write_text("".join(f"{name}\n" for name in dataset.classes), encoding="utf-8")


def _download_and_read(dataset: Dataset) -> dict[str, Split]:
    from caffelite.data.download import download  # whose imports would slow each converter's start

    with tempfile.TemporaryDirectory(prefix="caffelite-download-") as folder:
        for name, md5 in dataset.checksums.items():
            download(dataset.mirrors, md5, Path(folder, name))
        return dataset.read(Path(folder))
