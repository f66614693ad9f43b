"""Lays out filters, patches and reconstructions as pictures. A tile is bytes of (height, width, 3), in RGB."""

from __future__ import annotations

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from caffelite.blob import Array
from caffelite.reports.style import MUTED

TILE = 48  # pixels along a tile's longer side
GREY, WHITE, EMPTY = 128, 255, 240
LABEL_HEIGHT, MARGIN = 14, 16


def tile(pixels: Array) -> Array:
    """Scale bytes of (height, width, 1 or 3) to a tile. Enlarged pixels stay sharp."""
    height, width = pixels.shape[:2]
    factor = TILE / max(height, width)
    size = max(1, round(width * factor)), max(1, round(height * factor))
    picture = Image.fromarray(np.ascontiguousarray(np.broadcast_to(pixels, (height, width, 3))))
    return np.asarray(picture.resize(size, Image.Resampling.NEAREST if factor >= 1 else Image.Resampling.BOX))


def signed_pixels(planes: Array, rgb: bool) -> Array:
    """Values of (channels, height, width) at full contrast, with zero as grey."""
    pixels = planes[:: 1 if rgb else -1].transpose(1, 2, 0)
    return np.rint(GREY + (GREY - 1) * (pixels / (np.abs(pixels).max() or 1))).astype(np.uint8)


def cut(pixels: Array, corner: Array, size: Array) -> Array:
    """A patch, which is grey where it overhangs the image."""
    rows, columns = (np.arange(start, start + length) for start, length in zip(corner, size))
    patch = pixels.take(rows, 0, mode="clip").take(columns, 1, mode="clip")
    patch[(rows < 0) | (rows >= pixels.shape[0])] = patch[:, (columns < 0) | (columns >= pixels.shape[1])] = GREY
    return patch


def grid(tiles: Sequence[Array], columns: int, gap: int) -> Array:
    """Pictures of one size, row by row."""
    height, width = tiles[0].shape[0] + gap, tiles[0].shape[1] + gap
    canvas = np.full((-(-len(tiles) // columns) * height - gap, columns * width - gap, 3), WHITE, np.uint8)
    for index, each in enumerate(tiles):
        row, column = divmod(index, columns)
        canvas[row * height : (row + 1) * height - gap, column * width : (column + 1) * width - gap] = each
    return canvas


def labelled(pixels: Array, text: str) -> Array:
    picture = Image.fromarray(np.pad(pixels, [(LABEL_HEIGHT, 0), (0, 0), (0, 0)], constant_values=WHITE))
    ImageDraw.Draw(picture).text((0, 0), text, fill=MUTED)
    return np.asarray(picture)


def png(pixels: Array) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()
