"""Writes the values of a net's blobs to databases, one Datum for each sample."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from contextlib import ExitStack

from caffelite.data.datum import image_record
from caffelite.data.writer import create_database
from caffelite.errors import located, require
from caffelite.formats.text import PathLike
from caffelite.net import Net
from caffelite.support.log import log
from caffelite.support.progress import track


def extract_features(
    net: Net,
    blobs: Sequence[str],
    databases: Sequence[PathLike],
    batches: int,
    backend: str = "lmdb",
    force: bool = False,
) -> None:
    """Run a net that reads its own data, and write each blob to the database at the same place in the list."""
    require(len(blobs) == len(databases), f"there are {len(blobs)} blobs but {len(databases)} databases")
    require(len(set(map(os.path.realpath, databases))) == len(databases), "each blob needs a database of its own")
    require(batches >= 1, f"the number of batches is {batches}; it must be at least 1")
    require(not net.inputs, f"{net._file.source} takes inputs; extracting features needs a net with a data layer")
    wanted = [net._blob(name) for name in blobs]
    keys = [itertools.count() for _ in blobs]
    with ExitStack() as stack:
        writers = [stack.enter_context(create_database(path, backend, force)) for path in databases]
        for _ in track(range(batches), "Extracting features"):
            net.forward(blobs)
            for name, blob, writer, numbers in zip(blobs, wanted, writers, keys):
                with located(f'the blob "{name}"'):
                    samples = blob.data.reshape(blob.num, blob.channels, blob.height, blob.width)
                for sample, number in zip(samples, numbers):
                    writer.put(b"%010d" % number, image_record(sample))
    for name, numbers in zip(blobs, keys):
        log.info("Extracted features of %d query images for feature blob %s", next(numbers), name)
