import io
import sys

import numpy as np
import pytest
from caffe.io import array_to_datum, blobproto_to_array, datum_to_array, load_image, oversample, resize_image
from caffe.proto import caffe_pb2
from PIL import Image
from pycaffe_cases import ARRAYS, RECORDING, noise, transformer

import caffe

RGBA = np.random.default_rng(0).integers(0, 256, (5, 7, 4), np.uint8)
RGB, GREY = RGBA[..., :3], RGBA[..., :1]
LUMINANCE = np.array([[0.2125], [0.7154], [0.0721]])


@pytest.mark.parametrize("name", ARRAYS)
def test_matches_pycaffe(name):
    expected, found = np.load(RECORDING)[name], ARRAYS[name]()
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-6)


@pytest.mark.parametrize(
    ("pixels", "color", "expected"),
    [
        (RGB, True, RGB / 255),
        (RGBA, True, RGB / 255),
        (RGBA[..., :2], True, GREY.repeat(3, axis=2) / 255),
        (GREY[..., 0], True, GREY.repeat(3, axis=2) / 255),
        (GREY[..., 0], False, GREY / 255),
        (RGB, False, RGB / 255 @ LUMINANCE),
        (RGBA, False, (1 - (1 - RGB / 255) * RGBA[..., 3:] / 255) @ LUMINANCE),
        (GREY[..., 0].astype(np.uint16) * 100 + 1, False, (GREY * 100.0 + 1) / 65535),
    ],
)
def test_load_image(tmp_path, pixels, color, expected):
    Image.fromarray(pixels).save(tmp_path / "a.png")
    image = load_image(tmp_path / "a.png", color)
    assert (image.dtype, image.shape, image.flags.writeable) == (np.float32, expected.shape, True)
    np.testing.assert_allclose(image, expected, rtol=0, atol=2e-7)


def test_load_image_stands_photos_upright_and_reads_open_files():
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    Image.fromarray(RGB).save(file, "PNG", exif=exif)
    file.seek(0)
    np.testing.assert_allclose(load_image(file) * 255, np.rot90(RGB, -1), atol=1e-4)


def test_load_image_names_a_bad_file(tmp_path):
    (tmp_path / "page.jpg").write_text("<html>")
    for name in ("page.jpg", "absent.jpg"):
        with pytest.raises(caffe.CaffeError, match=name):
            load_image(tmp_path / name)


@pytest.mark.parametrize("size", [(6, 7), (9, 9)])
def test_preprocess_leaves_the_image_alone(size):
    scaling = caffe.io.Transformer({"data": (1, 3, 6, 7)})
    scaling.set_raw_scale("data", 255)
    image = noise(*size, 3)
    assert scaling.preprocess("data", image).max() > 100
    np.testing.assert_array_equal(image, noise(*size, 3))


def test_resize_to_the_same_size_copies():
    image = noise(4, 4, 3)
    assert not np.shares_memory(resize_image(image, (4, 4)), image)


def test_deprocess_undoes_preprocess_of_grey_images():
    grey = caffe.io.Transformer({"data": (1, 1, 6, 7)})
    grey.set_transpose("data", (2, 0, 1))
    grey.set_mean("data", [0.5])
    image = noise(6, 7, 1)
    np.testing.assert_allclose(grey.deprocess("data", grey.preprocess("data", image)[None]), image, atol=1e-7)


def test_a_mean_image_of_another_size_is_resized():
    mean = noise(3, 12, 12)
    expected = resize_image(mean.transpose(1, 2, 0), (6, 7)).transpose(2, 0, 1)
    np.testing.assert_array_equal(transformer(mean).mean["data"], expected)


def test_blobs_of_legacy_and_empty_shapes():
    legacy = caffe_pb2.BlobProto(num=1, channels=1, height=2, width=3, data=range(6))
    np.testing.assert_array_equal(blobproto_to_array(legacy), np.arange(6.0).reshape(1, 1, 2, 3), strict=True)
    assert blobproto_to_array(caffe.io.array_to_blobproto(np.array(2.5))).shape == ()
    arrays = caffe.io.blobprotovector_str_to_arraylist(caffe.io.arraylist_to_blobprotovector_str([[1, 2], [[3]]]))
    assert [array.tolist() for array in arrays] == [[1, 2], [[3]]]


def test_datums_of_bytes_and_of_image_files():
    planes = datum_to_array(array_to_datum(RGB.transpose(2, 0, 1)))
    np.testing.assert_array_equal(planes, RGB.transpose(2, 0, 1), strict=True)
    assert planes.flags.writeable
    Image.fromarray(RGB).save(file := io.BytesIO(), "PNG")
    np.testing.assert_array_equal(datum_to_array(caffe_pb2.Datum(data=file.getvalue(), encoded=True)), planes[::-1])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: resize_image(None, (2, 2)), "was the file read"),
        (lambda: resize_image(noise(2, 3, 3, 3), (2, 2)), "height, width, channels"),
        (lambda: resize_image(RGB, (0, 2)), "positive"),
        (lambda: resize_image(RGB, (2, 2), 6), "interp_order"),
        (lambda: oversample([RGB], (6, 6)), "does not fit"),
        (lambda: oversample([], (2, 2)), "one or more"),
        (lambda: array_to_datum(noise(2, 2)), "channels, height, width"),
        (lambda: array_to_datum(RGB, 1.5), "label is 1.5"),
        (lambda: datum_to_array(caffe_pb2.Datum(channels=1, height=2, width=2, data=b"abc")), "holds 3 values"),
        (lambda: blobproto_to_array(caffe_pb2.BlobProto(data=[1, 2])), "holds 2 values"),
        (lambda: transformer([1, 2]), "2 channels"),
        (lambda: transformer(noise(1, 3, 6, 7)), r"mean\[0\]"),
        (lambda: transformer([1, 2, 3]).preprocess("data", GREY), "number of channels"),
        (lambda: transformer([1, 2, 3]).deprocess("data", noise(2, 3, 6, 7)), "one item"),
        (lambda: transformer([1, 2, 3]).set_transpose("data", (0, 0, 1)), "once"),
        (lambda: transformer([1, 2, 3]).set_channel_swap("data", (1, 2, 3)), "3 channels"),
    ],
)
def test_bad_arrays_raise_our_error_which_is_also_pycaffes(call, words):
    with pytest.raises(caffe.CaffeError, match=words) as caught:
        call()
    assert isinstance(caught.value, ValueError)


def test_absurd_sizes_and_unknown_inputs_are_refused():
    with pytest.raises(caffe.CaffeError, match="too large"):
        resize_image(RGB, (10**6, 10**6))
    with pytest.raises(caffe.CaffeError, match='Did you mean "data"'):
        transformer([1, 2, 3]).preprocess("date", RGB)


def test_only_higher_orders_need_scipy(monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy.ndimage", None)
    assert resize_image(RGB, (2, 2), 0).shape == resize_image(RGB, (2, 2), 1).shape == (2, 2, 3)
    with pytest.raises(caffe.CaffeError, match='interp_order 3 needs scipy, from the "splines" extra'):
        resize_image(RGB, (2, 2), 3)


def test_resize_says_what_it_needs(monkeypatch):
    monkeypatch.setitem(sys.modules, "skimage", None)
    with pytest.raises(caffe.CaffeError, match="scikit-image"):
        caffe.io.resize(np.zeros((4, 4, 3)), (2, 2))
