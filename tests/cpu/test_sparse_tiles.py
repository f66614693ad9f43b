"""Convolutions that skip a rectifier's zeros."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from kernel_support import assert_close, convolution_reference, normal, run, seeded

from caffelite import ir
from caffelite.ir import Window
from caffelite.support import cores

POINTWISE = Window((1, 1), (1, 1), (0, 0), (1, 1))


@pytest.fixture(autouse=True, params=[1, 5])
def threads(request, monkeypatch):
    monkeypatch.setattr(cores, "threads", request.param)


def rectify_and_convolve(x, w, window=POINTWISE, groups=1, accuracy="local"):
    """The result, and each of its channels' sum, which the kernel's epilogue adds up."""

    def record(plan, x, w):
        plan.accuracy = accuracy
        y = plan.convolve(plan.compute(ir.maximum(plan.channels_last(x), 0)), w, window, groups)
        return y, plan.channel_sum(y)

    return run(record, x, w)


@seeded
@given(
    st.integers(1, 2),
    st.integers(64, 330),
    st.integers(64, 330),
    st.integers(1, 27),
    st.sampled_from([-9.0, 0.0, 0.4, 1.5, 9.0]),
    st.sampled_from([POINTWISE, POINTWISE._replace(stride=(2, 2)), Window((1, 2), (1, 1), (0, 0), (1, 3))]),
)
@example(1, 1030, 1000, 13, 0.4, POINTWISE)
@example(2, 128, 129, 27, 0.4, Window((1, 2), (1, 1), (0, 0), (1, 3)))
def test_any_share_of_zeros_gives_the_dense_result(groups, channels, outputs, height, threshold, window):
    x, w = normal(2, groups * channels, height, 23) - threshold, normal(groups * outputs, channels, *window.kernel)
    x[1, :, height // 2 :] += 9  # so that tasks choose differently
    got, sums = rectify_and_convolve(x, w, window, groups)
    assert_close(got, convolution_reference(np.maximum(x, 0), w, got, window, groups)[0])
    assert_close(sums, got.astype(float).sum((0, 2, 3)))


@pytest.mark.parametrize("accuracy", ["local", "exact"])
def test_zeros_are_skipped_unless_the_result_must_be_exact(accuracy):
    x, w = normal(1, 128, 24, 24) - 1, normal(128, 128, 1, 1)
    x[:, 5], w[:, 5] = 0, np.inf  # zero times infinity shows whether it was computed
    got, _ = rectify_and_convolve(x, w, accuracy=accuracy)
    assert np.isnan(got).all() if accuracy == "exact" else np.isfinite(got).all()


def test_a_pixel_that_is_not_finite_reaches_its_own_outputs_alone():
    x, w = normal(1, 128, 24, 24) - 1, normal(128, 128, 1, 1)
    x[0, 70, 3, 4], x[0, 0, 23, 23] = np.nan, np.inf
    got, _ = rectify_and_convolve(x, w)
    assert np.array_equal(np.isfinite(got), np.broadcast_to(np.isfinite(x).all(1, keepdims=True), got.shape))


@seeded
@given(st.integers(64, 420), st.integers(64, 700), st.integers(1, 30), st.sampled_from([-9.0, 0.0, 1.5]))
@example(64, 128, 200, 0.0)
def test_weight_gradient_of_a_rectified_input(channels, outputs, height, threshold):
    x, dy = normal(2, channels, height, 7) - threshold, normal(2, outputs, height, 7, seed=1)

    def record(plan, x, dy):
        x = ir.maximum(plan.channels_last(x), 0)
        return plan.weight_gradient(plan.compute(x * x), dy, POINTWISE, 1)  # which counts as a quarter full

    want = np.einsum("nchw,nohw->oc", np.maximum(x, 0).astype(float) ** 2, dy.astype(float), optimize=True)
    assert_close(run(record, x, dy), want[..., None, None])
