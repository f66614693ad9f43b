"""pycaffe's `caffe.io`: images as float arrays, their way into a net, and arrays as protobuf messages."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import ArrayLike

from caffelite.blob import Array, checked_shape
from caffelite.data.resample import MAX_ORDER, resample
from caffelite.errors import CaffeError, located, suggestion
from caffelite.formats.blobs import array_to_blob, blob_to_array
from caffelite.formats.text import PathLike
from caffelite.formats.wire import nested, piece_bytes
from caffelite.proto import caffe_pb2

Sizes = Sequence[int] | Array

LUMINANCE = np.array([0.2125, 0.7154, 0.0721], np.float32)  # scikit-image's weights of red, green and blue


class BadArray(CaffeError, ValueError):
    """An array or a size that does not fit. pycaffe raises ValueError for these, so scripts catch that."""


def _expect(condition: object, message: str) -> None:
    if not condition:
        raise BadArray(message)


def blobproto_to_array(blob: caffe_pb2.BlobProto, return_diff: bool = False) -> Array:
    """A blob's data, or its diff, as a float64 array."""
    try:
        data = blob_to_array(blob)
    except CaffeError as error:
        raise BadArray(str(error)) from None
    if not return_diff:
        return data.astype(np.float64)
    _expect(len(blob.diff) == data.size, f"the blob of shape {data.shape} has {len(blob.diff)} diff values")
    return np.array(blob.diff, np.float64).reshape(data.shape)


def array_to_blobproto(arr: ArrayLike, diff: ArrayLike | None = None) -> caffe_pb2.BlobProto:
    return array_to_blob(arr, diff)


def arraylist_to_blobprotovector_str(arraylist: Iterable[ArrayLike]) -> bytes:
    return caffe_pb2.BlobProtoVector(blobs=[array_to_blob(array) for array in arraylist]).SerializeToString()


def blobprotovector_str_to_arraylist(str: bytes) -> list[Array]:
    try:
        return [blobproto_to_array(blob) for blob in caffe_pb2.BlobProtoVector.FromString(str).blobs]
    except DecodeError:
        raise CaffeError("the bytes are not a serialised BlobProtoVector, or are cut short") from None


def array_to_datum(arr: ArrayLike, label: int | None = None) -> caffe_pb2.Datum:
    """A (channels, height, width) array as a Datum: of bytes if the array is uint8, and otherwise of floats."""
    array = np.asarray(arr)
    _expect(array.ndim == 3, f"a Datum has the axes (channels, height, width), but the array has shape {array.shape}")
    datum = caffe_pb2.Datum()
    datum.channels, datum.height, datum.width = array.shape
    if array.dtype == np.uint8:
        datum.data = array.tobytes()
    else:
        datum.MergeFromString(b"".join(map(piece_bytes, nested(caffe_pb2.Datum, "float_data", [array]))))
    if label is not None:
        _expect(abs(label) < 2**31 and label == int(label), f"the label is {label}; a Datum's is a 32-bit integer")
        datum.label = int(label)
    return datum


def datum_to_array(datum: caffe_pb2.Datum) -> Array:
    """A Datum's values as (channels, height, width): uint8 from bytes or an image file, and otherwise float64."""
    if datum.encoded:
        from caffelite.data.images import decode_image

        return decode_image(datum.data, color=None).transpose(2, 0, 1).copy()
    shape = checked_shape((datum.channels, datum.height, datum.width))
    raw = datum.data
    values = np.frombuffer(raw, np.uint8).copy() if raw else np.array(datum.float_data, np.float64)
    _expect(values.size == math.prod(shape), f"a Datum of shape {shape} holds {values.size:,} values")
    return values.reshape(shape)


def load_image(filename: PathLike | BinaryIO, color: bool = True) -> Array:
    """An image file as float32 from 0 to 1: (height, width, 3) in RGB order, or (height, width, 1) without `color`."""
    from caffelite.data.images import decode_image, open_image, read_file, upright

    with located(str(filename)):
        data = read_file(filename) if isinstance(filename, (str, os.PathLike)) else filename.read()
        bgr = decode_image(data)
    stored, orientation = open_image(data)  # only the header is read, unless eight bits of each colour lose something
    if stored.mode.startswith(("I", "F")):
        planes = [upright(np.asarray(stored, np.float32), orientation) / (1 if stored.mode == "F" else 65535)]
    elif stored.mode in ("1", "L", "LA"):
        planes = [bgr[..., 0] / np.float32(255)]
    else:
        planes = [bgr[..., channel] / np.float32(255) for channel in (2, 1, 0)]
    if color:
        return np.stack(planes * (3 // len(planes)), axis=2)
    grey = planes[0] if len(planes) == 1 else np.minimum(sum(map(np.multiply, planes, LUMINANCE)), 1)
    if stored.mode == "RGBA":  # pycaffe lays grey images on white, though it drops the opacity of coloured ones
        grey = 1 - (1 - grey) * (upright(np.asarray(stored), orientation)[..., 3] / np.float32(255))
    return grey[..., None]


def _image(image: ArrayLike) -> Array:
    array = np.asarray(image)
    _expect(array.dtype.kind in "buif", f"an image holds numbers, not {type(image).__name__}; was the file read?")
    _expect(array.ndim in (2, 3) and array.size, f"an image has shape (height, width, channels), not {array.shape}")
    return array


def _height_and_width(dims: Sizes) -> tuple[int, int]:
    _expect(np.shape(dims) in ((2,), (3,)) and min(dims) >= 1, f"a size is a positive (height, width), not {dims}")
    return int(dims[0]), int(dims[1])


def resize_image(im: ArrayLike, new_dims: Sizes, interp_order: int = 1) -> Array:
    """A (height, width, channels) image at a new (height, width), as float32. Order 0 is nearest, 1 linear, 3 cubic.

    As in pycaffe, a picture (one or three channels) is smoothed as it shrinks and keeps its range of values.
    Any other stack of channels is only interpolated. Orders above 1 need SciPy.
    """
    image = _image(im)
    height, width = _height_and_width(new_dims)
    checked_shape((height, max(width, image.shape[1]), *image.shape[2:]))
    _expect(interp_order in range(MAX_ORDER + 1), f"interp_order is {interp_order}; it must be from 0 to {MAX_ORDER}")
    is_picture = image.shape[2:] in ((), (1,), (3,))
    resized = resample(image, height, width, int(interp_order), by_area=is_picture)
    if is_picture:
        return np.clip(resized, float(image.min()), float(image.max()), out=resized)
    if image.dtype.kind in "ui":  # SciPy answers in the type that it is given
        limits = np.iinfo(image.dtype)
        return np.clip(np.trunc(resized + np.copysign(0.5, resized)), limits.min, limits.max, out=resized)
    return resized


def resize(image: ArrayLike, output_shape: Sizes, *arguments: Any, **settings: Any) -> Array:
    """scikit-image's function, which pycaffe's module imports and scripts therefore call by this name."""
    try:
        from skimage import transform
    except ImportError as error:
        raise CaffeError("caffe.io.resize needs scikit-image; install that, or call caffe.io.resize_image") from error
    return transform.resize(image, output_shape, *arguments, **settings)


def center_crop(image: Array, crop_dims: Sizes) -> Array:
    """A view of the middle (height, width) of an image."""
    height, width = _height_and_width(crop_dims)
    spare_rows, spare_columns = image.shape[0] - height, image.shape[1] - width
    _expect(min(spare_rows, spare_columns) >= 0, f"a {height}x{width} crop does not fit an image of {image.shape}")
    return image[spare_rows // 2 :, spare_columns // 2 :][:height, :width]


def oversample(images: Iterable[ArrayLike], crop_dims: Sizes) -> Array:
    """Ten crops of each image, as (10 N, height, width, channels): four corners, the centre, then their mirrors."""
    arrays = [_image(image) for image in images]
    channels = {array.shape[2:] for array in arrays}
    _expect(len(channels) == 1, "oversample needs one or more images, all with the same number of channels")
    height, width = _height_and_width(crop_dims)
    centres = [center_crop(array, crop_dims) for array in arrays]
    crops = np.empty((len(arrays), 10, *centres[0].shape), np.float32)
    # Whole pixels as single items, since NumPy reverses those much faster than rows of three floats.
    pixels = crops.reshape(len(arrays), 10, height, -1).view(f"V{crops[0, 0, 0, 0].nbytes}")
    for index, (array, centre) in enumerate(zip(arrays, centres)):
        top, bottom = array[:height], array[-height:]
        for slot, crop in enumerate((top[:, :width], top[:, -width:], bottom[:, :width], bottom[:, -width:], centre)):
            crops[index, slot] = crop
        pixels[index, 5:] = pixels[index, :5, :, ::-1]
    return crops.reshape(-1, *crops.shape[2:])


class Transformer:
    """Turns images into a net's inputs, and back. `inputs` gives each input's (batch, channels, height, width).

    `preprocess` resizes, then applies, in this order: transpose, channel swap, raw scale, mean, input scale.
    """

    def __init__(self, inputs: Mapping[str, Sequence[int]]) -> None:
        self.inputs = inputs
        self.transpose: dict[str, Sequence[int]] = {}
        self.channel_swap: dict[str, Sequence[int]] = {}
        self.raw_scale: dict[str, float] = {}
        self.mean: dict[str, Array] = {}
        self.input_scale: dict[str, float] = {}

    def _shape(self, in_: str) -> tuple[int, ...]:
        if in_ not in self.inputs:
            raise CaffeError(f'"{in_}" is not among the inputs {list(self.inputs)}.{suggestion(in_, self.inputs)}')
        return tuple(self.inputs[in_])

    def preprocess(self, in_: str, data: ArrayLike) -> Array:
        """A (height, width, channels) image as a new float32 array for input `in_`."""
        shape = self._shape(in_)
        image = _image(data).astype(np.float32, copy=False)
        if image.shape[:2] != shape[2:]:
            image = resize_image(image, shape[2:])
        if (axes := self.transpose.get(in_)) is not None:
            image = np.atleast_3d(image).transpose(axes)
        swap, mean = self.channel_swap.get(in_), self.mean.get(in_)
        try:
            result = image.copy() if swap is None else np.array([image[channel, :, :] for channel in swap])
            if (scale := self.raw_scale.get(in_)) is not None:
                result *= scale
            if mean is not None:
                result -= np.asarray(mean, np.float32)
        except (IndexError, ValueError):
            remedy = "check set_transpose and the number of channels"
            raise BadArray(f'an image of shape {image.shape} does not fit "{in_}", {shape[1:]}; {remedy}') from None
        if (scale := self.input_scale.get(in_)) is not None:
            result *= scale
        return result

    def deprocess(self, in_: str, data: ArrayLike) -> Array:
        """Undo `preprocess`, except for the resizing. `data` is one item, or a batch of one."""
        self._shape(in_)
        array = np.asarray(data)
        axes, swap, mean = self.transpose.get(in_), self.channel_swap.get(in_), self.mean.get(in_)
        if axes is not None or swap is not None or (mean is not None and np.ndim(mean) == 3):
            _expect(math.prod(array.shape[:-3]) == 1, f"deprocess takes one item, not a batch of shape {array.shape}")
            array = array.reshape((1, 1, 1, *array.shape)[-3:])
        else:
            array = array.squeeze()
        image = array.astype(np.result_type(array, np.float32))
        if (scale := self.input_scale.get(in_)) is not None:
            image /= scale
        if mean is not None:
            image += mean
        if (scale := self.raw_scale.get(in_)) is not None:
            image /= scale
        if swap is not None:
            image = image[np.argsort(swap)]
        return image if axes is None else image.transpose(np.argsort(axes))

    def set_transpose(self, in_: str, order: Sequence[int]) -> None:
        """Reorder the axes: (2, 0, 1) puts the channels first."""
        count = len(self._shape(in_)) - 1
        _expect(sorted(order) == list(range(count)), f"the order {order} must name each of {count} axes once")
        self.transpose[in_] = order

    def set_channel_swap(self, in_: str, order: Sequence[int]) -> None:
        """Reorder the channels, after the transposition: (2, 1, 0) turns RGB into BGR."""
        count = self._shape(in_)[1]
        fits = len(order) == count and all(-count <= channel < count for channel in order)
        _expect(fits, f'the order {order} must name the {count} channels of "{in_}"')
        self.channel_swap[in_] = order

    def set_raw_scale(self, in_: str, scale: float) -> None:
        """Multiply before the mean is subtracted: 255 for a net that was trained on bytes."""
        self._shape(in_)
        self.raw_scale[in_] = scale

    def set_mean(self, in_: str, mean: ArrayLike) -> None:
        """Subtract a value for each channel, or a (channels, height, width) image, which is resized to fit."""
        shape, values = self._shape(in_), np.asarray(mean)
        _expect(1 <= values.ndim <= 3, f"a mean has 1 to 3 axes, not the shape {values.shape}; pass mean[0] of a batch")
        planes = values[:, None, None] if values.ndim == 1 else values.reshape(-1, *values.shape[-2:])
        _expect(len(planes) == shape[1], f'the mean has {len(planes)} channels, but "{in_}" has {shape[1]}')
        if values.ndim == 1:
            values = planes
        elif planes.shape != shape[1:]:
            values = resize_image(planes.transpose(1, 2, 0), shape[2:]).transpose(2, 0, 1).copy()
        self.mean[in_] = values

    def set_input_scale(self, in_: str, scale: float) -> None:
        """Multiply after the mean is subtracted."""
        self._shape(in_)
        self.input_scale[in_] = scale
