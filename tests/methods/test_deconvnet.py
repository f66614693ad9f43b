"""The three projections against their definitions, in float64."""

import gc
import weakref

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import caffelite
from caffelite import CaffeError, NetSpec
from caffelite import layers as L

METHODS = ("deconvnet", "guided", "gradient")


def conv(bottom, outputs=4, kernel=3, **settings):
    fillers = {"weight_filler": {"type": "gaussian", "std": 0.4}, "bias_filler": {"type": "gaussian", "std": 0.3}}
    return L.Convolution(bottom, num_output=outputs, kernel_size=kernel, **fillers, **settings)


def started():
    spec = NetSpec()
    spec.data = L.Input(shape={"dim": [2, 3, 12, 12]})
    return spec


def run(spec, phase=caffelite.TEST, **options):
    message = spec.to_proto()
    message.force_backward = True
    caffelite.set_random_seed(3)
    net = caffelite.Net(message, phase, **options)
    feed(net, 0)
    return net


def feed(net, seed):
    net.blobs["data"].data[...] = np.random.default_rng(seed).standard_normal(net.blobs["data"].shape)
    net.forward()


def plain(*between):
    spec = started()
    spec.conv1 = conv(spec.data)
    spec.relu1 = top = L.ReLU(spec.conv1, in_place=True)
    for index, make in enumerate(between):
        spec[f"between{index}"] = top = make(top)
    spec.pool1 = L.Pooling(top, kernel_size=2, stride=2)
    spec.conv2 = conv(spec.pool1)
    return spec


def one_activation(values, channel, position=None):
    kept = np.zeros(values.shape)
    for image, plane in enumerate(values[:, channel]):
        place = position or np.unravel_index(plane.argmax(), plane.shape)
        kept[image, channel][place] = plane[place]
    return kept


def transposed(net, layer, dy):
    weights = net.params[layer][0].data.astype(float)
    reach = weights.shape[2] - 1
    windows = sliding_window_view(np.pad(dy, [(0, 0)] * 2 + [(reach, reach)] * 2), weights.shape[2:], (2, 3))
    return np.einsum("nohwij,ocij->nchw", windows, weights[..., ::-1, ::-1])


def rectified(dy, y, method):
    return dy * (dy > 0 if method != "gradient" else 1) * (y > 0 if method != "deconvnet" else 1)


def definition(net, method, channel, position=None, factor=1):
    dy = transposed(net, "conv2", one_activation(net.blobs["conv2"].data, channel, position))
    pooled = net.blobs[net.bottom_names["pool1"][0]].data
    windows = pooled.reshape(2, 4, 5, 2, 5, 2).transpose(0, 1, 2, 4, 3, 5).reshape(2, 4, 5, 5, 4)
    switches = np.eye(4)[windows.argmax(-1)] * dy[..., None]
    dy = switches.reshape(2, 4, 5, 5, 2, 2).transpose(0, 1, 2, 4, 3, 5).reshape(pooled.shape)
    return transposed(net, "conv1", rectified(dy * factor, net.blobs["conv1"].data, method))


def assert_close(actual, expected):
    assert np.abs(expected).max() > 0
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("observable", [True, False])
@pytest.mark.parametrize("position", [None, (0, 2)])
def test_each_method_follows_its_definition_and_they_differ(position, observable):
    net = run(plain(), observable=observable)
    results = [caffelite.deconvnet(net, "conv2", 1, position, method) for method in METHODS]
    for method, result, other in zip(METHODS, results, results[1:] + results[:1]):
        assert_close(result, definition(net, method, 1, position))
        assert np.abs(result - other).max() > 0.01 * np.abs(result).max()


@pytest.mark.parametrize("phase", [caffelite.TRAIN, caffelite.TEST])
def test_lrn_and_dropout_pass_the_reconstruction_through(phase):
    net = run(plain(lambda x: L.LRN(x, local_size=3), L.Dropout), phase)
    for seed in (1, 2):
        feed(net, seed)
        assert_close(caffelite.deconvnet(net, "conv2", 2), definition(net, "deconvnet", 2))


def test_batch_statistics_count_as_constants():
    net = run(plain(L.BatchNorm), caffelite.TRAIN)
    factor = 1 / np.sqrt(net.blobs["conv1"].data.var((0, 2, 3), keepdims=True) + 1e-5)
    assert_close(caffelite.deconvnet(net, "conv2", 0), definition(net, "deconvnet", 0, factor=factor))


def test_the_gradient_is_that_of_the_training_pass_and_the_net_is_left_alone():
    def in_place(kind):
        return lambda x: kind(x, in_place=True)

    net, untouched = (run(plain(*map(in_place, (L.BatchNorm, L.PReLU, L.Dropout))), caffelite.TRAIN) for _ in range(2))
    for _ in range(2):
        result = caffelite.deconvnet(net, "conv2", 3, method="gradient")
        for each in (net, untouched):
            expected = each.backward(conv2=one_activation(each.blobs["conv2"].data, 3))["data"].copy()
        assert_close(result, expected)
        caffelite.deconvnet(net, "conv2", 0)
        for ours, theirs in zip(*([*n.blobs.values(), *sum(n.params.values(), [])] for n in (net, untouched))):  # noqa: RUF017
            assert np.array_equal(ours.data, theirs.data) and np.array_equal(ours.diff, theirs.diff)
        net.forward(), untouched.forward()


@pytest.mark.parametrize("method", METHODS)
def test_branches_add_up(method):
    spec = started()
    spec.conv1 = conv(spec.data)
    spec.relu1 = L.ReLU(spec.conv1, in_place=True)
    spec.branch = conv(spec.relu1, kernel=1)
    spec.unrelated = conv(spec.relu1, kernel=1, loss_weight=1)
    spec.joined = L.Eltwise(spec.relu1, spec.branch)
    net = run(spec)
    dy = one_activation(net.blobs["joined"].data, 1)
    dy = rectified(dy + transposed(net, "branch", dy), net.blobs["conv1"].data, method)
    assert_close(caffelite.deconvnet(net, "joined", 1, method=method), transposed(net, "conv1", dy))


def test_a_data_layer_is_not_advanced_and_a_classifier_has_no_position():
    spec = NetSpec()
    spec.data, spec.label = L.DummyData(shape=[{"dim": [2, 6]}, {"dim": [2]}], data_filler={"type": "uniform"}, ntop=2)
    spec.scores = L.InnerProduct(spec.data, num_output=3, weight_filler={"type": "xavier"})
    spec.loss = L.SoftmaxWithLoss(spec.scores, L.Threshold(spec.label, threshold=0.5))
    net = run(spec, caffelite.TRAIN)
    expected = net.blobs["scores"].data[[0, 1], [2, 0], None] * net.params["scores"][0].data[[2, 0]]
    assert_close(caffelite.deconvnet(net, "scores", [2, 0]), expected)


def test_it_follows_new_weights_and_sizes_and_does_not_keep_the_net_alive():
    net = run(plain())
    caffelite.deconvnet(net, "conv2", 1)
    net.params["conv1"][0].data[...] *= -1
    net.forward()
    assert_close(caffelite.deconvnet(net, "conv2", 1), definition(net, "deconvnet", 1))
    net.blobs["data"].reshape(1, 3, 14, 16)
    feed(net, 4)
    assert caffelite.deconvnet(net, "conv2", 1).shape == (1, 3, 14, 16)
    assert_close(caffelite.deconvnet(net, "data", 1), one_activation(net.blobs["data"].data, 1))
    reference = weakref.ref(net)
    del net
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("conv3", 0), 'no blob "conv3"'),
        (("conv2", 4), "channel is 4"),
        (("conv2", 0.5), "channel is 0.5"),
        (("conv2", 0, (0, 3)), r"position is \[0, 3\].*\(3, 3\)"),
        (("conv2", 0, 1), "position is 1"),
        (("conv2", 0, None, "saliency"), "deconvnet, guided, gradient"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(CaffeError, match=message):
        caffelite.deconvnet(run(plain()), *arguments)
