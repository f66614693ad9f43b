"""Products in bfloat16. On operands that it holds exactly they must be as right as in float32."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st
from kernel_support import assert_close, compiled, convolution_reference, normal, run, seeded

from caffelite import ir
from caffelite.backends import new_backend
from caffelite.backends.cpu import target
from caffelite.backends.cpu.kernels.toom_cook import Scheme
from caffelite.backends.cpu.lowering import algorithms
from caffelite.ir import Plan, Tensor, Window
from caffelite.support import cores


@pytest.fixture(autouse=True, params=[1, 5])
def pairs_on_any_processor(request, monkeypatch):
    monkeypatch.setattr(cores, "threads", request.param)
    monkeypatch.setattr(target, "PAIRS_ARE_QUICKER", True)


def nearest_bf16(values):
    mantissas, exponents = np.frexp(values.astype(float))
    return np.ldexp(np.round(mantissas * 256), exponents - 8)


def in_bf16(record, *arrays):
    def with_precision(plan, *tensors):
        plan.precision = "bf16"
        return record(plan, *tensors)

    return run(with_precision, *arrays)


def with_scheme(scheme):
    def choose(work):
        return scheme if scheme in algorithms.candidates(work.window, work.most_paired_side) else None

    return mock.patch.object(algorithms, "_best_scheme", choose)


@seeded
@given(st.integers(12, 300), st.integers(16, 700), st.integers(16, 300), st.booleans(), st.booleans())
@example(601, 1301, 533, False, False)
@example(67, 2053, 1031, False, True)
@example(1031, 67, 1053, True, False)
def test_matmul_rounds_each_operand_once(rows, depth, columns, a_transposed, b_transposed):
    a, b = normal(rows, depth), normal(depth, columns, seed=1)
    got = in_bf16(
        lambda plan, a, b: plan.matmul(a.T if a_transposed else a, b.T if b_transposed else b),
        a.T if a_transposed else a,
        b.T if b_transposed else b,
    )
    assert_close(got, nearest_bf16(a) @ nearest_bf16(b))


def test_rounding_of_ties_and_special_values():
    special = [1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8, 3e38, 3.4e38, -np.inf, np.nan, 0]
    a = np.zeros((16, 34), np.float32)
    a[:8, 0], a[8:, 33] = special, special
    a.view(np.uint32)[6, 0] = 0x7FFFFFFF  # a NaN that would carry over into the sign
    want = [1, 1 + 2**-6, -1, nearest_bf16(np.float32(3e38)), np.inf, -np.inf, np.nan, 0] * 2
    np.testing.assert_array_equal(in_bf16(Plan.matmul, a, np.ones((34, 16)))[:, 0], np.float32(want))


def check_convolution(values, batch, groups, channels, outputs, size, window):
    x, w = values(batch, groups * channels, *size), values(groups * outputs, channels, *window.kernel, seed=1)
    dy = values(batch, groups * outputs, *window.output_size(size), seed=2)

    def all_three(plan, x, w, dy):
        y, dx = plan.convolve(x, w, window, groups), plan.convolve_transposed(dy, w, window, groups, size)
        return y, dx, plan.weight_gradient(x, dy, window, groups)

    return zip(in_bf16(all_three, x, w, dy), convolution_reference(x, w, dy, window, groups))


@st.composite
def windows(draw):
    def each(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(dimensions))

    dimensions = draw(st.sampled_from([1, 2, 2, 2, 3]))
    window = Window(each(1, draw(st.sampled_from([1, 4]))), each(1, draw(st.integers(1, 3))), each(0, 2), each(1, 2))
    size = each(1, 27 // dimensions)
    assume(min(window.output_size(size)) > 0)
    return size, window


@seeded
@given(st.integers(1, 3), st.integers(1, 3), st.integers(1, 37), st.integers(1, 37), windows())
@example(2, 1, 514, 301, ((9, 7), Window((1, 1), (2, 1), (0, 0), (1, 1))))
@example(3, 1, 1100, 1050, ((7, 7), Window((1, 1), (1, 1), (0, 0), (1, 1))))
@example(3, 1, 3, 70, ((45, 41), Window((7, 7), (2, 2), (3, 3), (1, 1))))
@example(2, 2, 150, 131, ((13, 15), Window((3, 3), (1, 1), (1, 1), (1, 1))))
def test_direct_convolution(batch, groups, channels, outputs, geometry):
    def exact(*shape, seed=0):
        return nearest_bf16(normal(*shape, seed=seed))

    with with_scheme(None):
        for got, want in check_convolution(exact, batch, groups, channels, outputs, *geometry):
            assert_close(got, want, 2e-5)


@seeded
@given(
    st.tuples(st.integers(1, 3), st.integers(1, 2), st.integers(1, 75), st.integers(1, 75)),
    st.tuples(st.integers(5, 30), st.integers(12, 30)),
    st.tuples(st.integers(0, 2), st.integers(0, 2)),
)
def test_winograd_on_whole_numbers(counts, size, pad):
    def whole(*shape, seed=0):
        return np.round(2 * normal(*shape, seed=seed))

    (batch, groups, *halves), window = counts, Window((3, 3), (1, 1), pad, (1, 1))
    with with_scheme(Scheme(2, 3, paired=True)):
        for got, want in check_convolution(whole, batch, groups, 2 * halves[0], 2 * halves[1], size, window):
            np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(("kernel", "outputs", "factor"), [(1, 0, 1), (3, 0, 1), (3, 2, 1.7), (3, 3, 2.6), (3, 4, 5.1)])
def test_size_of_the_error(kernel, outputs, factor, monkeypatch):
    """Rounding both operands gives a product a relative error of 2.35e-3, which each scheme magnifies."""
    monkeypatch.setitem(algorithms.MOST_PAIRED_SIDES, "local", 6)
    window = Window((kernel,) * 2, (1, 1), (0, 0), (1, 1))
    with with_scheme(Scheme(outputs, 3, paired=True)):
        for got, want in check_convolution(normal, 3, 1, 64, 48, (38, 38), window):
            assert np.linalg.norm(got - want) / np.linalg.norm(want) == pytest.approx(2.35e-3 * factor, rel=0.1)


@pytest.mark.parametrize("spike", [1e9, np.inf])
def test_an_extreme_pixel_changes_only_its_own_windows(spike):
    def with_spike(*shape, seed=0):
        values = normal(*shape, seed=seed)
        if seed == 0:
            values[1, 3, 7, 8] = spike
        return values

    with with_scheme(Scheme(3, 3, paired=True)), np.errstate(invalid="ignore"):
        y, _, dw = check_convolution(with_spike, 2, 1, 16, 16, (14, 14), Window((3, 3), (1, 1), (1, 1), (1, 1)))
    for got, want in (y, dw):
        is_ordinary = np.abs(want) < 1000
        assert_close(got[is_ordinary], want[is_ordinary], 0.02)
        np.testing.assert_allclose(got[~is_ordinary], want[~is_ordinary], 1e-3)


def test_parts_are_rounded_where_they_are_made():
    x, w = normal(2, 301, 9, 11), normal(200, 301 + 83, 1, 1, seed=1)

    def record(plan, x, w):
        whole = Tensor.empty((2, 384, 9, 11), ir.channels_last(4))
        plan.assign_part(whole.narrow(1, 0, 301), ir.where(x > 0, x, 0))
        plan.assign_part(whole.narrow(1, 301, 83), 0)
        return plan.convolve(whole, w, Window((1, 1), (1, 1), (0, 0), (1, 1)))

    want = np.einsum("nchw,oc->nohw", nearest_bf16(x * (x > 0)), nearest_bf16(w[:, :301, 0, 0]))
    assert_close(in_bf16(record, x, w), want)


def test_the_sparse_tile_takes_pairs():
    x, w = normal(2, 300, 9, 11) - 1, normal(200, 300, 1, 1, seed=1)

    def record(plan, x, w):
        rectified = plan.compute(ir.maximum(x, 0), ir.channels_last(4))
        return plan.convolve(rectified, w, Window((1, 1), (1, 1), (0, 0), (1, 1)))

    want = np.einsum("nchw,oc->nohw", nearest_bf16(np.maximum(x, 0)), nearest_bf16(w[..., 0, 0]))
    assert_close(in_bf16(record, x, w), want)


@pytest.mark.parametrize(("rows", "rectified", "kernel"), [(1, True, "scan_rows"), (3, False, "dot_rows")])
def test_weights_that_are_bound_by_memory_are_halved_without_the_instructions(rows, rectified, kernel, monkeypatch):
    monkeypatch.setattr(target, "PAIRS_ARE_QUICKER", False)
    weights, x, plan = Tensor.of(np.zeros((2203, 1031))), np.abs(normal(rows, 1031)), Plan()
    weights.buffer.version, plan.precision = 0, "bf16"
    product = plan.matmul(plan.compute(ir.maximum(Tensor.of(x), 0)) if rectified else Tensor.of(x), weights.T)
    program = compiled(new_backend(caches_weights=True), plan, [product])
    assert kernel in program.describe()[-1][1]
    for version in (1, 2):
        weights.array()[...], weights.buffer.version = normal(2203, 1031, seed=version), version
        program.refresh()
        program.run()
        assert_close(product.array(), x @ nearest_bf16(weights.array()).T)
