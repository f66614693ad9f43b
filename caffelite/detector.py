"""A net that classifies windows of images, as R-CNN does."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from caffelite import io
from caffelite.blob import Array
from caffelite.classifier import ImageNetwork
from caffelite.errors import CaffeError, located, require
from caffelite.formats.text import PathLike
from caffelite.ir.operations import Precision


class Detector(ImageNetwork):
    """Warps each window to the net's size and classifies it.

    With `context_pad`, a border of that many of the net's pixels shows the window's surroundings.
    `fork` and `precision` are `Net`'s. The other options are those of `io.Transformer`.
    """

    def __init__(
        self,
        model_file: PathLike,
        pretrained_file: PathLike,
        mean: ArrayLike | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
        context_pad: int | None = None,
        *,
        fork: str | None = None,
        precision: Precision = "float32",
    ) -> None:
        self._refuse_phase(mean, "mean, an array")
        super().__init__(
            model_file, pretrained_file, mean, input_scale, raw_scale, channel_swap, fork=fork, precision=precision
        )
        self.configure_crop(context_pad)

    def configure_crop(self, context_pad: int | None) -> None:
        """Set the border of context. Beyond the image's edge it shows `crop_mean`, which the net sees as zeros."""
        zeros = np.zeros(self.blobs[self.inputs[0]].shape[1:], np.float32)
        self.crop_mean = self.transformer.deprocess(self.inputs[0], zeros)
        self.crop_dims = np.array(self.crop_mean.shape)
        most = (min(self.crop_dims[:2]) - 1) // 2
        require(0 <= (context_pad or 0) <= most, f"context_pad is {context_pad}; this net allows 0 to {most}")
        self.context_pad = context_pad

    def crop(self, im: Array, window: ArrayLike) -> Array:
        """The window (top, left, bottom, right) of an image. With context, it is already warped to the net's size."""
        corners = np.asarray(window, float)
        require(corners.shape == (4,) and np.isfinite(corners).all(), f"a window is four numbers, not {window!r}")
        first, last = corners[:2], corners[2:]
        size, image_size = self.crop_dims[:2], np.array(im.shape[:2])
        if self.context_pad:
            half = (last - first + 1) / 2
            reach = half * (size / (size - 2 * self.context_pad))
            first, last = np.round(first + half - reach), np.round(first + half + reach)
        start, stop = (np.clip(corner, 0, image_size).astype(int) for corner in (first, last))
        require((start < stop).all(), f"the window {window!r} holds no pixel of an image of {im.shape[:2]}")
        visible = im[start[0] : stop[0], start[1] : stop[1]]
        if not self.context_pad:
            return visible
        zoom = size / (last - first + 1)
        top, left = margin = np.minimum(np.round((start - first) * zoom).astype(int), size - 1)
        height, width = np.clip(np.round((stop - start + 1) * zoom).astype(int), 1, size - margin)
        warped = self.crop_mean.copy()
        warped[top : top + height, left : left + width] = io.resize_image(visible, (height, width))
        return warped

    def detect_windows(self, images_windows: Iterable[tuple[PathLike, Iterable[ArrayLike]]]) -> list[dict[str, Any]]:
        """For pairs of an image file and its windows, gives each window's `filename`, `window` and `prediction`."""
        work = [(filename, list(windows)) for filename, windows in images_windows]

        def crops() -> Iterator[Array]:
            for filename, windows in work:
                image = io.load_image(filename, color=self.crop_dims[2] != 1)
                with located(str(filename)):
                    yield from (self.crop(image, window) for window in windows)

        places = [(filename, window) for filename, windows in work for window in windows]
        return [
            {"window": window, "prediction": prediction, "filename": filename}
            for (filename, window), prediction in zip(places, self._answers(crops()))
        ]

    def detect_selective_search(self, image_fnames: Iterable[PathLike]) -> list[dict[str, Any]]:
        """`detect_windows` on the proposals of the package selective_search_ijcv_with_python, which runs MATLAB."""
        try:
            from selective_search_ijcv_with_python import get_windows
        except ImportError as error:
            raise CaffeError(f"selective search is not installed ({error}); pass windows to detect_windows") from error
        paths = [os.path.abspath(name) for name in image_fnames]
        return self.detect_windows(zip(paths, get_windows(paths, cmd="selective_search_rcnn")))
