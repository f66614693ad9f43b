"""Normalisations whose meaning shows only in the rest of the net, or in the stored blobs."""

import numpy as np
import pytest
from net_support import assert_close, build, layer, noise, source

import caffelite
from caffelite.errors import CaffeError
from caffelite.formats.blobs import array_to_blob
from caffelite.proto.caffe_pb2 import NetParameter

X, INPUT = noise((2, 3, 4, 5)), source("x", 2, 3, 4, 5)
MEAN, VARIANCE, SCALE, BIAS = np.abs(noise((4, 3), seed=1))
SCALING = layer("Scale", "y", "y", "scale_param { bias_term: true }", name="scale")


@pytest.mark.parametrize(
    ("text", "blobs"),
    [
        (layer("BatchNorm", "x", "y") + SCALING, [2 * MEAN, 2 * VARIANCE, [2], SCALE, BIAS]),
        (
            layer("BatchNorm", "x", "y", "batch_norm_param { use_weight_bias: true }"),
            [2 * MEAN, 2 * VARIANCE, [2], SCALE, BIAS],
        ),
        (
            layer("BatchNorm", "x", "y", "batch_norm_param { scale_filler {} }"),
            [np.reshape(each, (1, -1, 1, 1)) for each in (SCALE, BIAS, MEAN, VARIANCE, 7)],
        ),
        (layer("BN", "x", "y"), [each[None] for each in (SCALE, BIAS, MEAN, VARIANCE)]),
    ],
    ids=["Intel merged", "Intel", "DIGITS", "TSN"],
)
def test_stored_blobs_find_their_places(text, blobs, tmp_path):
    model = NetParameter()
    model.layer.add(name="y", blobs=[array_to_blob(np.asarray(each, np.float32)) for each in blobs])
    (tmp_path / "w.caffemodel").write_bytes(model.SerializeToString())
    y = build(INPUT, text, weights="w.caffemodel").forward(x=X)["y"]
    assert_close(y.transpose(0, 2, 3, 1), (X.transpose(0, 2, 3, 1) - MEAN) / np.sqrt(VARIANCE + 1e-5) * SCALE + BIAS)


def test_two_stored_blobs_make_a_bare_bn_segnets():
    segnets = build(INPUT, layer("BN", "x", "y", "bn_param { scale_filler { value: 2 } shift_filler { value: 1 } }"))
    segnets.save("w.caffemodel")
    bare = INPUT, layer("BN", "x", "y")
    assert_close(build(*bare, weights="w.caffemodel").forward(x=X)["y"], segnets.forward(x=X)["y"])
    with pytest.raises(CaffeError, match='fork="segnet"'):
        build(*bare).copy_from("w.caffemodel")


@pytest.mark.parametrize("kind", [caffelite.Classifier, caffelite.Detector])
def test_image_nets_take_a_fork_and_a_precision(kind, tmp_path):
    (tmp_path / "net").write_text(INPUT + layer("Normalize", "x", "y"))
    build(INPUT, layer("Normalize", "x", "y")).save("w.caffemodel")
    net = kind("net", "w.caffemodel", fork="amsoftmax", precision="bf16")
    assert not net.params and net.precision == "bf16"


def test_intels_filler_starts_the_scale_that_follows():
    net = build(INPUT, layer("BatchNorm", "x", "y", "batch_norm_param { filler { value: 0.5 } }"), SCALING)
    assert len(net.params["y"]) == 3 and net.params["scale"][0].data.tolist() == [0.5] * 3


def test_a_bare_normalize_is_ssds_unless_the_net_is_amsoftmaxs():
    bare, other = layer("Normalize", "x", "y"), layer("Normalize", "y", "z", "normalize_param {}")
    assert "y" in build(INPUT, bare).params
    assert not build(INPUT, bare, other).params and not build(INPUT, bare, fork="amsoftmax").params
