import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kernel_support import assert_close, compiled, normal, run, seeded

from caffelite import ir
from caffelite.backends import new_backend
from caffelite.ir import Plan, Tensor

shapes = st.lists(st.integers(1, 23), min_size=2, max_size=4).map(tuple)


@pytest.mark.parametrize(
    ("function", "reference", "values"),
    [
        (ir.exp, np.exp, np.linspace(-85, 88.7, 10001)),
        (ir.log, np.log, np.geomspace(1e-37, 1e38, 10001)),
        (ir.log, np.log, np.linspace(0.5, 2, 10000)),
        (ir.tanh, np.tanh, np.geomspace(1e-20, 100, 10001) * np.resize([1, -1], 10001)),
        (ir.sigmoid, lambda x: 1 / (1 + np.exp(-x)), np.linspace(-80, 200, 10001)),
        (lambda x: ir.power(x, -0.75), lambda x: x**-0.75, np.linspace(0.01, 50, 1001)),
        (lambda x: ir.power(x, 5.0), lambda x: x**5, np.linspace(-2, 2, 1000)),
    ],
)
def test_elementary_functions_are_accurate_relative_to_each_value(function, reference, values):
    x = values.astype(np.float32)
    got = run(lambda plan, x: plan.compute(function(x)), x)
    np.testing.assert_allclose(got, reference(x.astype(float)), rtol=3e-6)


def test_special_values_come_through():
    x = np.array([np.nan, np.inf, -np.inf, 0, -1], np.float32)
    got = run(lambda plan, x: [plan.compute(f(x)) for f in (ir.exp, ir.log, ir.tanh, lambda x: ir.maximum(x, 0))], x)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(got, [np.exp(x), np.log(x), np.tanh(x), np.maximum(x, 0)], rtol=1e-6)


@seeded
@given(shapes, st.data())
def test_broadcasting_in_any_layout(shape, data):
    order = data.draw(st.permutations(range(len(shape))))
    x, y = normal(*shape), normal(*(size if data.draw(st.booleans()) else 1 for size in shape), seed=1)
    assert_close(run(lambda plan, x, y: plan.compute(x * y, order), x, y), x * y)


def test_more_axes_than_the_kernel_loops_over():
    x = normal(2, 3, 2, 3, 2, 3, 2)
    np.testing.assert_array_equal(run(lambda plan, x: plan.contiguous(x.T), x), x.T)


@seeded
@given(shapes, st.data())
def test_reductions(shape, data):
    axes = tuple(data.draw(st.sets(st.integers(0, len(shape) - 1), min_size=1)))
    x = normal(*shape) + 1  # a sum that cancels to nearly zero has no scale to compare with
    total, largest = run(lambda plan, x: [plan.sum(plan.channels_last(x), axes), plan.max(x, axes)], x)
    assert_close(total, x.astype(float).sum(axes, keepdims=True))
    np.testing.assert_array_equal(largest, x.max(axes, keepdims=True))


@seeded
@given(shapes)
def test_channel_moments_survive_a_large_mean(shape):
    x = normal(*shape) + 1000
    axes = (0, *range(2, len(shape)))
    mean, variance = run(lambda plan, x: plan.channel_moments(plan.channels_last(x)), x)
    assert_close(mean, x.astype(float).mean(axes))
    assert_close(variance, x.astype(float).var(axes))


@seeded
@given(shapes, st.data())
def test_reshape_of_a_view_keeps_the_order_of_values(shape, data):
    order = data.draw(st.permutations(range(len(shape))))
    x = normal(*shape)
    cut = data.draw(st.integers(0, len(shape)))
    want = x.transpose(order).reshape(int(np.prod([shape[axis] for axis in order[:cut]])), 1, -1)
    np.testing.assert_array_equal(run(lambda plan, x: plan.reshape(x.transpose(*order), want.shape), x), want)


def test_a_chain_after_a_product_is_one_pass_and_unused_work_is_dropped():
    plan, x = Plan(), Tensor.of(normal(20, 20))
    y = plan.matmul(x, x)
    plan.matmul(y, x)
    total = plan.channel_sum(plan.compute(ir.maximum(plan.compute(y + 1), 0)))
    assert len(compiled(new_backend(False), plan, [total]).groups) == 1


def test_a_statement_waits_for_earlier_readers_of_what_it_overwrites():
    def record(plan, x, w):
        gradient = plan.matmul(x, x)
        y = plan.matmul(x, w)
        copy = plan.compute(w)
        plan.assign(w, gradient)
        plan.assign(w, copy)
        return y

    x, w = normal(20, 20), normal(20, 20, seed=1)
    assert_close(run(record, x, w), x.astype(float) @ w)
