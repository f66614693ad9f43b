"""Dropout, stochastic pooling and the fillers, by their statistics. Bounds are about five standard errors."""

import numpy as np
import pytest
from gradient_check import build, layer

import caffelite
from caffelite.support import cores

ONES = np.ones((4, 5, 50, 50))


@pytest.fixture(autouse=True)
def seeded():
    caffelite.set_random_seed(1)


def dropout(settings="", phase=caffelite.TRAIN):
    return build(layer("Dropout", settings=f"dropout_param {{ {settings} }}"), phase, x=ONES)


def assert_independent(a, b):
    assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 5 / np.sqrt(a.size)


@pytest.mark.parametrize("ratio", [0, 0.1, 0.5, 0.9])
def test_dropout_drops_its_ratio_and_scales_the_rest(ratio):
    y = dropout(f"dropout_ratio: {ratio}").forward()["y"]
    assert np.mean(y == 0) == pytest.approx(ratio, abs=5 * np.sqrt(ratio * (1 - ratio) / y.size))
    np.testing.assert_allclose(y[y != 0], 1 / (1 - ratio), rtol=1e-6)


def test_dropout_masks_are_independent():
    net = build(layer("Dropout") + layer("Dropout", tops="z"), x=ONES)
    y, z = (net.forward()[name].copy() for name in "yz")
    assert_independent(y, net.blobs["y"].data)  # passes
    assert_independent(z, net.blobs["y"].data)  # layers
    for axis in range(y.ndim):  # samples, channels and neighbours
        assert_independent(np.delete(y, 0, axis), np.delete(y, -1, axis))


def test_dropout_masks_are_equal_on_any_thread_count(monkeypatch):
    masks = []
    for threads in (1, 2, 3):
        monkeypatch.setattr(cores, "threads", threads)
        caffelite.set_random_seed(1)
        masks.append(dropout().forward()["y"])
    assert np.array_equal(masks[0], masks[1]) and np.array_equal(masks[0], masks[2])


@pytest.mark.parametrize("top", ["x", "y"])
def test_dropout_goes_back_through_the_same_mask(top):
    net, dy = build(layer("Dropout", tops=top), x=ONES), np.random.default_rng(0).random(ONES.shape, np.float32)
    for _ in range(2):
        y = net.forward(x=ONES)[top].copy()
        np.testing.assert_array_equal(net.backward(**{top: dy})["x"], dy * y)


@pytest.mark.parametrize(
    ("settings", "phase", "values"),
    [
        ("", caffelite.TEST, [1]),
        ("scale_train: false", caffelite.TRAIN, [0, 1]),
        ("scale_train: false", caffelite.TEST, [0.25]),
        ("sample_weights_test: true", caffelite.TEST, [0, 4]),
    ],
)
def test_dropout_variants(settings, phase, values):
    assert np.unique(dropout(f"dropout_ratio: 0.75 {settings}", phase).forward()["y"]).tolist() == values


def stochastic_pooling(phase, plane, window="kernel_size: 2 stride: 2"):
    text = layer("Pooling", settings=f"pooling_param {{ pool: STOCHASTIC {window} }}")
    return build(text, phase, x=np.tile(plane, (1000, 10, 1, 1)))


def test_stochastic_pooling_draws_in_proportion_and_goes_back_to_the_drawn_value():
    plane = np.array([[1, 0, 2], [3, 4, 6], [0, 0, 5]])
    net = stochastic_pooling(caffelite.TRAIN, plane)
    y = net.forward()["y"].copy()
    drawn = net.backward(y=np.ones(y.shape))["x"]
    shares = [[1 / 8, 0, 1 / 4], [3 / 8, 4 / 8, 3 / 4], [1, 0, 1]]  # a window of zeros takes its first
    np.testing.assert_allclose(drawn.mean((0, 1)), shares, atol=0.025)
    np.testing.assert_array_equal((drawn * plane).sum((2, 3)), y.sum((2, 3)))
    assert_independent(y[..., 0, 0], net.forward()["y"][..., 0, 0])


def test_overlapping_windows_draw_independently():
    net = stochastic_pooling(caffelite.TRAIN, np.array([[1, 2, 3]]), "kernel_h: 1 kernel_w: 2")
    y = net.forward()["y"]
    assert_independent(y[..., 0], y[..., 1])
    assert (net.backward(y=np.ones(y.shape))["x"].sum(3) == 2).all()


def test_stochastic_pooling_tests_with_the_expected_draw():
    y = stochastic_pooling(caffelite.TEST, np.array([[1, 0, 0], [3, 4, 0]])).forward()["y"]
    np.testing.assert_allclose(y[-1, -1], [[26 / 8, 0]], rtol=1e-6)


def filled(filler, kernel=5):
    text = layer(
        "Convolution",
        settings=f"convolution_param {{ num_output: 80 kernel_size: {kernel} weight_filler {{ {filler} }} }}",
    )
    return build(text, x=np.zeros((1, 20, 5, 5))).params["l"][0].data


@pytest.mark.parametrize(
    ("filler", "mean", "variance", "kurtosis"),
    [
        ('type: "uniform" min: -1 max: 2', 0.5, 0.75, 1.8),
        ('type: "gaussian" mean: 2 std: 3', 2, 9, 3),
        ('type: "xavier"', 0, 1 / 500, 1.8),
        ('type: "xavier" variance_norm: FAN_OUT', 0, 1 / 2000, 1.8),
        ('type: "msra"', 0, 2 / 500, 3),
        ('type: "msra" variance_norm: AVERAGE', 0, 2 / 1250, 3),
    ],
)
def test_random_fillers_have_their_moments(filler, mean, variance, kurtosis):
    scores = (filled(filler) - mean) / np.sqrt(variance)
    assert scores.mean() == pytest.approx(0, abs=0.025)
    assert np.mean(scores**2) == pytest.approx(1, abs=0.035)
    assert np.mean(scores**4) == pytest.approx(kurtosis, abs=0.25)
    assert_independent(scores, filled(filler))


def test_a_sparse_filler_keeps_that_many_weights_for_each_input():
    assert np.count_nonzero(filled('type: "gaussian" sparse: 8')) / 500 == pytest.approx(8, abs=0.6)


def test_positive_unitball_rows_sum_to_one():
    weights = filled('type: "positive_unitball"')
    assert weights.min() >= 0
    np.testing.assert_allclose(weights.sum((1, 2, 3)), 1, rtol=1e-5)


@pytest.mark.parametrize("taps", [[0.5, 1, 0.5], [0.25, 0.75, 0.75, 0.25], [1 / 3, 2 / 3, 1, 2 / 3, 1 / 3]])
def test_the_bilinear_filler_is_centred(taps):
    np.testing.assert_allclose(filled('type: "bilinear"', len(taps))[-1, -1], np.outer(taps, taps), rtol=1e-6)
