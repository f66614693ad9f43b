import tracemalloc

import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st
from kernel_support import assert_close, convolution_reference, normal, run, seeded, tap_slices

from caffelite import ir
from caffelite.ir import Window


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@seeded
@given(st.integers(1, 3), st.integers(1, 75), pairs(1, 19), pairs(1, 4), pairs(1, 3), pairs(0, 2))
def test_pooling(batch, channels, size, kernel, stride, pad):
    window = Window(kernel, stride, pad, (1, 1))
    pooled = window.output_size(size)
    assume(min(pooled) > 0 and all(p < k for p, k in zip(pad, kernel)))
    x, dy = normal(batch, channels, *size).round(), normal(batch, channels, *pooled)  # rounding makes ties

    def record(plan, x, dy):
        y, switches = plan.max_pool(x, window, pooled)
        return (
            *(y, plan.compute(ir.to_float(switches)), plan.unpool(dy, window, size, switches)),
            *(plan.sum_pool(x, window, pooled), plan.unpool(dy, window, size)),
        )

    y, switches, dx, sums, spread = run(record, x, dy)
    borders = [(0, 0), (0, 0), *((p, p) for p in pad)]
    padded = np.pad(x, borders, constant_values=-np.inf)
    positions = np.pad(np.broadcast_to(np.arange(np.prod(size)).reshape(size), x.shape), borders)
    seen, seen_at = (np.stack([a[part] for _, part in tap_slices(window, pooled)]) for a in (padded, positions))
    winners = np.take_along_axis(seen_at, seen.argmax(0)[None], 0)[0]
    np.testing.assert_array_equal(y, seen.max(0))
    np.testing.assert_array_equal(run(lambda plan, x: plan.max_pool(x, window, pooled)[0], x), y)
    np.testing.assert_array_equal(switches, winners)
    want = np.zeros((batch * channels, np.prod(size)))
    np.add.at(want, (np.arange(len(want))[:, None], winners.reshape(len(want), -1)), dy.reshape(len(want), -1))
    assert_close(dx, want.reshape(x.shape))
    want_sums, want_spread, _ = convolution_reference(x, np.ones((channels, 1, *kernel)), dy, window, channels)
    assert_close(sums, want_sums)
    assert_close(spread, want_spread)


@seeded
@given(st.integers(1, 75), pairs(1, 9), st.integers(0, 12), st.booleans())
def test_channel_window_sum(channels, size, radius, squares):
    x = normal(2, channels, *size)
    terms = x.astype(float) ** (1 + squares)
    want = np.stack([terms[:, max(0, c - radius) : c + radius + 1].sum(1) for c in range(channels)], 1)
    assert_close(run(lambda plan, x: plan.channel_window_sum(x, 2 * radius + 1, squares), x), want)


def test_a_long_window_needs_memory_in_proportion_to_its_input():
    x, window = normal(1, 4, 8000, 1), Window((8000, 1), (1, 1), (7999, 0), (1, 1))
    run(lambda plan, x: plan.unpool(plan.sum_pool(x, window, (9, 1)), window, (9, 1)), x)  # compiles the kernels
    tracemalloc.start()
    y, dx = run(lambda plan, x: (y := plan.sum_pool(x, window, (15999, 1)), plan.unpool(y, window, (8000, 1))), x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30 * x.nbytes
    assert_close(y[:, :, :8000], x.astype(float).cumsum(2))
    assert_close(dx[:, :, 0], y[:, :, :8000].astype(float).sum(2))
