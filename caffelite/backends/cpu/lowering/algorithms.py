"""The cost model that picks a convolution's algorithm from its shapes. Nothing is timed, so results are repeatable."""

from __future__ import annotations

import math
from functools import cache, lru_cache
from typing import NamedTuple

from caffelite.backends.cpu.kernels.gemm import multiply_blocks, product_cycles
from caffelite.backends.cpu.kernels.pointwise import prepare_copies
from caffelite.backends.cpu.kernels.streamed import multiply_streamed_blocks
from caffelite.backends.cpu.kernels.tiles import multiply_tiles, pack_panels
from caffelite.backends.cpu.kernels.toom_cook import Scheme
from caffelite.backends.cpu.kernels.winograd import SCHEMES, convolve_tiles
from caffelite.backends.cpu.kernels.winograd_gradient import correlate_tiles
from caffelite.backends.cpu.kernels.winograd_repair import convolve_tile_directly, screen_tile
from caffelite.backends.cpu.kernels.winograd_weights import transform_weights
from caffelite.backends.cpu.target import LANES, PANEL, TARGET
from caffelite.blob import Shape
from caffelite.ir.operations import Accuracy
from caffelite.ir.sizes import ceil_div, is_open, typical
from caffelite.ir.window import Window

REARRANGING_CYCLES = 3
MOST_PAIRED_SIDES: dict[Accuracy, int] = {"exact": 1, "local": 5, "overall": 6}


class Work(NamedTuple):
    """One group of a convolution."""

    window: Window
    images: int
    size: Shape  # of the result
    size_varies: bool  # so that on average, half a tile hangs over each edge
    channels: int
    outputs: int
    weight_passes: int  # how often the rearranged weights, or their gradient, go through memory
    most_paired_side: int  # of a scheme that may take bfloat16, or 0 if no product may


def phase_kernel(window: Window) -> Shape:
    """A strided convolution is one at stride 1, with this kernel, over channels for each phase of the stride."""
    return tuple(map(ceil_div, window.kernel, window.stride))


def candidates(window: Window, most_paired_side: int) -> list[Scheme]:
    """A window that lay wholly in the padding would get noise in place of 0, and screening tiles would not see it."""
    fits = window.dilation == (1, 1) and all(pad < kernel for pad, kernel in zip(window.pad, window.kernel))
    return [
        s for s in SCHEMES if fits and (s.kernel,) * 2 == phase_kernel(window) and s.paired * s.side <= most_paired_side
    ]


def _product_cycles(work: Work, products: int, rows: int, depth: int) -> float:
    """`depth` counts the tile's steps."""
    arithmetic = product_cycles(products, rows, depth, work.outputs)
    traffic = products * depth * work.outputs * TARGET.instructions.memory_cycles
    return max(arithmetic, traffic) + (work.weight_passes - 0.75) * traffic


def _winograd_cycles(work: Work, scheme: Scheme) -> float:
    side, channels = scheme.outputs, work.channels * math.prod(work.window.stride)
    counts = [max(1, (n + (side - 1) / 2) / side) if work.size_varies else ceil_div(n, side) for n in work.size]
    tiles = round(work.images * math.prod(counts))
    vectors = ceil_div(channels, LANES) + ceil_div(work.outputs, LANES)
    transforms = tiles * scheme.area * (3 + vectors * (2 + scheme.side / 3))
    rearranging = (channels > work.channels) * REARRANGING_CYCLES * channels * tiles * scheme.outputs**2
    return _product_cycles(work, scheme.area, max(tiles, 4), scheme.steps(channels)) + transforms + rearranging


@lru_cache(maxsize=256)
def _best_scheme(work: Work) -> Scheme | None:
    schemes = candidates(work.window, 0 if work.channels % 2 else work.most_paired_side)
    costs: dict[Scheme | None, float] = {scheme: _winograd_cycles(work, scheme) for scheme in schemes}
    depth = ceil_div(work.channels, 2 if work.most_paired_side else 1) * work.window.taps
    costs[None] = _product_cycles(work, 1, work.images * math.prod(work.size), depth)
    return min(costs, key=costs.__getitem__)


def choose_scheme(
    window: Window,
    shape: Shape,
    channels: int,
    outputs: int,
    weight_passes: int,
    accuracy: Accuracy,
    may_pair: bool,
    weight_gradient: bool = False,
) -> Scheme | None:
    """The Winograd scheme that beats direct convolution for a result of this shape, if any. Counts are a group's."""
    most_side = MOST_PAIRED_SIDES[accuracy] if may_pair else 0
    _prepare_alternatives(window, weight_gradient, most_side)
    images, _, *size = (max(1, typical(length)) for length in shape)
    size_varies = any(map(is_open, shape[2:]))
    work = Work(window, images, tuple(size), size_varies, int(channels), int(outputs), weight_passes, most_side)
    return None if accuracy == "exact" else _best_scheme(work)


@cache
def _prepare_alternatives(window: Window, weight_gradient: bool, most_paired_side: int) -> None:
    """Compile every algorithm that the cost model may pick for this window at another size."""
    paired = most_paired_side > 0
    pack_panels.prepare(PANEL, paired)
    multiply_tiles.prepare(weight_gradient, paired)
    (multiply_streamed_blocks if weight_gradient else multiply_blocks).prepare()
    prepare_copies()
    for scheme in candidates(window, most_paired_side):
        screen_tile.prepare()
        convolve_tile_directly.prepare()
        for stage in (correlate_tiles,) if weight_gradient else (transform_weights, convolve_tiles):
            stage.prepare(scheme)
