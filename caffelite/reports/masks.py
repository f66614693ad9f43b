"""Writes the class of each pixel as a PNG file, and draws it over its image."""

from __future__ import annotations

import colorsys
from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from caffelite.blob import Array
from caffelite.data.images import read_image
from caffelite.formats.atomic import atomic_path
from caffelite.formats.text import PathLike
from caffelite.reports.boxes import write_image

HUE_STEP = 0.618034  # the golden ratio's, which keeps the colours of nearby classes far apart
OPACITY = 128
MOST_IN_LEGEND = 12


def _palette() -> Array:
    """256 colours in RGB. Black is the first and white the last: the background, and what has no class."""
    colours = [
        colorsys.hsv_to_rgb(0.11 + n * HUE_STEP, (0.9, 0.9, 0.55)[n % 3], (1, 0.8)[n // 3 % 2]) for n in range(254)
    ]
    return np.rint(255 * np.array([(0, 0, 0), *colours, (1, 1, 1)])).astype(np.uint8)


def _colour_indices(classes: Array) -> Array:
    if classes.dtype == np.uint8:
        return classes
    return np.select([classes == 0, classes == 65535], [0, 255], (classes.astype(int) - 1) % 254 + 1).astype(np.uint8)


def write_mask(path: PathLike, classes: Array) -> None:
    """Each pixel's value is its class. With 8 bits it has a palette, as PASCAL VOC's masks do, so viewers show it."""
    picture = Image.fromarray(classes)
    if classes.dtype == np.uint8:
        picture.putpalette(_palette().tobytes())
    with atomic_path(path) as temporary:
        picture.save(temporary, "PNG", compress_level=1)


def draw_overlay(image: PathLike, classes: Array, labels: Mapping[int, str], output: PathLike) -> None:
    """Write a copy of the image that is tinted by class, with outlines and a legend. Class 0 stays clear."""
    picture, palette = Image.fromarray(read_image(image)[..., ::-1]), _palette()
    stroke, indices = max(1, round(max(picture.size) / 600)), _colour_indices(classes)
    tint = Image.fromarray(indices)
    tint.putpalette(palette.tobytes())
    opacity = np.where(_outlines(classes, stroke), np.uint8(255), np.uint8(OPACITY)) * ((indices > 0) & (indices < 255))
    picture.paste(tint.convert("RGB"), mask=Image.fromarray(opacity))
    shown = [index for index in labels if index][:MOST_IN_LEGEND]
    colours = palette[_colour_indices(np.array(shown, classes.dtype))].tolist()
    _draw_legend(picture, [(labels[index], tuple(colour)) for index, colour in zip(shown, colours)])
    write_image(np.asarray(picture)[..., ::-1], output)


def _outlines(classes: Array, stroke: int) -> Array:
    near = np.zeros(classes.shape, bool)
    for own, marks in ((classes, near), (classes.T, near.T)):
        differs = own[stroke:] != own[:-stroke]
        marks[stroke:] |= differs
        marks[:-stroke] |= differs
    return near


def _draw_legend(picture: Image.Image, entries: list[tuple[str, tuple[int, ...]]]) -> None:
    """Down the top left corner, as far as it leaves most of the picture free."""
    size = max(11, round(max(picture.size) / 50))
    pen, font, line = ImageDraw.Draw(picture), ImageFont.load_default(size), round(1.4 * size)
    for row, (label, colour) in enumerate(entries[: picture.height // 2 // line]):
        text, is_light = " ".join(label.split()), np.dot(colour, (0.3, 0.6, 0.1)) > 128
        pen.rectangle((0, row * line, pen.textlength(text, font) + size, (row + 1) * line), fill=colour)
        pen.text((size / 2, row * line + size / 10), text, "black" if is_light else "white", font)
