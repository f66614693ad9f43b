"""WeChat's QR reader, with nets that are small enough to write down: what they find decides what is read."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from net_support import layer, source
from opencv_cases import conv, files

from caffelite import dnn

TEXT = "https://example.org/ä"


def saved(name, paths):
    return [str(Path(path).replace(f"{name}{Path(path).suffix}")) for path in paths]


def detector(*boxes):
    """Finds these boxes in any image."""
    rows = np.float32([[0, label, 0.9, *box] for label, box in boxes]).ravel()
    text = source("data", 1, 1, 384, 384) + layer("Pooling", "data", "mean", "pooling_param { global_pooling: true }")
    text += conv("mean", "rows", len(rows), "kernel_size: 1")
    text += layer("Reshape", "rows", "out", "reshape_param { shape { dim: [1, 1, -1, 7] } }")
    return saved("detect", files(text, rows=[np.zeros((len(rows), 1, 1, 1), "f"), rows]))


def enlarger():
    """Spreads the first of each 2x2 pixels over 4x4."""
    text = source("data", 1, 1, 224, 224) + conv("data", "p", 1, "kernel_size: 1 stride: 2")
    text += layer("Deconvolution", "p", "up", "convolution_param { num_output: 1 kernel_size: 4 stride: 4 }")
    return saved("sr", files(text, p=[np.ones((1, 1, 1, 1), "f")], up=[np.ones((1, 1, 4, 4), "f")]))


def code(module):
    return cv2.QRCodeEncoder.create().encode(TEXT).repeat(module, 0).repeat(module, 1)


def page(width, height, picture, left, top):
    image = np.full((height, width), picture.max(), np.uint8)
    image[top : top + len(picture), left : left + len(picture)] = picture
    return image, np.array([left, top, left + len(picture), top + len(picture)]) / ([width, height] * 2)


@pytest.fixture(autouse=True)
def installed():
    dnn.install()


@pytest.mark.parametrize("size", [(640, 480), (1280, 720)])
def test_reads_each_code_that_the_detector_finds_once(size):
    image, box = page(*size, code(6), 300, 200)
    reader = cv2.wechat_qrcode_WeChatQRCode(*detector((1, box), (1, box + 0.01), (1, [0, 0, 0.1, 0.1])), *enlarger())
    texts, (corners,) = reader.detectAndDecode(cv2.cvtColor(image, cv2.COLOR_GRAY2BGR))
    ys, xs = np.nonzero(image == 0)
    expected = [[xs.min(), ys.min()], [xs.max(), ys.min()], [xs.max(), ys.max()], [xs.min(), ys.max()]]
    assert texts == (TEXT,) and corners.dtype == np.float32 and abs(corners - expected).max() < 3
    assert cv2.wechat_qrcode.WeChatQRCode(*detector((0, box)), "", "").detectAndDecode(image) == ((), ())


def test_reads_a_light_code_on_a_dark_page_from_a_umat():
    image, box = page(640, 480, code(6), 300, 200)
    reader = dnn.WeChatQRCode(*detector((1, box)))
    texts, (corners,) = reader.detectAndDecode(cv2.UMat(~image))
    assert texts == (TEXT,) and abs(corners.get() - reader.detectAndDecode(image)[1][0]).max() < 3


def test_the_second_net_rescues_a_small_code():
    image, _ = page(400, 300, code(4), 100, 50)
    expected = np.argwhere(image == 0)[0, ::-1]
    speckles = np.random.default_rng(0).integers(256, size=image.shape, dtype=np.uint8)
    speckles[::2, ::2], speckles[::2, 1::2] = image[::2, ::2], 0  # only one pixel of each 2x2 shows the code
    image, box = speckles, np.array([101.5, 51.5, 222, 172]) / [400, 300, 400, 300]  # the crop starts at even places
    found = detector((1, box))
    assert dnn.WeChatQRCode(*found).detectAndDecode(image) == ((), ())
    texts, (corners,) = dnn.WeChatQRCode(*found, *enlarger()).detectAndDecode(image)
    assert texts == (TEXT,) and abs(corners[0] - expected).max() < 3


def test_without_models_the_whole_image_is_read():
    reader = cv2.wechat_qrcode_WeChatQRCode()
    assert reader.detectAndDecode(page(400, 300, code(5), 20, 30)[0])[0] == (TEXT,)
    assert reader.detectAndDecode(np.zeros((20, 99), np.uint8)) == ((), ())
    assert [reader.setScaleFactor(factor) or reader.getScaleFactor() for factor in (0.5, 2)] == [0.5, -1]
    with pytest.raises(cv2.error, match=r"8-bit|CV_8U"):
        reader.detectAndDecode(np.zeros((99, 99), np.float32))
