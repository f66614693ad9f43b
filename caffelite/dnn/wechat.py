"""WeChat's QR reader with its Caffe models. caffelite runs the two nets, and OpenCV decodes what they find."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from caffelite.blob import Array
from caffelite.dnn.errors import methods_with_opencv_errors, opencv
from caffelite.dnn.inputs import as_array, like
from caffelite.dnn.reading import readNetFromCaffe
from caffelite.errors import require
from caffelite.formats.text import PathLike

Found = tuple[Sequence[str], Sequence[Array]]  # the texts, and four corners for each

DETECTOR_AREA = 400 * 400  # larger images are shrunk to this for the detector
LEAST_SIDE = 21
LEAST_SCORE = 1e-5
MARGIN, LEAST_MARGIN = 0.1, 15  # around a box, as a share of it and in pixels
ENLARGED_BELOW = 160 * 160  # the area of the crops that the second net may enlarge
SAME_CORNER = 10  # pixels

original_reader: Callable[[], Any] | None = None  # OpenCV's own class, once `install` has replaced it


def _decoder(cv2: Any) -> Callable[[Array], Found]:
    """WeChat's decoder is in OpenCV's contrib packages alone. The others have a plainer one."""
    own = original_reader or getattr(cv2, "wechat_qrcode_WeChatQRCode", WeChatQRCode)
    if own is not WeChatQRCode:
        return own().detectAndDecode
    readers = cv2.QRCodeDetectorAruco(), cv2.QRCodeDetector()

    def decode(image: Array) -> Found:
        for scale in (1, 2, 0.5) if min(image.shape) < 320 else (1, 0.5):
            method = cv2.INTER_CUBIC if scale > 1 else cv2.INTER_AREA
            scaled = cv2.resize(image, None, fx=scale, fy=scale, interpolation=method)
            for picture, reader in itertools.product((scaled, ~scaled), readers):  # a code may be light on dark
                text, corners, _ = reader.detectAndDecode(picture)
                if text:
                    return [text], [corners.reshape(4, 2) / scale]
        return (), ()

    return decode


@methods_with_opencv_errors
class WeChatQRCode:
    """The detector finds the codes, and the other net enlarges small ones. Either pair of files may be left out."""

    def __init__(
        self,
        detector_prototxt_path: PathLike = "",
        detector_caffe_model_path: PathLike = "",
        super_resolution_prototxt_path: PathLike = "",
        super_resolution_caffe_model_path: PathLike = "",
    ) -> None:
        self._cv2 = opencv()
        self._decode, self._scale = _decoder(self._cv2), -1.0
        self._detector, self._enlarger = (
            readNetFromCaffe(*files) if all(files) else None
            for files in (
                (detector_prototxt_path, detector_caffe_model_path),
                (super_resolution_prototxt_path, super_resolution_caffe_model_path),
            )
        )

    def setScaleFactor(self, _scalingFactor: float) -> None:
        """Shrink images by this factor for the detector. Outside (0, 1], the factor follows from their area."""
        self._scale = float(np.float32(_scalingFactor)) if 0 < _scalingFactor <= 1 else -1.0

    def getScaleFactor(self) -> float:
        return self._scale

    def detectAndDecode(self, img: Any, points: Any = None) -> tuple[tuple[str, ...], tuple[Array, ...]]:
        """Each code's text, and its four corners."""
        image = np.atleast_3d(as_array(img, "detectAndDecode"))
        fits = image.dtype == np.uint8 and image.shape[2:] in ((1,), (3,), (4,))
        require(fits, f"the image must be 8-bit with 1, 3 or 4 channels, not {image.dtype} of shape {image.shape}")
        if min(image.shape[:2]) < LEAST_SIDE:
            return (), ()
        grey = image[..., 0] if image.shape[2] == 1 else self._cv2.cvtColor(image, self._cv2.COLOR_BGR2GRAY)
        codes: list[tuple[str, Array]] = []
        for left, top, right, bottom in self._regions(grey):
            for text, corners in zip(*self._read(np.ascontiguousarray(grey[top : bottom + 1, left : right + 1]))):
                placed = (corners + np.array([left, top])).astype(np.float32)
                if not any(abs(placed - known).max() < SAME_CORNER for _, known in codes):  # regions may overlap
                    codes.append((text, placed))
        return tuple(text for text, _ in codes), tuple(like(img, corners) for _, corners in codes)

    def _regions(self, grey: Array) -> list[list[int]]:
        """Left, top, right and bottom of each, with a margin."""
        height, width = grey.shape
        last = [width - 1, height - 1] * 2
        if self._detector is None:
            return [[0, 0, *last[2:]]]
        scale = np.float32(self._scale if self._scale > 0 else min(1, math.sqrt(DETECTOR_AREA / grey.size)))
        size = [max(1, int(np.float32(length) * scale)) for length in (width, height)]
        small = self._cv2.resize(grey, size, interpolation=self._cv2.INTER_CUBIC)
        self._detector.setInput(small[None, None], scalefactor=1 / 255)
        rows = self._detector.forward()[0, 0]
        shares = rows[(rows[:, 1] == 1) & (rows[:, 2] > LEAST_SCORE), 3:]
        boxes = (shares * np.array([width, height] * 2, np.float32)).clip(0, last).astype(int)
        margins = np.maximum(MARGIN * (boxes[:, 2:] - boxes[:, :2] + 1), LEAST_MARGIN).astype(int)
        return (boxes + np.hstack([-margins, margins])).clip(0, last).tolist()

    def _read(self, crop: Array) -> Found:
        if min(crop.shape) < LEAST_SIDE // 2:
            return (), ()
        texts, corners = self._decode(crop)
        if texts or self._enlarger is None or crop.size >= ENLARGED_BELOW:
            return texts, corners
        self._enlarger.setInput(crop[None, None], scalefactor=1 / 255)
        texts, corners = self._decode((self._enlarger.forward()[0, 0] * 255).clip(0, 255).astype(np.uint8))
        return texts, [each / 2 for each in corners]
