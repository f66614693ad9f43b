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
from caffelite.backends.cpu.kernels.winograd import SCHEMES, Grid, convolve_tiles, transform_weights
from caffelite.backends.cpu.kernels.winograd_gradient import correlate_tiles
from caffelite.backends.cpu.target import LANES, PANEL, ceil_div
from caffelite.blob import Shape
from caffelite.ir.window import Window

MEMORY_CYCLES = 8 / LANES  # for a float, on one of several busy cores; machines with wider vectors have faster memory
REARRANGING_CYCLES = 3


class Work(NamedTuple):
    """One group of a convolution."""

    window: Window
    shape: Shape  # of the result
    channels: int
    outputs: int
    weight_passes: int  # how often the rearranged weights, or their gradient, go through memory


def phase_kernel(window: Window) -> Shape:
    """A strided convolution is one at stride 1, with this kernel, over channels for each phase of the stride."""
    return tuple(map(ceil_div, window.kernel, window.stride))


def candidates(window: Window) -> list[Scheme]:
    return [scheme for scheme in SCHEMES if (scheme.kernel,) * 2 == phase_kernel(window) and window.dilation == (1, 1)]


def _product_cycles(work: Work, products: int, rows: int, depth: int) -> float:
    arithmetic = product_cycles(products, rows, depth, work.outputs)
    traffic = products * depth * work.outputs * MEMORY_CYCLES
    return max(arithmetic, traffic) + (work.weight_passes - 0.75) * traffic


def _winograd_cycles(work: Work, scheme: Scheme) -> float:
    tiles, channels = Grid.of(work.shape, scheme).tiles, work.channels * math.prod(work.window.stride)
    vectors = ceil_div(channels, LANES) + ceil_div(work.outputs, LANES)
    transforms = tiles * scheme.area * (3 + vectors * (2 + scheme.side / 3))
    rearranging = (channels > work.channels) * REARRANGING_CYCLES * channels * tiles * scheme.outputs**2
    return _product_cycles(work, scheme.area, max(tiles, 4), channels) + transforms + rearranging


@lru_cache(maxsize=256)
def best_scheme(work: Work) -> Scheme | None:
    """The Winograd scheme that beats direct convolution, if any."""
    costs: dict[Scheme | None, float] = {scheme: _winograd_cycles(work, scheme) for scheme in candidates(work.window)}
    costs[None] = _product_cycles(work, 1, work.shape[0] * math.prod(work.shape[2:]), work.channels * work.window.taps)
    return min(costs, key=costs.__getitem__)


@cache
def prepare_alternatives(window: Window, weight_gradient: bool) -> None:
    """Compile every algorithm that the cost model may pick for this window at another size."""
    pack_panels.prepare(PANEL)
    multiply_tiles.prepare(weight_gradient)
    (multiply_streamed_blocks if weight_gradient else multiply_blocks).prepare()
    prepare_copies()
    for scheme in candidates(window):
        for stage in (correlate_tiles,) if weight_gradient else (transform_weights, convolve_tiles):
            stage.prepare(scheme)
