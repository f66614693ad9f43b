import numpy as np
import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st
from kernel_support import assert_close, convolution_reference, normal, run, seeded

from caffelite.backends import cpu
from caffelite.backends.cpu import Arena, Parameters, Plan, Program, Tensor, Window, target
from caffelite.backends.cpu.kernels import winograd, winograd_gradient
from caffelite.blob import Blob


@pytest.fixture(autouse=True, params=[1, 5])
def threads(request, monkeypatch):
    monkeypatch.setattr(target, "threads", request.param)


@seeded
@given(st.integers(1, 300), st.integers(1, 700), st.integers(1, 300), st.booleans(), st.booleans(), st.booleans())
@example(601, 1301, 533, False, False, False)
@example(67, 2053, 1031, False, True, True)
@example(1031, 67, 1053, True, False, True)
def test_matmul(rows, depth, columns, a_transposed, b_transposed, sparse):
    a, b = normal(rows, depth), normal(depth, columns, seed=1)
    a *= normal(rows, depth, seed=2) > (0.7 if sparse else -9)

    def record(plan, a, b):
        a.density = 0.25 if sparse else 1
        product = cpu.matmul(plan, a.T if a_transposed else a, b.T if b_transposed else b)
        return product, plan.channel_sum(product)

    got, sums = run(record, a.T if a_transposed else a, b.T if b_transposed else b)
    assert_close(got, a.astype(float) @ b)
    assert_close(sums, got.astype(float).sum(0))


def check_convolution(batch, groups, channels, outputs, size, window, record=None, tolerance=2e-5):
    x, w = normal(batch, groups * channels, *size), normal(groups * outputs, channels, *window.kernel, seed=1)
    dy = normal(batch, groups * outputs, *window.output_size(size), seed=2)

    def all_three(plan, x, w, dy):
        y, dx = cpu.convolve(plan, x, w, window, groups), cpu.convolve_transposed(plan, dy, w, window, groups, size)
        return y, dx, cpu.weight_gradient(plan, x, dy, window, groups)

    for got, want in zip(run(record or all_three, x, w, dy), convolution_reference(x, w, dy, window, groups)):
        if got.ndim:
            assert_close(got, want, tolerance)


@st.composite
def windows(draw):
    dimensions = draw(st.sampled_from([1, 2, 2, 2, 3]))

    def each(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(dimensions))

    window, size = (
        Window(each(1, 4), each(1, draw(st.integers(1, 3))), each(0, 3), each(1, 2)),
        each(1, 27 // dimensions),
    )
    assume(min(window.output_size(size)) > 0)
    return size, window


@seeded
@given(st.integers(1, 3), st.integers(1, 3), st.integers(1, 37), st.integers(1, 37), windows())
@example(2, 1, 515, 301, ((9, 7), Window((1, 1), (2, 1), (0, 0), (1, 1))))
@example(3, 1, 3, 70, ((45, 41), Window((7, 7), (2, 2), (3, 3), (1, 1))))
@example(2, 2, 150, 131, ((13, 15), Window((3, 3), (1, 1), (1, 1), (1, 1))))
@example(2, 1, 3, 96, ((99, 91), Window((11, 11), (4, 4), (1, 2), (1, 1))))
@example(2, 2, 24, 64, ((61, 58), Window((7, 7), (2, 2), (3, 3), (1, 1))))
def test_convolution(batch, groups, channels, outputs, geometry):
    check_convolution(batch, groups, channels, outputs, *geometry)


@seeded
@given(st.integers(1, 3), st.integers(2, 70), windows())
def test_depthwise_convolution(batch, groups, geometry):
    check_convolution(batch, groups, 1, 1, *geometry)


@seeded
@given(st.integers(2, 150), st.tuples(st.integers(3, 9), st.integers(3, 41)), st.integers(1, 2), st.integers(0, 3))
def test_depthwise_3x3(groups, size, stride, pad):
    check_convolution(2, groups, 1, 1, size, Window((3, 3), (stride, stride), (pad, pad // 2), (1, 1)))


@seeded
@given(
    st.sampled_from(winograd.SCHEMES),
    st.tuples(st.integers(1, 3), st.integers(1, 2), st.integers(1, 150), st.integers(1, 150)),
    st.tuples(st.integers(5, 30), st.integers(12, 30)),
    st.tuples(st.integers(0, 3), st.integers(0, 3)),
)
def test_each_winograd_scheme(scheme, counts, size, pad):
    groups = counts[1]

    def record(plan, x, w, dy):
        y = winograd.convolve(plan, x, w.reshaped((groups, w.shape[0] // groups, *w.shape[1:])), pad, dy.shape, scheme)
        return y, plan.full((), 0), winograd_gradient.weight_gradient(plan, x, dy, groups, pad, scheme)

    check_convolution(*counts, size, Window((scheme.kernel,) * 2, (1, 1), pad, (1, 1)), record, tolerance=5e-5)


def test_results_repeat_bit_for_bit():
    x, dy, window = normal(8, 24, 20, 20), normal(8, 40, 20, 20), Window((3, 3), (1, 1), (1, 1), (1, 1))
    runs = [run(lambda plan, x, dy: cpu.weight_gradient(plan, x, dy, window), x, dy) for _ in range(5)]
    assert all(np.array_equal(runs[0], other) for other in runs)


@pytest.mark.parametrize(("depth", "columns"), [(1031, 2203), (301, 9001)])
def test_one_sparse_row_times_cached_weights(depth, columns):
    weights, row = Blob(columns, depth), Tensor.of(np.maximum(normal(1, depth), 0))
    row.density = 0.5
    plan = Plan(Parameters(keep_derived=True))
    product = cpu.matmul(plan, row, plan.parameter(weights).T)
    program = Program(plan.ops, {product.buffer}, Arena(), str)
    for seed in range(2):
        weights.data[...] = normal(columns, depth, seed=seed)
        program.refresh()
        program.run()
        assert_close(product.array(), row.array().astype(float) @ weights.data.T)
