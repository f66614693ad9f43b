"""pycaffe's Net and Blob, and what a script may observe through them."""

import gc
import tracemalloc

import numpy as np
import pytest
from net_support import assert_close, build, conv, dense, layer, noise, python, source

import caffe
from caffe import CaffeError

MLP = [source("x", 2, 4), dense("x", "a", 5), layer("ReLU", "a", "a", name="relu"), dense("a", "b", 3)]
FORCED = ["force_backward: true\n", *MLP]


def mlp(net, x):
    (w, b), (v, c) = ([blob.data.copy() for blob in net.params[name]] for name in "ab")
    return np.maximum(x @ w.T + b, 0) @ v.T + c


def test_constructor_forms(tmp_path):
    model, weights = tmp_path / "net.prototxt", tmp_path / "net.caffemodel"
    model.write_text("".join(MLP))
    first = caffe.Net(model, caffe.TEST)
    first.save(weights)
    for net in (
        caffe.Net(str(model), str(weights), caffe.TEST),
        caffe.Net(model, caffe.TRAIN, weights=weights),
        caffe.Net(network_file=model, phase=1, level=0, stages=None, weights=weights),
    ):
        assert np.array_equal(net.params["a"][0].data, first.params["a"][0].data)
    for settings in ({}, {"phase": 2}, {"phase": 1, "level": "high"}, {"phase": 1, "stages": [1]}):
        with pytest.raises(CaffeError, match=r"phase|level"):
            caffe.Net(model, **settings)


def test_names_and_indices():
    net = build(*MLP, dense("a", "c", 3, "loss_weight: 2"))
    split = "a_relu_0_split"
    assert net._layer_names == list(net.layer_dict) == ["x", "a", "relu", split, "b", "c"]
    assert net._blob_names == ["x", "a", f"{split}_0", f"{split}_1", "b", "c"]
    assert (net.inputs, net.outputs, net._inputs, net._outputs) == (["x"], ["b", "c"], [0], [4, 5])
    assert (net.bottom_names["b"], net.top_names["relu"], net._top_ids(3)) == ([f"{split}_0"], ["a"], [2, 3])
    assert net._blob_loss_weights == [0, 0, 0, 0, 0, 2]
    assert list(net.params) == ["a", "b", "c"] and net.layers[1].type == "InnerProduct"
    assert net._forward(0, 5) == pytest.approx(2 * net.blobs["c"].data.sum())
    assert "x (2, 4) -> b, c" in repr(net)


def test_blob_shapes():
    blob = build(source("x", 2, 3)).blobs["x"]
    assert (list(blob.shape), blob.count, blob.num, blob.channels, blob.height, blob.width) == ([2, 3], 6, 2, 3, 1, 1)
    blob.data[...] = np.arange(6).reshape(2, 3)
    blob.reshape(*np.array([1, 2]))
    blob.reshape(3, *blob.shape[1:])
    assert blob.data.ravel().tolist() == list(range(6))
    blob.reshape(7)
    assert not blob.data.any()
    for shape in ([-1], [2.5], [2**16, 2**16], [1] * 33):
        with pytest.raises(CaffeError):
            blob.reshape(*shape)


def test_views_outlive_a_reshape_and_the_net():
    net = build(*MLP)
    view = net.forward(x=noise([2, 4]))["b"]
    expected = view.copy()
    net.blobs["x"].reshape(500, 4)
    assert net.forward()["b"].shape == (500, 3)
    del net
    gc.collect()
    assert np.array_equal(view, expected)


def test_dropped_blobs_show_the_pass_that_made_them():
    net, x = build(*FORCED), noise([2, 4])
    net.forward(x=x)
    net.blobs["x"].data[...] = 0
    weights, bias = (blob.data for blob in net.params["a"])
    hidden = np.maximum(x @ weights.T + bias, 0)
    weights[...] = 7
    assert_close(net.blobs["a"].data, hidden)
    net.backward(b=np.ones((2, 3)), end="b")
    assert_close(net.params["b"][0].diff, np.tile(hidden.sum(0), (3, 1)))


def test_an_early_view_of_packed_weights_stays_live():
    net, x = build(source("x", 1, 16, 8, 8), conv("x", "y", 16, 3)), noise([1, 16, 8, 8])
    filters, bias = net.params["y"][0].data[:8], net.params["y"][1].data.copy()
    before = net.forward(x=x)["y"].copy()
    filters[...] = 0
    before[0, :8] = bias[:8, None, None]
    assert_close(net.forward()["y"], before)


def test_a_parameter_reshaped_and_back_is_still_used():
    net, x = build(*MLP), noise([2, 4])
    net.forward(x=x)
    net.params["b"][0].reshape(100, 5)
    with pytest.raises(CaffeError, match='layer "b": a parameter was reshaped'):
        net.forward()
    net.params["b"][0].reshape(3, 5)
    net.params["b"][0].data[...] = noise([3, 5])
    assert_close(net.forward()["b"], mlp(net, x))


def test_looking_at_blobs_does_not_lose_a_reshaped_input():
    net = build(source("x", 8, 4), layer("Eltwise", "x x", "y"))
    net.blobs["x"].reshape(1, 4)
    net.blobs["x"].data[...] = 3
    assert [blob.data.shape[0] for blob in net.blobs.values()] == [1, 8, 8, 8]
    assert net.forward()["y"].tolist() == [[6] * 4]


def test_backward_reads_edits_since_forward():
    net = build(*FORCED)
    net.forward(x=noise([2, 4]))
    net.blobs["a"].data[...] = 2
    net.backward(b=np.ones((2, 3)))
    assert_close(net.params["b"][0].diff, np.full((3, 5), 4))


def test_partial_passes_keep_the_dropout_mask():
    dropout = layer("Dropout", "x", "thin", "dropout_param { sample_weights_test: true }")
    net = build(source("x", 4, 64), dropout, layer("ReLU", "thin", "r"), layer("ReLU", "r", "y"))
    first = net.forward(x=np.ones((4, 64)))["y"].copy()
    assert not np.array_equal(net.forward(end="thin")["thin"], first)
    assert np.array_equal(net.blobs["r"].data, first)


def test_a_python_layer_sees_its_own_top_under_an_in_place_layer():
    net = build(FORCED[0], source("x", 2, 4), python("Squash", "x", "y"), layer("Sigmoid", "y", "y", name="s"))
    x = noise([2, 4])
    y = net.forward(x=x)["y"].copy()
    assert_close(net.backward(y=np.ones((2, 4)))["x"], y * (1 - y) * (1 - np.tanh(x) ** 2))


def test_all_samples_in_batches():
    net, x, dy = build(*FORCED), noise([5, 4]), noise([5, 3], 1)
    assert_close(net.forward_all(x=x)["b"], mlp(net, x))
    values, diffs = net.forward_backward_all(blobs=["a"], x=x, b=dy)
    assert_close(diffs["x"], (dy @ net.params["b"][0].data * (values["a"] > 0)) @ net.params["a"][0].data)


def test_callbacks_run_around_each_layer():
    net, plain, calls, x = build(*FORCED), build(*FORCED), [], noise([2, 4])
    plain.share_with(net)
    for name in ("before_forward", "after_forward", "before_backward", "after_backward"):
        getattr(net, name)(lambda index, name=name: calls.append(f"{name[0]}{index}"))
    for each in (net, plain):
        each.forward(x=x)
        each.backward(b=np.ones((2, 3)))
    assert " ".join(calls) == "b0 a0 b1 a1 b2 a2 b3 a3 b3 a3 b2 a2 b1 a1 b0 a0"
    assert_close(net.blobs["x"].diff, plain.blobs["x"].diff)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda net: net.forward(y=0), "needs exactly"),
        (lambda net: net.forward(x=np.zeros((3, 4))), r"reshape\(\) first"),
        (lambda net: net.forward(x=[["a"] * 4] * 2), "takes numbers"),
        (lambda net: net.forward(x=[[1, 2], [3]]), "takes numbers"),
        (lambda net: net.forward(end="rel"), 'Did you mean "relu"'),
        (lambda net: net.forward(["z"]), 'no blob "z"'),
        (lambda net: net._forward(0, 4), "from 0 to 3"),
        (lambda net: net.set_input_arrays([], []), "MemoryData"),
        (lambda net: (net.blobs["x"].reshape(2, 5), net.forward()), 'layer "a"'),
        (lambda net: (net.forward(), net.blobs["b"].reshape(9), net.backward()), r"forward\(\) first"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(CaffeError, match=message):
        call(build(*FORCED))


def test_the_force_backward_hint_comes_once(capsys):
    net = build(*MLP)
    net.forward(x=noise([2, 4]))
    assert not any(net.backward(b=np.ones((2, 3)))["x"].any() for _ in range(2))
    assert capsys.readouterr().err.count("force_backward: true") == 1


@pytest.mark.parametrize("label", [3, 255, -1, 1.7, np.nan])
def test_bad_labels(label):
    net = build(*MLP, source("label", 2), layer("SoftmaxWithLoss", "b label", "loss"), phase=caffe.TRAIN)
    with pytest.raises(CaffeError, match=rf'layer "loss".*label {label}.*0 to 2'):
        net.forward(x=noise([2, 4]), label=[0, label])
    assert np.isfinite(net.forward(x=noise([2, 4]), label=[0, 2])["loss"])


def test_a_net_beyond_memory_is_refused(monkeypatch):
    monkeypatch.setattr("caffelite.support.host.memory_limit", lambda: 2**30)
    with pytest.raises(CaffeError, match=r'needs 1\.5 GiB.*layer "big"'):
        build(source("x", 1, 20000), dense("x", "big", 20000))
    net = build(source("x", 1, 1, 4, 4), conv("x", "wide", 512))
    net.blobs["x"].reshape(1, 1, 1024, 1024)
    with pytest.raises(CaffeError, match=r'GiB.*layer "wide"'):
        net.forward()


@pytest.fixture
def traced():
    build(*MLP)
    tracemalloc.start()
    yield lambda: (gc.collect(), tracemalloc.get_traced_memory()[0])[1]
    tracemalloc.stop()


def test_building_allocates_no_activations_or_weights(traced):
    net = build(source("x", 64, 3, 256, 256), conv("x", "a", 16), dense("a", "b", 50))
    assert traced() < 2**20 and net.blobs["a"].count == 2**26


def test_memory_does_not_grow_with_the_input_sizes_seen(traced, monkeypatch):
    monkeypatch.setattr("caffelite.execution.plan_cache.MOST_IDLE_BYTES", 1 << 23)  # so that 50 sizes fill the cache
    net, used = build(source("x", 1, 4), layer("ReLU", "x", "y")), []
    for size in range(1000, 850, -1):
        net.blobs["x"].reshape(size, 64)
        net.forward()
        used += [traced()] if size % 50 == 1 else []
    assert used[-1] < 1.05 * used[0]


def test_built_in_layers_reshape_their_tops():
    n = caffe.NetSpec()
    n.data = caffe.layers.Input(shape={"dim": [1, 2, 8, 8]})
    n.conv = caffe.layers.Convolution(n.data, num_output=3, kernel_size=3, bias_filler={"value": 2})
    n.pool = caffe.layers.Pooling(n.conv, kernel_size=2, stride=2)
    net = caffe.Net(n.to_proto(), caffe.TEST)
    net.forward()
    data, conv, pool = net.blobs.values()
    data.reshape(4, 2, 12, 6)
    net.layers[1].reshape(caffe.BlobVec([data]), caffe.BlobVec([conv]))
    assert (conv.data.shape, pool.data.shape) == ((4, 3, 10, 4), (1, 3, 3, 3))
    np.testing.assert_array_equal(net.forward()["pool"], np.full((4, 3, 5, 2), 2))
    with pytest.raises(caffe.CaffeError, match='layer "conv"'):
        net.layers[1].reshape([pool], [conv])
