"""Image resizing with pycaffe's numbers, which come from scikit-image's `resize` and SciPy's `zoom`.

Both interpolate with B-splines over a mirrored border, and `resize` first blurs what it shrinks. Every step is a
symmetric filter along one axis, so they fold into one short list of weights for each output row.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from caffelite.blob import Array

MAX_ORDER = 5
BLUR_REACH = 4  # standard deviations
SPLINE_REACH = 24  # samples; beyond it the slowest spline filter is below float32's precision
CHUNK_VALUES = 2**16  # gathered at a time, so that they stay in the cache


def _spline(order: int, offsets: Array) -> Array:
    """The centred B-spline of this order, as a sum of truncated powers."""
    inside = (order + 1) / 2 - np.abs(offsets)
    terms = [(-1) ** k * math.comb(order + 1, k) * np.maximum(inside - k, 0) ** order for k in range(order // 2 + 1)]
    return np.sum(terms, axis=0) / math.factorial(order)


def _spline_filter(order: int) -> Array:
    """The filter that turns samples into the coefficients of the spline through them."""
    if order < 2:
        return np.ones(1)
    samples = _spline(order, np.arange(-SPLINE_REACH, SPLINE_REACH + 1))
    return np.fft.fftshift(np.fft.ifft(1 / np.fft.fft(np.fft.ifftshift(samples))).real)


def _blur_filter(sigma: float) -> Array:
    radius = int(BLUR_REACH * sigma + 0.5)
    if radius <= 0:
        return np.ones(1)
    bell = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    return bell / bell.sum()


@functools.lru_cache(maxsize=64)
def _taps(old: int, new: int, order: int, by_area: bool) -> tuple[Array, Array]:
    """For each new row, the old rows that it sums and their weights: two (new, taps) arrays."""
    smoothing = _spline_filter(order)
    centres: Array
    if by_area:
        centres = (np.arange(new) + 0.5) * (old / new) - 0.5
        smoothing = np.convolve(smoothing, _blur_filter((old / new - 1) / 2))
    else:
        centres = np.arange(new) * ((old - 1) / max(new - 1, 1))
    first = np.floor(centres if order % 2 else centres + 0.5).astype(np.intp) - order // 2
    weights = np.zeros((new, order + len(smoothing)))
    for knot in range(order + 1):
        share = _spline(order, first + knot - centres) if order else np.ones(new)
        weights[:, knot : knot + len(smoothing)] += np.outer(share, smoothing)
    period = max(2 * (old - 1), 1)
    rows = (first[:, None] - len(smoothing) // 2 + np.arange(weights.shape[1])) % period
    return np.minimum(rows, period - rows), weights.astype(np.float32)


def _resample_rows(matrix: Array, new: int, order: int, by_area: bool) -> Array:
    """An (old, n) matrix with `new` rows instead. It avoids BLAS, whose threads would spin against the net's."""
    if new == len(matrix):
        return matrix
    rows, weights = _taps(len(matrix), new, order, by_area)
    matrix = np.ascontiguousarray(matrix)
    result = np.empty((new, matrix.shape[1]), np.float32)
    step = max(1, CHUNK_VALUES // (rows.shape[1] * matrix.shape[1]))
    for start in range(0, new, step):
        part = slice(start, start + step)
        np.einsum("rt,rtn->rn", weights[part], matrix[rows[part]], out=result[part])
    return result


def resample(image: Array, height: int, width: int, order: int, by_area: bool) -> Array:
    """An (H, W, ...) image as a new float32 one of (height, width, ...).

    `by_area` lines up the images' outer edges and blurs before shrinking; otherwise the corner pixels line up.
    """
    old_height, old_width, *channels = image.shape
    rows = _resample_rows(image.astype(np.float32, copy=False).reshape(old_height, -1), height, order, by_area)
    columns = _resample_rows(rows.T.reshape(old_width, -1), width, order, by_area)  # (width, channels * height)
    return columns.reshape(-1, height).T.copy().reshape(height, width, *channels)
