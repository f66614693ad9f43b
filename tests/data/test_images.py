import io
import struct
import zlib

import numpy as np
import pytest
from data_layers import RECORDED
from PIL import Image

from caffelite.data.images import decode_image, encode_image, read_image, resize_bilinear
from caffelite.errors import CaffeError

OPENCV = dict(np.load(RECORDED / "opencv.npz"))
READINGS = {"color": True, "gray": False, "stored": None}


@pytest.mark.parametrize("case", [case for case in OPENCV if case.split()[0] in READINGS])
def test_pixels_are_opencvs(case):
    reading, name = case.split()
    image = decode_image(OPENCV[f"file {name}"].tobytes(), READINGS[reading])
    assert image.dtype == np.uint8
    assert image.shape == OPENCV[case].shape
    # OpenCV makes 16-bit colours grey before it drops their low bytes, which Pillow does not keep.
    allowed = 1 if case == "gray 16-bit-3.png" else 0
    assert np.abs(image.astype(int) - OPENCV[case]).max() <= allowed


@pytest.mark.parametrize("case", [case for case in OPENCV if case.startswith("resized")])
def test_resizing_is_opencvs(case):
    size = map(int, case.split()[1:])
    np.testing.assert_array_equal(resize_bilinear(OPENCV["color RGB.png"], *size), OPENCV[case])


@pytest.mark.parametrize("encoding", ["png", ".BMP", "ppm", "tiff"])
@pytest.mark.parametrize("reading", ["color", "gray"])
def test_lossless_encodings_round_trip(encoding, reading):
    image = OPENCV[f"{reading} RGB.png"]
    np.testing.assert_array_equal(decode_image(encode_image(image, encoding), None), image)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_000, 100_000])
def test_huge_image_is_refused_from_its_header(side):
    file = io.BytesIO()
    Image.new("L", (1, 1)).save(file, "PNG")
    data = bytearray(file.getvalue())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(CaffeError, match="150,000,000 pixels"):
        decode_image(bytes(data))


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "cannot be read"), (b"<html>", "not an image"), (OPENCV["file RGB.jpg"].tobytes()[:-60], "damaged")],
)
def test_bad_file_is_named(tmp_path, content, cause):
    if content:
        (tmp_path / "cat.jpg").write_bytes(content)
    with pytest.raises(CaffeError, match=f"cat.jpg: .*{cause}"):
        read_image("cat.jpg")
