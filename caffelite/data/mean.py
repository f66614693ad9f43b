"""Averaging the images of a database."""

from __future__ import annotations

from itertools import islice

import numpy as np

from caffelite.blob import Array
from caffelite.data.database import Record, open_database, record_name
from caffelite.data.datum import RawLayout, datum_image, parse_datum
from caffelite.data.transform import describe_shape
from caffelite.data.workers import Workers
from caffelite.errors import CaffeError, located
from caffelite.formats.text import PathLike
from caffelite.support.log import log
from caffelite.support.progress import progress_bar

MEAN_STEP_VALUES = 2**20  # summed at a time
MEAN_STEP_IMAGES = 256  # too few for bytes to overflow 16 bits


def mean_image(source: PathLike) -> Array:
    """The mean of a database's images, as float32 of (1, channels, height, width)."""
    database = open_database(source)
    first_key, first_record = database.first()
    with located(record_name(source, first_key)):
        shape = datum_image(parse_datum(first_record)).shape

    def load(record: Record) -> Array:
        with located(record_name(source, record[0])):
            image = datum_image(parse_datum(record[1]))
            if image.shape != shape:
                raise CaffeError(
                    f"the image is {describe_shape(image.shape)}, but the first is {describe_shape(shape)}; "
                    "a mean needs images of one size"
                )
        return image

    layout, workers, records = RawLayout(first_record), Workers(), database.records()
    total, count = np.zeros(shape), 0
    step = min(max(8, MEAN_STEP_VALUES // total.size), MEAN_STEP_IMAGES)
    with progress_bar("Averaging", database.size) as advance:
        while some := list(islice(records, step)):
            if unpacked := layout.unpack([value for _, value in some]):
                total += unpacked[0].sum(axis=0, dtype=np.uint16)
            else:
                for image in workers.map(load, some):
                    total += image
            count += len(some)
            advance(len(some))
    log.info(f"Processed {count} files.")
    return (total / count).astype(np.float32)[None]
