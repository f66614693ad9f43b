"""Image resizing with pycaffe's numbers, which come from scikit-image's `resize` and SciPy's `zoom`.

Both interpolate over a mirrored border, and `resize` first blurs what it shrinks. For nearest and linear interpolation
the two steps fold into one short list of weights for each output row. Higher orders are left to SciPy.
"""

from __future__ import annotations

import functools

import numpy as np

from caffelite.blob import Array
from caffelite.errors import import_extra

MAX_ORDER = 5
BLUR_REACH = 4  # standard deviations
CHUNK_VALUES = 2**16  # gathered at a time, so that they stay in the cache

Taps = tuple[Array, Array]  # for each new row, the old rows that it sums and their weights: both (new, taps)


def _blur_sigma(old: int, new: int) -> float:
    return max(0, (old / new - 1) / 2)


def _blur_filter(sigma: float) -> Array:
    radius = int(BLUR_REACH * sigma + 0.5)
    if radius <= 0:
        return np.ones(1)
    bell = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    return bell / bell.sum()


@functools.lru_cache(maxsize=64)
def _taps(old: int, new: int, order: int, by_area: bool) -> Taps | None:
    if old == new:
        return None
    centres: Array
    if by_area:
        centres, smoothing = (np.arange(new) + 0.5) * (old / new) - 0.5, _blur_filter(_blur_sigma(old, new))
    else:
        centres, smoothing = np.arange(new) * ((old - 1) / max(new - 1, 1)), np.ones(1)
    first = np.floor(centres if order else centres + 0.5).astype(np.intp)
    weights = np.zeros((new, order + len(smoothing)))
    for knot, share in enumerate([first + 1 - centres, centres - first] if order else [np.ones(new)]):
        weights[:, knot : knot + len(smoothing)] += np.outer(share, smoothing)
    period = max(2 * (old - 1), 1)
    rows = (first[:, None] - len(smoothing) // 2 + np.arange(weights.shape[1])) % period
    return np.minimum(rows, period - rows), weights.astype(np.float32)


def _resample_rows(matrix: Array, taps: Taps | None) -> Array:
    """It avoids BLAS, whose threads would spin against the net's."""
    if taps is None:
        return matrix.astype(np.float32, copy=False)
    (rows, weights), new = taps, len(taps[0])
    matrix = np.ascontiguousarray(matrix)
    result = np.empty((new, matrix.shape[1]), np.float32)
    step = max(1, CHUNK_VALUES // (rows.shape[1] * matrix.shape[1]))
    for start in range(0, new, step):
        part = slice(start, start + step)
        np.einsum("rt,rtn->rn", weights[part], matrix[rows[part]].astype(np.float32, copy=False), out=result[part])
    return result


def _resample_by_splines(image: Array, height: int, width: int, order: int, by_area: bool) -> Array:
    ndimage = import_extra("scipy.ndimage", "splines", f"Resizing with interp_order {order}")
    sizes = list(zip(image.shape, (height, width)))
    planes = []
    for plane in np.atleast_3d(image).astype(np.float32).transpose(2, 0, 1):
        if by_area:
            plane = ndimage.gaussian_filter(plane, [_blur_sigma(old, new) for old, new in sizes], mode="mirror")
        planes.append(
            ndimage.zoom(plane, [new / old for old, new in sizes], order=order, mode="mirror", grid_mode=by_area)
        )
    return np.stack(planes, axis=2).reshape(height, width, *image.shape[2:])


def resample(image: Array, height: int, width: int, order: int, by_area: bool) -> Array:
    """An (H, W, ...) image as a new float32 one of (height, width, ...).

    `by_area` lines up the images' outer edges and blurs before shrinking; otherwise the corner pixels line up.
    """
    if order > 1:
        return _resample_by_splines(image, height, width, order, by_area)
    return resample_by_taps(image, *(_taps(*sizes, order, by_area) for sizes in zip(image.shape, (height, width))))


def resample_by_taps(image: Array, down: Taps | None, across: Taps | None) -> Array:
    """A new float32 image. An axis without taps stays as it is."""
    old_height, old_width, *channels = image.shape
    rows = _resample_rows(image.reshape(old_height, -1), down)
    columns = _resample_rows(rows.T.reshape(old_width, -1), across)  # (width, channels * height)
    return columns.reshape(-1, len(rows)).T.copy().reshape(len(rows), len(columns), *channels)
