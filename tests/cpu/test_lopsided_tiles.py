"""Masks and "no data" pixels through convolutions that would otherwise use Winograd's method."""

from unittest import mock

import numpy as np
import pytest
from kernel_support import convolution_reference, normal, run
from net_support import build, layer, source

import caffelite.dnn
from caffelite.backends.cpu.kernels.winograd import SCHEMES
from caffelite.backends.cpu.lowering import algorithms
from caffelite.ir import Window

GEOMETRIES = [(scheme, Window((scheme.kernel,) * 2, (1, 1), (1, 2), (1, 1))) for scheme in SCHEMES if not scheme.paired]
GEOMETRIES += [
    (SCHEMES[2], Window((11, 11), (4, 4), (0, 3), (1, 1))),
    (SCHEMES[4], Window((7, 7), (2, 2), (3, 3), (1, 1))),
]
geometries = pytest.mark.parametrize(("scheme", "window"), GEOMETRIES, ids=lambda value: "-".join(map(str, value[:2])))
GROUPS, CHANNELS, OUTPUTS = 2, 19, 21


def forced(scheme, record, *arrays):
    with mock.patch.object(algorithms, "_best_scheme", lambda work: scheme):
        return run(record, *arrays)


def operands(window):
    x, w = (
        normal(2, GROUPS * CHANNELS, 23 * window.stride[0], 26 * window.stride[1]),
        normal(GROUPS * OUTPUTS, CHANNELS, *window.kernel),
    )
    return x, w, normal(2, GROUPS * OUTPUTS, *window.output_size(x.shape[2:]), seed=2)


def assert_each_close_to_its_own_window(got, x, w, dy, window):
    with np.errstate(invalid="ignore"):
        want = convolution_reference(x, w, dy, window, GROUPS)[0]
        scale = convolution_reference(x.astype(float) ** 2, np.ones_like(w), dy, window, GROUPS)[0] ** 0.5
    finite = np.isfinite(want)
    assert np.array_equal(np.isfinite(got), finite)
    assert (abs(got[finite] - want[finite]) <= 2e-4 * scale[finite]).all()


@geometries
@pytest.mark.parametrize("no_data", [np.nan, -np.inf, 1e9, -3e38 / 1000, -9999])
def test_a_no_data_pixel_or_region_changes_only_its_own_windows(scheme, window, no_data):
    x, w, dy = operands(window)
    x[0, 3, 11, 7] = x[0, -1, -1, -1] = x[1, :, 7:, 11:] = no_data
    got = forced(scheme, lambda plan, x, w: plan.convolve(x, w, window, GROUPS), x, w)
    assert_each_close_to_its_own_window(got, x, w, dy, window)


@geometries
def test_zeros_around_a_mask_stay_exact(scheme, window):
    x, w, dy = operands(window)
    x[:, :, :9], x[..., 15:] = 0, 0
    got = forced(scheme, lambda plan, x, w: plan.convolve(x, w, window, GROUPS), x, w)
    assert_each_close_to_its_own_window(got, x, w, dy, window)


@geometries
def test_a_no_data_pixel_that_the_loss_ignores_stays_out_of_the_weights_gradient(scheme, window):
    x, w, dy = operands(window)
    x[1, 20, 11, 7] = 1e9
    dy *= abs(convolution_reference(x, w, dy, window, GROUPS)[0]) < 1e3
    got = forced(scheme, lambda plan, x, dy: plan.weight_gradient(x, dy, window, GROUPS), x, dy)
    want = convolution_reference(x, w, dy, window, GROUPS)[2]
    assert abs(got - want).max() < 5e-5 * abs(want).max()


def box_filter(bottom, top):
    return layer("Convolution", bottom, top, "convolution_param { num_output: 16 kernel_size: 3 pad: 1 }")


def test_a_mask_beside_dense_channels_is_dilated_exactly_where_a_threshold_follows():
    net = build(source("x", 1, 16, 64, 64), box_filter("x", "a"), box_filter("a", "b"), layer("Threshold", "b", "y"))
    for name in "ab":
        net.params[name][0].data[range(16), range(16)] = 1
    x = normal(1, 16, 64, 64)
    x[0, 0], x[0, 0, 20:30, 20:30] = 0, 1.3
    assert net.forward(x=x)["y"][0, 0].sum() == 14 * 14


def test_the_gradient_of_one_unit_is_zero_outside_its_receptive_field():
    net = build("force_backward: true\n", source("x", 1, 16, 64, 64), box_filter("x", "y"))
    net.params["y"][0].data[...], dy = normal(16, 16, 3, 3), np.zeros((1, 16, 64, 64))
    dy[0, 5, 21, 33] = 1
    net.forward()
    assert np.count_nonzero(net.backward(y=dy)["x"][0, 0]) == 9
    assert "convolve_tiles" in net.engine.describe().split("backward")[1]


def test_enable_winograd_takes_effect():
    build(text := source("x", 1, 16, 64, 64) + box_filter("x", "y")).save("net.caffemodel")
    net, plans = caffelite.dnn.readNetFromCaffe(text.encode(), "net.caffemodel"), []
    net.setInput(normal(1, 16, 64, 64))
    for enabled in (True, False, True):
        net.enableWinograd(enabled)
        net.forward()
        plans.append(net._runner.engine.describe())
    assert ["convolve_tiles" in plan for plan in plans] == [True, False, True]
