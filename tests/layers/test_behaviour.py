"""What the recordings do not show: features of BVLC master, ties, extremes, carried state and refusals."""

import json

import numpy as np
import pytest
from gradient_check import build, layer, spaced

import caffelite
from caffelite.errors import CaffeError
from caffelite.formats.blobs import write_blob

X = spaced(2, 3, 4, 5)


def output(kind, settings="", **inputs):
    return build(layer(kind, " ".join(inputs), "y", settings), **inputs).forward()["y"]


@pytest.mark.parametrize(
    ("kind", "settings", "formula"),
    [
        ("Swish", "swish_param { beta: 2 }", lambda x: x * np.exp(-np.logaddexp(0, -2 * x))),
        ("Clip", "clip_param { min: -1 max: 0.5 }", lambda x: np.clip(x, -1, 0.5)),
        ("Sigmoid", "", lambda x: np.exp(-np.logaddexp(0, -x))),
        ("TanH", "", np.tanh),
        ("BNLL", "", lambda x: np.logaddexp(0, x)),
        ("ELU", "", lambda x: np.maximum(x, 0) + np.expm1(np.minimum(x, 0))),
        ("Power", "power_param { power: 5 }", lambda x: x**5),
    ],
)
def test_pointwise_layers_stay_right_at_extremes(kind, settings, formula):
    x = np.array([-1e4, -100, -20, -1.5, -1e-3, 0, 1e-3, 0.7, 20, 100, 1e4])
    net = build(layer(kind, settings=settings), x=x)
    np.testing.assert_allclose(net.forward()["y"], formula(x), rtol=1e-5, atol=2e-7)
    assert np.isfinite(net.backward(y=np.ones(x.shape))["x"]).all()


def test_round_mode_floor_drops_the_window_that_hangs_over():
    y = output("Pooling", "pooling_param { kernel_size: 2 stride: 2 round_mode: FLOOR }", x=X)
    np.testing.assert_allclose(y, X[..., :4].reshape(2, 3, 2, 2, 2, 2).max((3, 5)), rtol=1e-6)


@pytest.mark.parametrize("top_k", [1, 3, 20])
@pytest.mark.parametrize("axis", [1, -1])
def test_argmax_ranks_the_later_of_equal_values_first(top_k, axis):
    x = np.random.default_rng(0).choice([-np.inf, -2, -1, -0.0, 0.0, 3], (2, 20, 21))
    order = np.flip(np.argsort(x, axis, kind="stable"), axis).take(range(top_k), axis)
    for values, want in (("false", order), ("true", np.take_along_axis(x, order, axis))):
        got = output("ArgMax", f"argmax_param {{ axis: {axis} top_k: {top_k} out_max_val: {values} }}", x=x)
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(("scores", "label", "accuracy"), [([1, 1, 0], 0, 0), ([1, 1, 0], 1, 1), ([np.nan] * 3, 2, 0)])
def test_accuracy_with_ties_and_nan(scores, label, accuracy):
    assert output("Accuracy", x=[scores], label=[label]) == accuracy


def test_infogain_with_an_identity_file_is_softmax_with_loss(tmp_path):
    write_blob(tmp_path / "gain.binaryproto", np.eye(4).reshape(1, 1, 4, 4))
    settings = f'infogain_loss_param {{ axis: 2 source: "{(tmp_path / "gain.binaryproto").as_posix()}" }}'
    inputs = {"x": X, "label": np.arange(30) % 4}
    want = output("SoftmaxWithLoss", "softmax_param { axis: 2 }", **inputs)
    np.testing.assert_allclose(output("InfogainLoss", settings, **inputs), want, rtol=1e-6)


def test_embed_adds_the_gradients_of_repeated_indices():
    rng = np.random.default_rng(0)
    indices, dy, want = rng.zipf(1.5, 300) % 9, rng.normal(size=(300, 5)), np.zeros((10, 5))
    net = build(layer("Embed", settings="embed_param { input_dim: 10 num_output: 5 }"), x=indices)
    net.forward()
    net.backward(y=dy)
    np.add.at(want, indices, dy)
    np.testing.assert_allclose(net.params["l"][0].diff, want, atol=1e-5)


def test_filter_may_keep_nothing():
    net = build(layer("Filter", "x keep", "kept") + layer("ReLU", "kept"), x=X, keep=[0, 0])
    assert net.forward()["y"].shape == (0, 3, 4, 5)
    np.testing.assert_allclose(net.forward(x=X, keep=[0, 1])["y"], np.maximum(X[1:], 0), rtol=1e-6)


def test_mvn_gives_four_axes():
    assert output("MVN", "mvn_param { across_channels: true }", x=spaced(2, 3)).shape == (2, 3, 1, 1)


def recurrent(kind, x, phase=caffelite.TEST):
    caffelite.set_random_seed(0)
    settings = 'recurrent_param { num_output: 4 weight_filler { type: "gaussian" } }'
    return build(layer(kind, "x cont", "y", settings), phase, x=x, cont=np.ones(x.shape[:2]))


@pytest.mark.parametrize("kind", ["LSTM", "RNN"])
def test_the_hidden_state_carries_across_passes_lengths_and_restarts(kind):
    x = spaced(5, 2, 3)
    whole, net = recurrent(kind, x).forward()["y"], recurrent(kind, x[:2])
    np.testing.assert_allclose(net.forward()["y"], whole[:2], atol=1e-6)
    net.backward()
    restarted = recurrent(kind, x[2:])
    restarted.layers[-1].set_state(json.loads(json.dumps(net.layers[-1].get_state())))
    net.blobs["x"].reshape(3, 2, 3)
    net.blobs["cont"].reshape(3, 2)
    for own in (net, restarted):
        np.testing.assert_allclose(own.forward(x=x[2:], cont=np.ones((3, 2)))["y"], whole[2:], atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "settings"), [("Threshold", ""), ("ArgMax", ""), ("Embed", "embed_param { input_dim: 2 num_output: 1 }")]
)
def test_force_backward_skips_layers_without_a_gradient(kind, settings):
    net = build(layer(kind, settings=settings), x=np.eye(2))
    assert not net.backward(y=np.ones_like(net.forward()["y"]))["x"].any()


@pytest.mark.parametrize("bad", [3, 255, -1, 1.7, np.nan])
@pytest.mark.parametrize(
    ("kind", "bottoms", "settings"),
    [
        *[
            (kind, "x label", "")
            for kind in ("Accuracy", "SoftmaxWithLoss", "HingeLoss", "MultinomialLogisticLoss", "BatchReindex")
        ],
        ("InfogainLoss", "x label x", ""),
        ("ContrastiveLoss", "x x label", ""),
        ("Embed", "label", "embed_param { input_dim: 3 num_output: 2 }"),
    ],
)
def test_bad_labels_and_indices_are_refused(kind, bottoms, settings, bad):
    net = build(layer(kind, bottoms, "y", settings), x=np.eye(3), label=[0, bad, 1])
    with pytest.raises(CaffeError, match=rf'layer "l": found the (label|index) {bad:g}; .* from 0 to [12]'):
        net.forward()


@pytest.mark.parametrize(
    ("kind", "bottoms", "tops", "settings", "message"),
    [
        ("Clip", "x", "y", "", "needs a clip_param"),
        ("Log", "x", "y", "log_param { base: 1 }", "base is 1"),
        ("Exp", "x", "y", "exp_param { base: 0 }", "base is 0"),
        ("Dropout", "x", "y", "dropout_param { dropout_ratio: 1 }", "dropout_ratio is 1"),
        ("Dropout", "x", "y", "dropout_param { dropout_ratio: 1.5 }", "dropout_ratio is 1.5"),
        ("PReLU", "v", "y", "", "at least 2 axes"),
        ("Flatten", "x", "y", "flatten_param { axis: 3 end_axis: 1 }", "comes after"),
        ("Reshape", "x", "y", "reshape_param { shape { dim: 7 dim: -1 } }", "do not fill"),
        ("Reshape", "x", "y", "reshape_param { shape { dim: -1 dim: -1 } }", "one dim of -1"),
        ("Reshape", "v", "y", "reshape_param { shape { dim: 0 dim: 0 } }", "no axis to copy"),
        ("Reshape", "v", "y", "reshape_param { axis: 2 }", "do not fit"),
        ("Slice", "x", "y z", "", "2 equal parts"),
        ("Slice", "x", "y z", "slice_param { slice_point: 4 }", "cannot be cut"),
        ("Slice", "x", "y z w", "slice_param { slice_point: 2 slice_point: 1 }", "must rise"),
        ("Crop", "x x", "y", "crop_param { offset: 1 }", "does not fit"),
        ("Crop", "x v", "y", "", "same number of axes"),
        ("Tile", "x", "y", "", "tiles above 0"),
        ("Tile", "x", "y", "tile_param { tiles: 2000000000 }", "too large"),
        ("Reduction", "v", "y", "reduction_param { axis: 1 }", "axis is 1"),
        ("ArgMax", "x", "y", "argmax_param { axis: 1 top_k: 4 }", "top_k is 4"),
        ("Accuracy", "x v", "y", "", "need 40 labels"),
        ("EuclideanLoss", "x v", "y", "", "same samples and values"),
        ("HingeLoss", "x v", "y", "", "need 2 labels"),
        ("InfogainLoss", "x v", "y", "", "give the matrix"),
        ("Embed", "v", "y", "", "needs an input_dim"),
        ("BatchReindex", "x x", "y", "", "vector of indices"),
        ("Filter", "x v", "y", "", "one value for each sample"),
        ("SPP", "x", "y", "spp_param { pyramid_height: 4 }", "lower pyramid_height"),
        ("Pooling", "x", "y", "pooling_param { pool: STOCHASTIC kernel_size: 3 pad: 1 }", "takes no pad"),
        ("LSTM", "x v", "y", "recurrent_param { num_output: 2 }", "second bottom"),
        ("RNN", "x v", "y", "recurrent_param { num_output: 2 expose_hidden: true }", "3 or 4 bottoms"),
        ("LSTMUnit", "x x v", "y z", "", r"must be \(1, N, D\)"),
    ],
)
def test_settings_and_shapes_that_cannot_work_are_refused(kind, bottoms, tops, settings, message):
    with pytest.raises(CaffeError, match=f'net.prototxt:2: layer "l": .*{message}'):
        build(layer(kind, bottoms, tops, settings), x=X, v=np.zeros(3))


@pytest.mark.parametrize("ignored", [255, -1])
@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [("SoftmaxWithLoss", "loss_param", np.log(1 + 2 / np.e)), ("Accuracy", "accuracy_param", 1)],
)
def test_an_ignored_label_may_lie_outside_the_classes(kind, settings, expected, ignored):
    text = layer(kind, "x label", "y", f"{settings} {{ ignore_label: {ignored} }}")
    assert build(text, x=np.eye(3), label=[0, ignored, 2]).forward()["y"] == pytest.approx(expected)
