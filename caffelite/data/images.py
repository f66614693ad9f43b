"""Images with the pixels that OpenCV gives Caffe: uint8 arrays of (height, width, channels), in BGR order."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image, UnidentifiedImageError

from caffelite.blob import Array
from caffelite.data.image_metadata import exif_orientation, split_metadata
from caffelite.errors import CaffeError, located, require

MAX_PIXELS = 150_000_000
FORMATS = ("JPEG", "PNG", "BMP", "PPM", "TIFF", "WEBP", "GIF", "JPEG2000", "SUN")
ENCODINGS = {"jpg": "JPEG", "jpeg": "JPEG", "png": "PNG", "bmp": "BMP", "tif": "TIFF", "tiff": "TIFF", "webp": "WEBP"}
ENCODINGS |= dict.fromkeys(("ppm", "pgm", "pnm"), "PPM")
_SAVE_OPTIONS: dict[str, dict[str, int]] = {
    "JPEG": {"quality": 95},
    "PNG": {"compress_level": 1},
    "WEBP": {"lossless": True},
}
# For each EXIF orientation: whether to swap the axes, then the steps through rows and through columns.
_UPRIGHT = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_WEIGHT_ONE = 2048  # bilinear weights are fixed-point numbers
_BAND_VALUES = 2**15  # resized at a time; larger temporaries leave the cache, and cost page faults


def read_image(path: str | os.PathLike[str], color: bool | None = True) -> Array:
    """The image in a file. See `decode_image`."""
    with located(os.fspath(path)):
        return decode_image(read_file(path), color)


def read_antialiased(
    path: str | os.PathLike[str],
    color: bool,
    size_for: Callable[[tuple[int, int]], tuple[int, int]],
    interpolation: str,
    rough: bool = False,
) -> Array:
    """`resize_antialiased` of `read_image`, to `size_for` its (height, width). A colour photo is never copied whole.

    With `rough`, a large JPEG is decoded at down to an eighth of its size, which is quick but not exact.
    """
    with located(os.fspath(path)), _decoding():
        data = read_file(path)
        image, orientation = open_image(data)
        if not color or image.mode != "RGB" or image.format != "JPEG":
            pixels = decode_image(data, color)
            return resize_antialiased(pixels, *size_for(pixels.shape[:2]), interpolation)
        check_size(image.height, image.width)
        size = size_for(image.size if orientation in range(5, 9) else (image.height, image.width))
        if rough:
            image.draft(None, (max(size), max(size)))
        image = image.transpose(_TRANSPOSES[orientation]) if orientation in _TRANSPOSES else image
        return _packed(_antialiased(image, *size, interpolation), "BGR")


def read_file(path: str | os.PathLike[str]) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise CaffeError(f"the image cannot be read: {error.strerror}") from error


def decode_image(data: bytes, color: bool | None = True, is_mask: bool = False) -> Array:
    """An upright image of 3 channels, or of 1 without `color`. With None, it keeps its channels and orientation.

    The array may be read-only.
    """
    with _decoding():
        image, orientation = open_image(data)
        check_size(image.height, image.width)
        if is_mask and image.mode.startswith("I") and 0 < np.asarray(image).max() < 256:
            raise CaffeError("the mask has 16 bits, whose high byte would make every label 0; save it with 8 bits")
        if color is None:
            return _as_stored(image)
        pixels = _as_color(image) if color else _as_gray(image)
        return upright(pixels, orientation)


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise CaffeError(f"this is not an image in one of the formats {', '.join(FORMATS)}") from None
    except Image.DecompressionBombError:
        raise CaffeError(f"the image is too large; the limit is {MAX_PIXELS:,} pixels") from None
    except (CaffeError, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise a dozen types
        raise CaffeError(f"the image is damaged: {error}") from error


def open_image(data: bytes) -> tuple[Image.Image, int]:
    """An image whose pixels are not decoded yet, and the EXIF orientation that they will still need."""
    data, exif = split_metadata(data)
    image = Image.open(io.BytesIO(data), formats=FORMATS)
    if image.format == "TIFF" and isinstance(xmp := image.info.get("xmp"), bytes) and b"Orientation" in xmp:
        # Pillow turns a TIFF by itself, and would go by this too.
        image = Image.open(io.BytesIO(data.replace(xmp, bytes(len(xmp)), 1)), formats=FORMATS)
    exif = exif or image.info.get("exif", b"")
    return image, exif_orientation(exif) if exif else 1


def check_size(height: int, width: int) -> None:
    if not (height > 0 and width > 0 and height * width <= MAX_PIXELS):
        raise CaffeError(f"an image of {height} x {width} is out of range; it must have 1 to {MAX_PIXELS:,} pixels")


def _as_stored(image: Image.Image) -> Array:
    if image.mode != "P" and Image.getmodebase(image.mode) == "L" and image.mode != "LA":
        return _as_gray(image)
    return _packed(image.convert("RGBA"), "BGRA") if image.has_transparency_data else _as_color(image)


def _as_color(image: Image.Image) -> Array:
    if image.mode.startswith("I"):
        return _as_gray(image).repeat(3, axis=2)
    if image.mode == "CMYK" and image.format == "JPEG":
        light = 255 - np.asarray(image).astype(np.uint16)
        black = light[..., 3:]
        return (black - ((255 - light[..., 2::-1]) * black >> 8)).astype(np.uint8, order="C")
    if image.mode != "RGB":
        image = (image.convert("RGBA") if image.mode == "P" else image).convert("RGB")
    return _packed(image, "BGR")


def _as_gray(image: Image.Image) -> Array:
    image.draft("L", image.size)  # a JPEG holds its grey values, and can skip the colours
    if image.mode.startswith("I"):
        return (np.asarray(image) >> 8).clip(0, 255).astype(np.uint8)[..., None]
    if image.mode in ("1", "L", "LA", "F"):
        return _packed(image.convert("L"), "L")
    # libpng does the conversion for OpenCV, and rounds down.
    weights, half = ((3737, 19234, 9797), 0) if image.format == "PNG" else ((3736, 19234, 9798), 2**14)
    weighted = _as_color(image) @ np.array(weights, np.int32)
    return ((weighted + half) >> 15).astype(np.uint8)[..., None]


def _packed(image: Image.Image, order: str) -> Array:
    return np.frombuffer(image.tobytes("raw", order), np.uint8).reshape(image.height, image.width, len(order))


def upright(pixels: Array, orientation: int) -> Array:
    if (turn := _UPRIGHT.get(orientation)) is None:
        return pixels
    swap, row_step, column_step = turn
    return np.ascontiguousarray((pixels.swapaxes(0, 1) if swap else pixels)[::row_step, ::column_step])


def resize_bilinear(image: Array, height: int, width: int) -> Array:
    """A uint8 image at another size, in the fixed-point arithmetic of OpenCV's INTER_LINEAR. It does not antialias."""
    check_size(height, width)
    old_height, old_width = image.shape[:2]
    if (old_height, old_width) == (height, width):
        return image
    rows = image.reshape(old_height, -1)
    left, right, left_weight, right_weight = _column_taps(old_width, width, rows.shape[1] // old_width)
    resized = np.empty((height, len(left)), np.uint8)
    for band, needed, places, weights in _row_bands(old_height, height, max(1, _BAND_VALUES // len(left))):
        some = rows[needed]
        stretched = some.take(left, axis=1) * left_weight
        stretched += some.take(right, axis=1) * right_weight
        stretched >>= 4
        parts = stretched[places]  # the rows above, and the rows below
        parts *= weights
        parts >>= 16
        total = parts[0]
        total += parts[1]
        total += 2
        total >>= 2
        resized[band] = total
    return resized.reshape(height, width, *image.shape[2:])


def resize_antialiased(image: Array, height: int, width: int, interpolation: str) -> Array:
    """A uint8 image at another size, by Pillow's "bilinear" or "bicubic" filter, which widens as it shrinks."""
    if image.shape[:2] == (height, width):
        return image
    picture = Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)
    return np.asarray(_antialiased(picture, height, width, interpolation)).reshape(height, width, -1)


def _antialiased(image: Image.Image, height: int, width: int, interpolation: str) -> Image.Image:
    check_size(height, width)
    return image.resize((width, height), Image.Resampling[interpolation.upper()])


def _taps(old: int, new: int, clamp: bool) -> tuple[Array, Array]:
    """The old pixels before and after the centre of each new one on an axis, and their weights: both (2, new)."""
    centres = ((np.arange(new) + 0.5) * (1 / (new / old)) - 0.5).astype(np.float32)
    if clamp:
        centres = centres.clip(0, old - 1)
    before = np.floor(centres)
    fraction = centres - before
    places = np.array([before, before + 1], np.intp).clip(0, old - 1)
    return places, np.rint(np.array([1 - fraction, fraction]) * _WEIGHT_ONE).astype(np.int32)


@lru_cache(256)
def _row_bands(old: int, new: int, step: int) -> list[tuple[slice, Array, Array, Array]]:
    """For each `step` new rows: their slice, the old rows that they need, their taps among those, and the weights."""
    places, weights = _taps(old, new, clamp=False)
    bands = []
    for band in (slice(start, start + step) for start in range(0, new, step)):
        needed, among_needed = np.unique(places[:, band], return_inverse=True)
        bands.append((band, needed, among_needed.reshape(2, -1), weights[:, band, None]))
    return bands


@lru_cache(256)
def _column_taps(old: int, new: int, channels: int) -> tuple[Array, ...]:
    """Taps into a row in which the channels are interleaved."""
    places, weights = _taps(old, new, clamp=True)
    return *(places[..., None] * channels + np.arange(channels)).reshape(2, -1), *weights.repeat(channels, axis=1)


def encoding_format(encoding: str) -> str:
    """Pillow's name for the format of a file extension."""
    name = encoding.lower().lstrip(".")
    require(name in ENCODINGS, f'images cannot be encoded as "{encoding}"; choose one of {", ".join(ENCODINGS)}')
    return ENCODINGS[name]


def encode_image(image: Array, encoding: str) -> bytes:
    """The bytes of a file, of a type such as "png" or "jpg", for an image of 1 or 3 channels."""
    kind, file = encoding_format(encoding), io.BytesIO()
    picture = Image.fromarray(image[..., 0] if image.shape[2] == 1 else image[..., ::-1])
    picture.save(file, kind, **_SAVE_OPTIONS.get(kind, {}))
    return file.getvalue()


def is_encoded_as(data: bytes, encoding: str, color: bool) -> bool:
    """Whether a sound image has this format, and needs neither turning nor other channels."""
    image, orientation = open_image(data)
    as_wanted = image.mode == ("RGB" if color else "L") and not image.has_transparency_data
    return as_wanted and image.format == encoding_format(encoding) and orientation not in _UPRIGHT
