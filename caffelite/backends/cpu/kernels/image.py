"""An image as a kernel's argument, with zeros that stand for its padding."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from caffelite.backends.cpu.compiler.dsl import Floats, Int, Pointer, Value, select
from caffelite.blob import Shape, aligned_zeros
from caffelite.ir.tensor import Tensor


@lru_cache(maxsize=64)
def _zeros(count: int) -> Tensor:
    return Tensor.over(aligned_zeros(count), (count,))


class Image(NamedTuple):
    values: Floats
    image_pitch: Int
    row_pitch: Int
    pixel_pitch: Int
    height: Int
    width: Int
    pad_y: Int
    pad_x: Int
    zeros: Floats

    @staticmethod
    def of(tensor: Tensor, pad: Shape) -> Image:
        (image, _, row, pixel), (_, channels, height, width) = tensor.strides, tensor.shape
        return Image(tensor, image, row, pixel, height, width, pad[0], pad[1], _zeros(int(channels)))

    def pixel(self, image: Value, y: Value, x: Value) -> Pointer:
        """The first channel at a position in the padded image."""
        y, x = y - self.pad_y, x - self.pad_x
        inside = (y >= 0) & (y < self.height) & (x >= 0) & (x < self.width)
        return select(
            inside, self.values + image * self.image_pitch + y * self.row_pitch + x * self.pixel_pitch, self.zeros
        )
