import numpy as np
import pytest
from net_support import build, dense, layer, source

import caffe
from caffe import CaffeError

X = source("x", 2, 4)


@pytest.fixture
def weights(tmp_path):
    build(X, dense("x", "fc1", 4), dense("fc1", "fc2", 3)).save(tmp_path / "w.caffemodel")
    return tmp_path / "w.caffemodel"


@pytest.mark.parametrize("save", ["save", "save_hdf5"])
def test_round_trip_with_slashes_and_shared_parameters(tmp_path, save):
    layers = X, dense("x", "a/b", 4, 'param { name: "w" }'), dense("a/b", "c", 4, 'param { name: "w" }')
    first, second = build(*layers), build(*layers)
    getattr(first, save)(tmp_path / "w")
    second.copy_from(tmp_path / "w")
    assert np.array_equal(*(net.forward(x=np.ones((2, 4)))["c"] for net in (first, second)))


def test_layers_of_one_name_are_matched_in_order(tmp_path):
    layers = X, dense("x", "a", 4, name="fc"), dense("a", "b", 4, name="fc")
    first = build(*layers)
    first.save(tmp_path / "w")
    second = build(*layers, weights=tmp_path / "w")
    for index in (1, 2):
        assert np.array_equal(first.layers[index].blobs[0].data, second.layers[index].blobs[0].data)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"<!DOCTYPE html><html></html>", "HTML|web page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "LFS"),
        (X.encode(), "prototxt"),
        (None, "cut short|truncated"),
    ],
)
def test_files_that_are_not_weights(weights, content, message):
    weights.write_bytes(weights.read_bytes()[:-9] if content is None else content)
    with pytest.raises(CaffeError, match=rf"w\.caffemodel.*({message})"):
        build(X, dense("x", "fc1", 4), weights=weights)


def test_weights_for_another_net(weights):
    with pytest.raises(CaffeError, match="none of this net's layers"):
        build(X, dense("x", "other", 4), weights=weights)


def test_a_misfit_changes_nothing(weights):
    net = build(X, dense("x", "fc1", 4), dense("fc1", "fc2", 9))
    before = net.params["fc1"][0].data.copy()
    with pytest.raises(CaffeError, match=r'"fc2".*\(9, 4\).*\(3, 4\).*rename'):
        net.copy_from(weights)
    assert np.array_equal(net.params["fc1"][0].data, before)


def test_training_lists_the_layers_left_out(weights, capsys):
    build(X, dense("x", "fc1", 4), dense("fc1", "fc2_new", 3), phase=caffe.TRAIN, weights=weights).forward()
    assert f'"fc2_new" has no weights in {weights}. Did you mean "fc2"?' in capsys.readouterr().err


def test_a_net_with_a_loss_may_try_its_new_classifier(weights, capsys):
    layers = X, source("label", 2), dense("x", "fc1", 4), dense("fc1", "fc2_new", 3)
    net = build(*layers, layer("SoftmaxWithLoss", "fc2_new label", "loss"), weights=weights)
    assert net.forward()["loss"] > 0
    assert '"fc2_new" has no weights' in capsys.readouterr().err


def test_inference_refuses_weights_that_were_never_set(weights):
    net = build(X, dense("x", "fc1", 4), dense("fc1", "new", 3), weights=weights)
    net.forward(end="fc1")
    assert net.params["new"][0].data.shape == (3, 4)  # a look is no assignment
    for _ in range(2):
        with pytest.raises(CaffeError, match='"new" has no weights'):
            net.forward()
    net.params["new"][0].data[...] = 0
    assert np.array_equal(net.forward()["new"][0], net.params["new"][1].data)


def test_a_constant_filler_counts_as_assigned(weights):
    constant = "inner_product_param { num_output: 1 weight_filler { value: 2 } }"
    net = build(X, dense("x", "fc1", 4), layer("InnerProduct", "fc1", "sum", constant), weights=weights)
    assert net.forward()["sum"][0, 0] == pytest.approx(2 * net.blobs["fc1"].data[0].sum(), abs=1e-5)


def test_paths_may_be_bytes(tmp_path, monkeypatch):
    """Scripts from Python 2 encode their paths, since pycaffe took no unicode there."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net").write_text(X + dense("x", "y", 3))
    (tmp_path / "solver").write_text('net: "net" base_lr: 0.1 lr_policy: "fixed" solver_mode: CPU')
    solver = caffe.get_solver(b"solver")
    solver.net.params["y"][0].data[...] = 7
    solver.net.save(b"w")
    assert (caffe.Net(b"net", b"w", caffe.TEST).params["y"][0].data == 7).all()
    solver.snapshot()
    resumed = caffe.get_solver(b"solver")
    resumed.restore(b"solver_iter_0.solverstate")
    assert (resumed.net.params["y"][0].data == 7).all()
