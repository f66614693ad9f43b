"""A net that takes whole images."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from caffelite import io
from caffelite.blob import Array
from caffelite.errors import require
from caffelite.formats.text import PathLike
from caffelite.ir.operations import Precision
from caffelite.net import Net
from caffelite.proto.caffe_pb2 import TEST


class ImageNetwork(Net):
    """A deployed net with a `transformer` for its first input: what Classifier and Detector share."""

    def __init__(
        self,
        model_file: PathLike,
        pretrained_file: PathLike,
        mean: ArrayLike | None,
        input_scale: float | None,
        raw_scale: float | None,
        channel_swap: Sequence[int] | None,
        **options: Any,
    ) -> None:
        self._refuse_phase(pretrained_file, "the weights file")
        super().__init__(model_file, TEST, weights=pretrained_file, **options)
        require(self.inputs, f"{model_file}: the net has no Input layer; give its deploy prototxt")
        name = self.inputs[0]
        shape = self.blobs[name].shape
        require(len(shape) == 4, f'{model_file}: "{name}" has shape {shape}, not (batch, channels, height, width)')
        self.transformer = io.Transformer({name: shape})
        self.transformer.set_transpose(name, (2, 0, 1))
        if channel_swap is not None:
            self.transformer.set_channel_swap(name, channel_swap)
        if raw_scale is not None:
            self.transformer.set_raw_scale(name, raw_scale)
        if mean is not None:
            self.transformer.set_mean(name, mean)
        if input_scale is not None:
            self.transformer.set_input_scale(name, input_scale)

    def _refuse_phase(self, argument: object, expected: str) -> None:
        """`Net` takes a phase among its first arguments, so scripts often pass one here too."""
        require(
            not isinstance(argument, (int, np.integer)),
            f"{type(self).__name__} was given {argument} in place of {expected}. It takes no phase, and runs in TEST.",
        )

    def _answers(self, images: Iterable[Array]) -> Iterator[Array]:
        """The first output for each image. Only one batch of them is in memory at a time."""
        name = self.inputs[0]
        prepared = (self.transformer.preprocess(name, image) for image in images)
        while batch := list(itertools.islice(prepared, self.blobs[name].num)):
            yield from self.forward_all(None, **{name: np.stack(batch)})[self.outputs[0]]


class Classifier(ImageNetwork):
    """Resizes images to `image_dims` (by default the net's own size), crops them to fit the net, and classifies them.

    `fork` and `precision` are `Net`'s. The other options are those of `io.Transformer`.
    """

    def __init__(
        self,
        model_file: PathLike,
        pretrained_file: PathLike,
        image_dims: io.Sizes | None = None,
        mean: ArrayLike | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
        *,
        fork: str | None = None,
        precision: Precision = "float32",
    ) -> None:
        self._refuse_phase(image_dims, "image_dims, a (height, width)")
        super().__init__(
            model_file, pretrained_file, mean, input_scale, raw_scale, channel_swap, fork=fork, precision=precision
        )
        self.crop_dims = np.array(self.blobs[self.inputs[0]].shape[2:])
        self.image_dims = image_dims if image_dims is not None and len(image_dims) else self.crop_dims

    def predict(self, inputs: Iterable[ArrayLike], oversample: bool = True) -> Array:
        """The scores of (height, width, channels) images, a row each: the mean of ten crops, or the centre's alone."""
        is_one_image = isinstance(inputs, np.ndarray) and inputs.ndim == 3 and inputs.shape[2] in (1, 3)
        require(not is_one_image, "predict takes a list of images; pass one image as [image]")
        images = (io.resize_image(image, self.image_dims) for image in inputs)
        if oversample:
            crops = (crop for image in images for crop in io.oversample([image], self.crop_dims))
        else:
            crops = (io.center_crop(image, self.crop_dims) for image in images)
        scores = np.array(list(self._answers(crops)))
        require(len(scores), "predict needs at least one image")
        return scores.reshape(len(scores) // 10, 10, -1).mean(axis=1) if oversample else scores
