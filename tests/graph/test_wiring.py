import sys
from pathlib import Path

import numpy as np
import pytest
from net_support import assert_close, build, dense, layer, noise, source

import caffe
from caffe import CaffeError

FRAGMENT = Path(__file__).parents[1] / "files" / "fc6-fragment.prototxt"
X = source("x", 2, 4)


def test_a_fragment_names_its_missing_input():
    with pytest.raises(CaffeError, match=r'fragment.prototxt:1: layer "fc6" reads "pool5".*inputs=\{"pool5"'):
        caffe.Net(FRAGMENT, caffe.TEST)


def test_a_fragment_runs_in_both_phases():
    train, test = (caffe.Net(FRAGMENT, phase, inputs={"pool5": (10, 2, 6, 6)}) for phase in (caffe.TRAIN, caffe.TEST))
    test.share_with(train)
    x = noise([10, 2, 6, 6])
    thin, full = (net.forward(["fc6"], pool5=x)["fc6"] for net in (train, test))
    weights, bias = (blob.data for blob in test.params["fc6"])
    assert_close(full, np.maximum(x.reshape(10, -1) @ weights.T + bias, 0))
    assert_close(thin[thin > 0], 2 * full[thin > 0])
    assert (thin > 0).sum() / (full > 0).sum() == pytest.approx(0.5, abs=0.02)
    assert train.blobs["fc7"].shape == (10, 4096)


@pytest.mark.parametrize(
    ("rule", "included"),
    [
        ("include { phase: TRAIN }", False),
        ("include { phase: TRAIN } include { min_level: 2 }", True),
        ("include { max_level: 1 }", False),
        ('include { stage: "a" stage: "own" }', True),
        ('include { stage: "a" stage: "b" }', False),
        ('include { not_stage: "a" }', False),
        ("exclude { phase: TEST }", False),
        ('exclude { phase: TEST stage: "b" }', True),
    ],
)
def test_state_rules(rule, included):
    net = build('state { stage: "own" }', X, layer("ReLU", "x", "y", rule), level=2, stages=["a"])
    assert ("y" in net.blobs) == included


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (layer("Relu", "x", "y"), 'Did you mean "ReLU"'),
        (layer("ReLU", "X", "y"), 'Did you mean "x"'),
        (layer("ReLU", "x x", "y"), "takes 1 bottom, not 2"),
        (layer("ReLU", "x", "y") + layer("ReLU", "x", "y"), 'writes "y" too'),
        (layer("ReLU", "x", "y", "include {} exclude {}"), "not both"),
        (layer("ReLU", "x", "y", "loss_weight: [1, 2]"), "loss_weight is given 2 times"),
        (layer("ReLU", "x", "y", "propagate_down: [true, true]"), "propagate_down is given 2 times"),
        (layer("ReLU", "x", "y", "param {}"), "1 param blocks for 0 blobs"),
        (layer("PriorBox", "x x", "y", "prior_box_param { min_size: 1 aspect_ratio: inf }"), "aspect_ratio is inf"),
        (layer("Dropout", "x", "y", "dropout_param { dropout_ratio: 1 }"), "dropout_ratio is 1"),
        (dense("x", "a", 3, 'param { name: "w" }') + dense("a", "y", 3, 'param { name: "w" }'), "has the shape"),
    ],
)
def test_errors_name_the_line_and_layer(text, message):
    with pytest.raises(CaffeError, match=rf'net.prototxt:\d: layer "y".*{message}'):
        build(X, text)


def test_shared_parameters_add_their_gradients():
    shared = 'param { name: "w" } loss_weight: 1'
    net, x = build(X, dense("x", "a", 3, shared), dense("x", "b", 3, shared), phase=caffe.TRAIN), noise([2, 4])
    net.forward(x=x)
    net.backward()
    assert np.shares_memory(net.params["a"][0].data, net.params["b"][0].data)
    assert_close(net.params["a"][0].diff, np.tile(2 * x.sum(0), (3, 1)))


def test_a_loss_without_a_top_counts_but_is_no_output():
    net = build(X, source("label", 2), layer("SoftmaxWithLoss", "x label", "", name="loss"))
    assert net._forward(0, 2) == pytest.approx(np.log(4))
    assert net.outputs == [] and net.blob_loss_weights["(automatic)"] == 1 and "(automatic)" in net.blobs


def test_no_gradient_that_nothing_needs():
    frozen = "param { lr_mult: 0 } param { lr_mult: 0 }"
    net = build(X, dense("x", "a", 3, frozen), dense("a", "b", 3, "loss_weight: 1"), dense("a", "aside", 3))
    net.forward(x=noise([2, 4]))
    net.backward()
    assert [name for name, blobs in net.params.items() if blobs[0].diff.any()] == ["b"]
    assert not net.blobs["a"].diff.any()


def test_work_grows_linearly_with_depth():
    def calls(depth):
        text, count = [dense(f"b{i}", f"b{i + 1}", 4) for i in range(depth)], 0

        def tick(*_):
            nonlocal count
            count += 1

        sys.setprofile(tick)
        try:
            build(source("b0", 2, 4), *text).forward()
        finally:
            sys.setprofile(None)
        return count

    calls(2)
    assert calls(160) < 4.2 * calls(40)
