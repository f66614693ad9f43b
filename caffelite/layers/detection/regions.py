"""Fast R-CNN's and R-FCN's layers: pooling over regions, and the loss on the regions' boxes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from caffelite.blob import Array, Shape
from caffelite.errors import require
from caffelite.ir import Plan, Tensor, channels_last, sign, where
from caffelite.layers.base import all_equal, register
from caffelite.layers.labels import class_indices
from caffelite.layers.planned import Gradients, LayerTensors, PlannedLayer
from caffelite.layers.traits import Trait
from caffelite.proto.caffe_pb2 import LayerParameter


def _bin_edges(first: Array, last: Array, bins: int, length: int) -> tuple[Array, Array]:
    """The start and the length of each region's bins along one axis, rounded in float32 as the fork does."""
    edges = np.arange(bins + 1, dtype=np.float32) * (np.maximum(last - first + 1, 1) / np.float32(bins))[:, None]
    starts, ends = (
        (whole + first[:, None]).clip(0, length).astype(np.intp)
        for whole in (np.floor(edges[:, :-1]), np.ceil(edges[:, 1:]))
    )
    return starts, ends - starts


def _pixels(images: Array) -> Array:
    """One row for each position. It is a view of a dense tensor with its channels last."""
    return images.transpose(0, 2, 3, 1).reshape(-1, images.shape[1])


def _rounded(corners: Array) -> Array:
    """Halves go away from zero, as in C."""
    require((np.abs(corners) < 2**24).all(), "a region has a corner that is NaN, infinite or far outside any image")
    return np.trunc(corners + np.copysign(0.5, corners, dtype=np.float64)).astype(np.float32)


class _RegionPooling(PlannedLayer):
    """The bottoms are images, and regions. A region is: image, left, top, right, bottom."""

    traits = Trait.MOVES_VALUES
    bottom_count = (2, 2)
    size: Shape  # in bins

    def differentiable(self, bottom: int) -> bool:
        return bottom == 0

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        features, regions = bottoms
        require(len(features) == 4 and features[1], f"the first bottom must be images with 4 axes, not {features}")
        require(math.prod(regions[1:]) == 5, f"the second bottom must have 5 values for each region, not {regions}")
        return [(regions[0], features[1], *self.size)]


@register("ROIPooling")
class ROIPooling(_RegionPooling):
    """The maxima over a grid of bins in each region."""

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        settings = message.roi_pooling_param
        self.size, self.scale = (settings.pooled_h, settings.pooled_w), settings.spatial_scale
        require(min(self.size) > 0, "roi_pooling_param needs a pooled_h and a pooled_w above 0")

    def _taps(self, shape: Shape, regions: Array) -> Iterator[tuple[Array, Array]]:
        """Steps through all bins at once: the bins that have another pixel, and those pixels."""
        images = class_indices(regions[:, 0], shape[0], what="image index")
        left, top, right, bottom = _rounded(regions[:, 1:].astype(np.float32) * np.float32(self.scale)).T
        rows, heights = _bin_edges(top, bottom, self.size[0], shape[2])
        columns, widths = _bin_edges(left, right, self.size[1], shape[3])
        origins = ((images[:, None] * shape[2] + rows)[:, :, None] * shape[3] + columns[:, None]).ravel()
        areas = (heights[:, :, None] * widths[:, None]).ravel()
        widths = np.repeat(widths, self.size[0], axis=0).ravel()
        bins = np.arange(len(areas))
        for tap in range(areas.max(initial=0)):
            bins = bins[areas[bins] > tap]
            down, across = np.divmod(tap, widths[bins])
            yield bins, origins[bins] + down * shape[3] + across

    def forward(self, plan: Plan, tensors: LayerTensors[tuple[Tensor, Tensor]]) -> Sequence[Tensor]:
        x, y = plan.dense(tensors.bottoms[0], channels_last(4)), Tensor.empty(tensors.top_shapes[0], channels_last(4))
        regions = plan.reshape(tensors.bottoms[1], (y.shape[0], 5))

        def pool(x: Array, regions: Array, y: Array) -> None:
            pixels, maxima = _pixels(x), _pixels(y)
            maxima[...] = 0
            for tap, (bins, places) in enumerate(self._taps(x.shape, regions)):
                maxima[bins] = np.maximum(maxima[bins], pixels[places]) if tap else pixels[places]

        plan.host(pool, [x, regions], [y])
        tensors.saved = x, regions
        return [y]

    def backward(self, plan: Plan, tensors: LayerTensors[tuple[Tensor, Tensor]], diffs: list[Tensor]) -> Gradients:
        def route(x: Array, regions: Array, y: Array, dy: Array, dx: Array) -> None:
            pixels, maxima, waiting, sums = _pixels(x), _pixels(y), _pixels(dy).copy(), _pixels(dx)
            sums[...] = 0
            for bins, places in self._taps(x.shape, regions):
                hits, channels = np.nonzero(pixels[places] == maxima[bins])
                np.add.at(sums, (places[hits], channels), waiting[bins[hits], channels])
                waiting[bins[hits], channels] = 0  # the first of equal maxima takes it all

        dx = Tensor.empty(tensors.bottoms[0].shape, channels_last(4))
        plan.host(route, [*tensors.saved, tensors.tops[0], diffs[0]], [dx])
        return [dx, plan.full(tensors.bottoms[1].shape, 0)]


def _table_for(images: Array) -> Array:
    """Zeros for [N, H, W, ...], with one more row and column."""
    count, height, width, *rest = images.shape
    return np.zeros((count, height + 1, width + 1, *rest))


def _accumulate(table: Array) -> None:
    """Turn [N, H, W, ...] into its sums from the top left corner. Whole rows at a time are faster than `cumsum`."""
    for lines in (table.swapaxes(0, 1), table.swapaxes(0, 2)):
        for before, line in itertools.pairwise(lines):
            line += before


@register("PSROIPooling")
class PSROIPooling(_RegionPooling):
    """R-FCN's means over a grid of bins in each region. Each bin of each output has a channel of its own.

    A bin's sum comes from four corners of a table of running sums, so a large region costs no more than a small one.
    """

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        settings = message.psroi_pooling_param
        self.outputs, self.size, self.scale = settings.output_dim, (settings.group_size,) * 2, settings.spatial_scale
        require(
            min(self.outputs, *self.size) > 0 and 0 < self.scale < math.inf,
            "psroi_pooling_param needs an output_dim, a group_size and a spatial_scale above 0",
        )

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        ((regions, channels, *_),), wanted = super().shapes(bottoms), self.outputs * math.prod(self.size)
        require(channels == wanted, f"output_dim and group_size need {wanted} channels, but the bottom has {channels}")
        return [(regions, self.outputs, *self.size)]

    def _edges(self, first: Array, last: Array, length: int) -> tuple[Array, Array]:
        """Where each region's bins start and end along one axis, rounded in float32 as the fork does."""
        start, end, bins = first * np.float32(self.scale), (last + 1) * np.float32(self.scale), self.size[0]
        step = np.maximum(end - start, np.float32(0.1)) / np.float32(bins)
        edges = np.arange(bins + 1, dtype=np.float32) * step[:, None] + start[:, None]
        starts, ends = (own.clip(0, length).astype(np.intp) for own in (np.floor(edges[:, :-1]), np.ceil(edges[:, 1:])))
        return starts, ends

    def _corners(self, shape: Shape, regions: Array) -> tuple[list[Array], Array]:
        """Each bin's four rows of the table, the two that are added first, and one over its area. All are [bins]."""
        count, height, width, bins, _ = shape
        images = class_indices(regions[:, 0], count, what="image index")[:, None]
        left, top, right, bottom = _rounded(regions[:, 1:]).T
        rows, columns = self._edges(top, bottom, height), self._edges(left, right, width)
        areas = ((rows[1] - rows[0])[:, :, None] * (columns[1] - columns[0])[:, None]).ravel()
        own, places = np.arange(bins).reshape(self.size), []
        for down, across in ((0, 0), (1, 1), (0, 1), (1, 0)):
            pixels = ((images * (height + 1) + rows[down]) * (width + 1))[:, :, None] + columns[across][:, None]
            places.append((pixels * bins + own).ravel())
        return places, (areas > 0) / np.maximum(areas, 1)

    def _by_bin(self, images: Array) -> Array:
        """[N, H, W, bins, outputs], so that a bin's outputs are read and written together."""
        count, _, height, width = images.shape
        return images.reshape(count, self.outputs, math.prod(self.size), height, width).transpose(0, 3, 4, 2, 1)

    def forward(self, plan: Plan, tensors: LayerTensors[Tensor]) -> Sequence[Tensor]:
        def pool(x: Array, regions: Array, y: Array) -> None:
            table = _table_for(x := self._by_bin(x))
            table[:, 1:, 1:] = x
            _accumulate(table)
            places, shares = self._corners(x.shape, regions)
            sums, *others = (table.reshape(-1, self.outputs).take(each, 0) for each in places)
            for combine, other in zip((np.add, np.subtract, np.subtract), others):
                combine(sums, other, out=sums)
            np.multiply(sums, shares[:, None], out=_pixels(y), casting="same_kind")

        y = Tensor.empty(tensors.top_shapes[0], channels_last(4))
        tensors.saved = plan.reshape(tensors.bottoms[1], (y.shape[0], 5))
        plan.host(pool, [plan.channels_last(tensors.bottoms[0]), tensors.saved], [y])
        return [y]

    def backward(self, plan: Plan, tensors: LayerTensors[Tensor], diffs: list[Tensor]) -> Gradients:
        def spread(regions: Array, dy: Array, dx: Array) -> None:
            table = _table_for(dx := self._by_bin(dx))
            places, shares = self._corners(dx.shape, regions)
            parts, outputs = (_pixels(dy) * shares[:, None]).ravel(), np.arange(self.outputs)
            for combine, rows in zip((np.add, np.add, np.subtract, np.subtract), places):
                combine.at(table.reshape(-1), (rows[:, None] * self.outputs + outputs).ravel(), parts)
            _accumulate(table)
            dx[...] = table[:, :-1, :-1]

        dx = Tensor.empty(tensors.bottoms[0].shape, channels_last(4))
        plan.host(spread, [tensors.saved, diffs[0]], [dx])
        return [dx, plan.full(tensors.bottoms[1].shape, 0)]


@register("SmoothL1Loss")
class SmoothL1Loss(PlannedLayer):
    """Quadratic near zero and linear beyond. A third bottom weights the differences, and a fourth the losses."""

    traits = Trait.LOSS
    bottom_count = (2, 4)

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        self.curvature = message.smooth_l1_loss_param.sigma**2
        require(self.curvature > 0, "sigma must not be 0")

    def differentiable(self, bottom: int) -> bool:
        return bottom < 2

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        sizes = [(shape[:1], math.prod(shape)) for shape in bottoms]
        require(bottoms[0] and all_equal(sizes), f"the bottoms must have one shape, not {bottoms}")
        return [()]

    def forward(self, plan: Plan, tensors: LayerTensors[tuple[Tensor, list[Tensor], float]]) -> Sequence[Tensor]:
        shape = tensors.bottoms[0].shape
        x, target, *weights = (plan.reshape(bottom, shape) for bottom in tensors.bottoms)
        gap = plan.compute((x - target) * weights[0] if weights else x - target)
        tensors.saved = gap, weights, 1 / max(shape[0], 1)
        losses = where(abs(gap) < 1 / self.curvature, gap * gap * (self.curvature / 2), abs(gap) - 0.5 / self.curvature)
        total = plan.sum(losses * weights[1] if len(weights) == 2 else losses, range(len(shape)))
        return [plan.reshape(plan.compute(total * tensors.saved[2]), ())]

    def backward(
        self, plan: Plan, tensors: LayerTensors[tuple[Tensor, list[Tensor], float]], diffs: list[Tensor]
    ) -> Gradients:
        gap, weights, share = tensors.saved
        slope = where(abs(gap) < 1 / self.curvature, gap * self.curvature, sign(gap)) * share
        for factor in (diffs[0].along(0, gap.ndim), *weights):
            slope = slope * factor
        dx = plan.compute(slope)
        zeros = [plan.full(bottom.shape, 0) for bottom in tensors.bottoms[2:]]
        return [dx, plan.reshape(plan.compute(-dx), tensors.bottoms[1].shape), *zeros]
