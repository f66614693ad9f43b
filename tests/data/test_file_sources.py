"""ImageData, HDF5Data and WindowData."""

import shutil
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest
from data_layers import FILES, RECORDED, Driven, random_images, write_hdf5_list, write_image_list

from caffelite.data import hdf5_source
from caffelite.errors import CaffeError

CAFFE_WINDOWS = dict(np.load(RECORDED / "windows.npz"))


def image_layer(settings="", seed=0):
    return Driven("ImageData", f'image_data_param {{ source: "list.txt" batch_size: 4 {settings} }}', seed=seed)


def hdf5_layer(settings="", **options):
    return Driven("HDF5Data", f'hdf5_data_param {{ source: "hdf5.txt" batch_size: 4 {settings} }}', **options)


def window_layer(windows, settings="", transform="crop_size: 4"):
    for name in ("image0.png", "mean.binaryproto"):
        shutil.copyfile(FILES / name, name)
    Path("windows.txt").write_text(f"# 0\nimage0.png\n3\n12\n10\n{len(windows)}\n" + "\n".join(windows))
    settings = f'window_data_param {{ source: "windows.txt" batch_size: 32 {settings} }}'
    return Driven("WindowData", f"{settings} transform_param {{ {transform} }}")


def assert_shuffled_epochs(labels, size):
    epochs = labels.reshape(-1, size)
    assert (np.sort(epochs) == np.arange(size)).all()
    assert len(np.unique([np.arange(size), *epochs], axis=0)) == len(epochs) + 1


def test_images_are_shuffled_anew_in_each_epoch():
    images = random_images(10)
    write_image_list(images)
    data, labels = image_layer("shuffle: true").read(10)
    assert_shuffled_epochs(labels, 10)
    np.testing.assert_array_equal(data, images[labels.astype(int)])


def test_rand_skip_starts_anywhere_below_it():
    write_image_list(random_images(8))
    batches = {tuple(image_layer("rand_skip: 3", seed).forward()[1]) for seed in range(20)}
    assert batches == {(0, 1, 2, 3), (1, 2, 3, 4), (2, 3, 4, 5)}


def test_mixed_sizes_name_their_lines_unless_resized():
    write_image_list([*random_images(2), *random_images(1, (3, 4, 4))])
    with pytest.raises(CaffeError, match=r"list\.txt:3: 2\.png: the image is 3 x 4 x 4, but list\.txt:1"):
        image_layer().forward()
    assert image_layer("new_height: 2 new_width: 3 is_color: false").forward()[0].shape == (4, 1, 2, 3)
    with pytest.raises(CaffeError, match="both new_height and new_width"):
        image_layer("new_height: 2")


def test_missing_image_is_found_before_the_first_pass():
    write_image_list(random_images(9))
    Path("8.png").unlink()
    with pytest.raises(CaffeError, match=r"list\.txt:9: 8\.png"):
        image_layer()


@pytest.mark.parametrize("window_bytes", [1, 100, 2**20])
@pytest.mark.parametrize("options", [{}, {"chunks": (2, 1), "maxshape": (None, 2), "compression": "gzip"}])
def test_hdf5_gives_every_row_once_in_each_epoch(monkeypatch, window_bytes, options):
    monkeypatch.setattr(hdf5_source, "WINDOW_BYTES", window_bytes)
    monkeypatch.setattr(hdf5_source, "BLOCK_BYTES", 36)
    write_hdf5_list([17, 0, 1, 2], **options)
    np.testing.assert_array_equal(hdf5_layer().read(10)[1], np.arange(40) % 20)
    data, labels = hdf5_layer("shuffle: true").read(10)
    assert_shuffled_epochs(labels, 20)
    np.testing.assert_array_equal(data, np.outer(labels, [2, 3]))


def test_hdf5_file_larger_than_memory_is_shuffled_within_a_window(monkeypatch):
    monkeypatch.setattr(hdf5_source, "WINDOW_BYTES", 2**22)
    with h5py.File("huge.h5", "w") as file:  # 40 GB of rows that were never written, and take no room
        file.create_dataset("data", (10**6, 10**4), "float32", chunks=(4, 10**4), fillvalue=7)
        file["label"] = np.arange(10**6, dtype=np.float32)
    Path("hdf5.txt").write_text("huge.h5")
    tracemalloc.start()
    data, labels = hdf5_layer("shuffle: true").read(8)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**25
    assert (data == 7).all()
    assert np.ptp(labels) > 10**6 / 2


@pytest.mark.parametrize(
    ("datasets", "cause"),
    [
        ({"Data": np.zeros((2, 2)), "label": [0, 1]}, 'Did you mean "Data"'),
        ({"data": np.zeros((2, 2)), "label": [0]}, "same number of rows"),
        ({"data": np.zeros((2, 3)), "label": [0, 1]}, "the first file's"),
        ({"data": np.zeros((2, 2)), "label": [b"cat", b"dog"]}, "not numbers"),
        ({"data": np.zeros((2, 2)), "label": 1}, "no axis"),
    ],
)
def test_bad_hdf5_file_is_found_before_the_first_pass(datasets, cause):
    write_hdf5_list([5, 5])
    with h5py.File("1.h5", "w") as file:
        file.update(datasets)
    with pytest.raises(CaffeError, match=f"hdf5.txt:2: 1.h5: .*{cause}"):
        hdf5_layer()


def test_hdf5_list_must_be_a_list_of_hdf5_files():
    write_hdf5_list([5])
    shutil.copyfile("0.h5", "hdf5.txt")
    with pytest.raises(CaffeError, match="source must be a text file"):
        hdf5_layer()
    Path("hdf5.txt").write_text("hdf5.txt")
    with pytest.raises(CaffeError, match="cannot be read as an HDF5 file"):
        hdf5_layer()


@pytest.mark.parametrize("case", CAFFE_WINDOWS)
def test_windows_are_caffes(case):
    settings, transform, corners = case.split("|")
    data, _ = window_layer([f"1 1 {corners}"], f"{settings} fg_fraction: 1", f"{transform} mirror: true").forward()
    np.testing.assert_array_equal(np.unique(data, axis=0), CAFFE_WINDOWS[case])


def test_windows_are_drawn_by_overlap_with_background_first():
    windows = [f"{label} {overlap} 0 0 3 3" for label, overlap in ((1, 0.7), (2, 1), (3, 0.5), (4, 0.1))]
    _, labels = window_layer(windows, "fg_threshold: 0.7 bg_threshold: 0.3 cache_images: true").read(3)
    assert set(labels.reshape(3, 32)[:, :24].flat) == {0}
    assert set(labels.reshape(3, 32)[:, 24:].flat) == {1, 2}


@pytest.mark.parametrize(
    ("window", "cause"),
    [
        ("0 1 0 0 3 3", ":8: a foreground window's label"),
        ("1 1 3 0 0 3", ":8: the window ends before"),
        ("1 1 0 0 3", ":8: the file ends"),
        ("1 high 0 0 3 3", ":8: the overlap 'high'"),
        ("1 1 20 20 30 30", ":8: image0.png: the window lies outside"),
        ("1 0 0 0 3 3", "no window's overlap reaches"),
    ],
)
def test_bad_window_names_its_line(window, cause):
    with pytest.raises(CaffeError, match=cause):
        window_layer(["0 0 0 0 3 3", window]).forward()
