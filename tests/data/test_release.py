"""Dropping a data layer frees its source at once, with no help from the cycle collector."""

import gc
import weakref
from contextlib import suppress
from pathlib import Path

import lmdb
import pytest
from data_layers import Driven, random_images, write_hdf5_list, write_image_list, write_records

from caffelite.data.datum import image_record
from caffelite.errors import CaffeError

IMAGES = random_images(8)


@pytest.fixture(autouse=True)
def no_collector():
    gc.disable()
    yield
    gc.enable()


def reader(kind, bad):
    """A layer with batches of 4, whose record number `bad` cannot be read."""
    if kind in ("lmdb", "leveldb"):
        write_records("db", [b"\xff" if n == bad else image_record(image) for n, image in enumerate(IMAGES)], kind)
        return Driven("Data", 'data_param { source: "db" batch_size: 4 }')
    if kind == "hdf5":
        write_hdf5_list([1] * 8)
        driven = Driven("HDF5Data", 'hdf5_data_param { source: "hdf5.txt" batch_size: 4 }')
    elif kind == "images":
        write_image_list(IMAGES)
        driven = Driven("ImageData", 'image_data_param { source: "list.txt" batch_size: 4 }')
    else:
        write_image_list(IMAGES)
        Path("windows.txt").write_text("".join(f"# {n}\n{n}.png\n3 6 5 1\n0 0 0 0 3 3\n" for n in range(8)))
        settings = 'source: "windows.txt" batch_size: 4 fg_fraction: 0 cache_images: true'
        driven = Driven("WindowData", f"window_data_param {{ {settings} }} transform_param {{ crop_size: 4 }}")
    for file in Path().glob(f"{bad}.*"):
        file.write_bytes(b"cut")
    return driven


@pytest.mark.parametrize("kind", ["lmdb", "leveldb", "hdf5", "images", "windows"])
@pytest.mark.parametrize(("passes", "bad"), [(0, None), (1, None), (1, 7), (3, 7), (3, 4)])
def test_a_dropped_layer_frees_its_source(kind, passes, bad):
    driven = reader(kind, bad)
    for _ in range(passes):
        with suppress(CaffeError):
            driven.forward()
    source = weakref.ref(driven.layer._source)
    del driven
    assert source() is None
    if kind == "lmdb":
        lmdb.open("db").close()  # the library refuses a database that this process has open
