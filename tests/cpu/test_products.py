from unittest import mock

import numpy as np
import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st
from kernel_support import assert_close, compiled, convolution_reference, normal, run, seeded

from caffelite import ir
from caffelite.backends import new_backend
from caffelite.backends.cpu.kernels import winograd
from caffelite.backends.cpu.lowering import algorithms
from caffelite.ir import Plan, Tensor, Window
from caffelite.support import cores


@pytest.fixture(autouse=True, params=[1, 5])
def threads(request, monkeypatch):
    monkeypatch.setattr(cores, "threads", request.param)


@seeded
@given(st.integers(1, 300), st.integers(1, 700), st.integers(1, 300), st.booleans(), st.booleans(), st.booleans())
@example(601, 1301, 533, False, False, False)
@example(67, 2053, 1031, False, True, True)
@example(1031, 67, 1053, True, False, True)
def test_matmul(rows, depth, columns, a_transposed, b_transposed, sparse):
    a, b = normal(rows, depth), normal(depth, columns, seed=1)
    a *= normal(rows, depth, seed=2) > (0.7 if sparse else -9)

    def record(plan, a, b):
        a = plan.compute(ir.maximum(a, 0) * ir.maximum(a, 0)) if sparse else a  # which counts as a quarter full
        product = plan.matmul(a.T if a_transposed else a, b.T if b_transposed else b)
        return product, plan.channel_sum(product)

    got, sums = run(record, a.T if a_transposed else a, b.T if b_transposed else b)
    assert_close(got, (np.maximum(a, 0) ** 2 if sparse else a).astype(float) @ b)
    assert_close(sums, got.astype(float).sum(0))


def check_convolution(batch, groups, channels, outputs, size, window, tolerance=2e-5):
    x, w = normal(batch, groups * channels, *size), normal(groups * outputs, channels, *window.kernel, seed=1)
    dy = normal(batch, groups * outputs, *window.output_size(size), seed=2)

    def all_three(plan, x, w, dy):
        y, dx = plan.convolve(x, w, window, groups), plan.convolve_transposed(dy, w, window, groups, size)
        return y, dx, plan.weight_gradient(x, dy, window, groups)

    for got, want in zip(run(all_three, x, w, dy), convolution_reference(x, w, dy, window, groups)):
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
    st.sampled_from([scheme for scheme in winograd.SCHEMES if not scheme.paired]),
    st.tuples(st.integers(1, 3), st.integers(1, 2), st.integers(1, 150), st.integers(1, 150)),
    st.tuples(st.integers(5, 30), st.integers(12, 30)),
    st.tuples(st.integers(0, 3), st.integers(0, 3)),
)
def test_each_winograd_scheme(scheme, counts, size, pad):
    window = Window((scheme.kernel,) * 2, (1, 1), pad, (1, 1))
    with mock.patch.object(
        algorithms, "_best_scheme", lambda work: scheme if algorithms.candidates(work.window, 0) else None
    ):
        check_convolution(*counts, size, window, tolerance=5e-5)


def test_results_repeat_bit_for_bit():
    x, dy, window = normal(8, 24, 20, 20), normal(8, 40, 20, 20), Window((3, 3), (1, 1), (1, 1), (1, 1))
    runs = [run(lambda plan, x, dy: plan.weight_gradient(x, dy, window), x, dy) for _ in range(5)]
    assert all(np.array_equal(runs[0], other) for other in runs)


@pytest.mark.parametrize(("depth", "columns"), [(1031, 2203), (301, 9001)])
def test_one_sparse_row_times_cached_weights(depth, columns):
    weights, row, plan = Tensor.of(np.zeros((columns, depth))), normal(1, depth), Plan()
    weights.buffer.version = 0
    product = plan.matmul(plan.compute(ir.maximum(Tensor.of(row), 0)), weights.T)
    program = compiled(new_backend(caches_weights=True), plan, [product])
    assert "scan_rows" in program.describe()[-1][1]
    for version in (1, 2):
        weights.array()[...], weights.buffer.version = normal(columns, depth, seed=version), version
        program.refresh()
        program.run()
        assert_close(product.array(), np.maximum(row, 0).astype(float) @ weights.array().T)
