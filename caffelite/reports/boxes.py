"""Draws a detector's boxes on its image."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from caffelite.blob import Array
from caffelite.data.images import encode_image, read_image
from caffelite.formats.atomic import atomic_path
from caffelite.formats.text import PathLike

if TYPE_CHECKING:
    from caffelite.prediction import Prediction

COLOURS = ("#e69f00", "#56b4e9", "#2ecc9a", "#f0e442", "#ff8a5c", "#e8a0c8")  # light, under black text


def draw_boxes(image: PathLike, found: Sequence[Prediction], output: PathLike) -> None:
    """Write a copy of the image with each box, its label and its score."""
    picture = Image.fromarray(read_image(image)[..., ::-1])
    pen, stroke = ImageDraw.Draw(picture), max(1, round(max(picture.size) / 300))
    font = ImageFont.load_default(max(11, 7 * stroke))
    for each in reversed(found):  # the best on top
        corners = np.nan_to_num(np.reshape(each.box or (), (2, 2))).clip(0, 1) * np.subtract(picture.size, 1)
        left, top, right, bottom = np.sort(corners, axis=0).ravel().tolist()
        colour, text = COLOURS[each.index % len(COLOURS)], f"{each.label}: {each.score:.2f}"
        pen.rectangle((left, top, right, bottom), outline=colour, width=stroke)
        _, _, width, height = pen.textbbox((0, 0), text, font)
        width, height = width + 2 * stroke, height + stroke
        x, y = max(0, min(left, picture.width - width)), max(0, top - height)
        pen.rectangle((x, y, x + width, y + height), fill=colour)
        pen.text((x + stroke, y), text, "black", font)
    write_image(np.asarray(picture)[..., ::-1], output)


def write_image(pixels: Array, path: PathLike) -> None:
    """In the format that its name ends in."""
    data = encode_image(pixels, Path(path).suffix)
    with atomic_path(path) as temporary:
        temporary.write_bytes(data)
