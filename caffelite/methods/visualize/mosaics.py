"""Lays out filters, patches and reconstructions as pictures. A tile is bytes of (height, width, 3), in RGB."""

from __future__ import annotations

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from caffelite.blob import Array
from caffelite.reports.style import MUTED

SMALL_TILE, LARGE_TILE = 48, 96  # pixels along a tile's longer side
PERCENTILE = 99  # of a reconstruction's magnitudes, which gets full contrast
RING_RADIUS = 4
GREY, WHITE, EMPTY = 128, 255, 240
LABEL_HEIGHT, MARGIN = 20, 16


def tile(pixels: Array, side: int, mark: Array | None = None) -> Array:
    """Scale bytes of (height, width, 1 or 3) to a tile, with a ring at `mark`. Small ones show pixels sharp."""
    height, width = pixels.shape[:2]
    factor = side / max(height, width)
    size = _scaled(pixels.shape, factor)
    picture = Image.fromarray(np.ascontiguousarray(np.broadcast_to(pixels, (height, width, 3))))
    is_sharp = factor >= 1 and side == SMALL_TILE
    picture = picture.resize(size, Image.Resampling.NEAREST if is_sharp else Image.Resampling.LANCZOS)
    if mark is not None:
        y, x = np.rint(mark * factor).tolist()
        for radius, colour, stroke in ((RING_RADIUS + 1, "black", 3), (RING_RADIUS, "yellow", 1)):
            ImageDraw.Draw(picture).ellipse((x - radius, y - radius, x + radius, y + radius), None, colour, stroke)
    return np.asarray(picture)


def signed_pixels(planes: Array, rgb: bool, percentile: float = 100) -> Array:
    """Values of (channels, height, width) with zero as grey, and full contrast at this percentile of the others."""
    pixels = planes[:: 1 if rgb else -1].transpose(1, 2, 0)
    limit = np.percentile(np.abs(pixels[pixels != 0]), percentile, method="higher") if pixels.any() else 1
    return np.rint(GREY + (GREY - 1) * (pixels / limit).clip(-1, 1)).astype(np.uint8)


def reconstruction_tile(planes: Array, side: int, rgb: bool) -> Array:
    """The contrast is set after any shrinking, which averages fine detail towards grey."""
    if (factor := side / max(planes.shape[1:])) < 1:
        size = _scaled(planes.shape[1:], factor)
        planes = np.stack(
            [np.asarray(Image.fromarray(plane).resize(size, Image.Resampling.LANCZOS)) for plane in planes]
        )
    return tile(signed_pixels(planes, rgb, PERCENTILE), side)


def _scaled(shape: tuple[int, ...], factor: float) -> tuple[int, int]:
    """Pillow's (width, height) for a (height, width)."""
    return max(1, round(shape[1] * factor)), max(1, round(shape[0] * factor))


def cut(pixels: Array, corner: Array, size: Array, fill: int = GREY) -> Array:
    """A patch, which has `fill` where it overhangs the image."""
    rows, columns = (np.arange(start, start + length) for start, length in zip(corner, size))
    patch = pixels.take(rows, 0, mode="clip").take(columns, 1, mode="clip")
    patch[(rows < 0) | (rows >= pixels.shape[0])] = patch[:, (columns < 0) | (columns >= pixels.shape[1])] = fill
    return patch


def grid(tiles: Sequence[Array], columns: int, gap: int) -> Array:
    """Pictures row by row, in cells that fit the largest. Crops of one shape may still differ by a rounding."""
    height, width = np.max([each.shape[:2] for each in tiles], 0) + gap
    canvas = np.full((-(-len(tiles) // columns) * height - gap, columns * width - gap, 3), WHITE, np.uint8)
    for index, each in enumerate(tiles):
        row, column = divmod(index, columns)
        canvas[row * height :, column * width :][: each.shape[0], : each.shape[1]] = each
    return canvas


def labelled(pixels: Array, text: str) -> Array:
    picture = Image.fromarray(np.pad(pixels, [(LABEL_HEIGHT, 0), (0, 0), (0, 0)], constant_values=WHITE))
    ImageDraw.Draw(picture).text((0, 0), text, MUTED, ImageFont.load_default(14))
    return np.asarray(picture)


def png(pixels: Array) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()
