"""SSD's `distort_param`: random changes of colour to an image of (height, width, channels) bytes, in BGR order."""

from __future__ import annotations

import math

import numpy as np

from caffelite.blob import Array
from caffelite.errors import require
from caffelite.proto.caffe_pb2 import DistortionParameter

HUES = 180  # in a full circle, as OpenCV counts them
BAND_PIXELS = 2**15  # changed at a time, so that they stay in the cache

_LEVELS = np.arange(256, dtype=np.float32)
# For blue, green and red at each hue: how much of the saturation the channel loses.
_SECTORS = (np.array([[1], [3], [5]]) + _LEVELS / 30) % 6
_LOSSES = (np.minimum(_SECTORS, 4 - _SECTORS).clip(0, 1) / 255).astype(np.float32)
# OpenCV divides by multiplying with these, in 12 bits of fixed point.
_OVER_VALUE, _OVER_SPREAD = (np.rint(top * 4096 / np.maximum(_LEVELS, 1)).astype(np.int32) for top in (255, 30))


def _table(factor: float = 1, shift: float = 0) -> Array:
    return np.rint(_LEVELS * np.float32(factor) + np.float32(shift)).clip(0, 255).astype(np.uint8)


def _to_hsv(planes: Array) -> tuple[Array, Array, Array]:
    blue, green, red = planes.astype(np.int16)
    value = np.maximum(np.maximum(blue, green), red)
    spread = value - np.minimum(np.minimum(blue, green), red)
    turn = red - green + 4 * spread  # masks multiply faster than `where` chooses
    turn += (value == green) * (blue - red + 2 * spread - turn)
    turn += (value == red) * (green - blue - turn)
    hue = (turn * _OVER_SPREAD.take(spread) + 2048) >> 12
    hue += hue >> 31 & HUES
    return hue, (spread * _OVER_VALUE.take(value) + 2048) >> 12, value


def change_hsv(image: Array, saturation: float = 1, hue: float = 0) -> Array:
    """As in SSD, a hue that would fall below 0 stays there."""
    pixels = image.reshape(-1, 3)
    result = np.empty_like(pixels)
    losses, saturations = _LOSSES[:, _table(shift=hue)], _table(saturation).astype(np.float32)
    for band in (slice(start, start + BAND_PIXELS) for start in range(0, len(pixels), BAND_PIXELS)):
        hues, old_saturations, values = _to_hsv(np.ascontiguousarray(pixels[band].T))
        planes = losses.take(hues, axis=1)
        planes *= saturations.take(old_saturations)
        np.subtract(1, planes, out=planes)
        planes *= values.astype(np.float32)
        for channel, plane in enumerate(np.rint(planes, out=planes)):
            result[band, channel] = plane
    return result.reshape(image.shape)


class Distortion:
    def __init__(self, settings: DistortionParameter) -> None:
        self._settings = settings
        self._ranges = {
            "brightness": (-settings.brightness_delta, settings.brightness_delta),
            "contrast": (settings.contrast_lower, settings.contrast_upper),
            "saturation": (settings.saturation_lower, settings.saturation_upper),
            "hue": (-settings.hue_delta, settings.hue_delta),
        }
        for name, (low, high) in self._ranges.items():
            is_factor = name in ("contrast", "saturation")
            require(
                not getattr(settings, f"{name}_prob") or (low <= high < math.inf and (low >= 0 or not is_factor)),
                f"{name}_lower must be from 0 to {name}_upper" if is_factor else f"{name}_delta must be at least 0",
            )

    def distort(self, image: Array, random: np.random.Generator) -> Array:
        """Contrast comes before or after saturation and hue, by chance. A grey image has neither of those."""
        require(image.dtype == np.uint8, "distort_param needs images of bytes, and this one holds floats")
        require(image.shape[2] in (1, 3), f"distort_param needs 1 or 3 channels, not {image.shape[2]}; set force_color")
        names = ["brightness", "saturation", "hue"]
        names.insert(1 if random.random() < 0.5 else 3, "contrast")
        for name in names:
            if random.random() < getattr(self._settings, f"{name}_prob"):
                amount = random.uniform(*self._ranges[name])
                if name in ("brightness", "contrast"):
                    table = _table(shift=amount) if name == "brightness" else _table(amount)
                    image = np.frombuffer(image.tobytes().translate(table.tobytes()), np.uint8).reshape(image.shape)
                elif image.shape[2] == 3:
                    image = change_hsv(image, **{name: amount})
        if random.random() < self._settings.random_order_prob:
            image = image[..., random.permutation(image.shape[2])]
        return image
