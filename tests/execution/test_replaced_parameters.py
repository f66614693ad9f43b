"""A script may put other blobs in `net.params`, or have `share_with` put other values in them."""

from contextlib import suppress

import numpy as np
import pytest
from net_support import assert_close, build, dense, layer, noise, python, source

import caffe

X = noise((2, 3))


def three_layers(between=None, **options):
    between = between or layer("TanH", "a", "t")
    layers = dense("x", "a", 3), between, dense("t", "b", 3), dense("b", "c", 3)
    return build("force_backward: true ", source("x", 2, 3), *layers, **options)


def test_a_tie_beyond_a_python_layer_serves_the_next_two_passes():
    net = three_layers(python("Squash", "a", "t"))
    net.forward(x=X)
    net.params["c"][0] = net.params["b"][0]
    net.forward()
    net.backward(c=X)
    tied = net.params["b"][0].data
    assert_close(net.blobs["t"].diff, X @ tied @ tied)


def test_sharing_follows_a_tie_that_was_undone():
    net, other = three_layers(), three_layers()
    for blob in (net.params["b"][0], caffe.Blob(3, 3)):
        net.params["c"][0] = blob
        other.share_with(net)
        assert_close(other.forward(x=X)["c"], net.forward(x=X)["c"])
        assert_close(other.blobs["b"].data, net.blobs["b"].data)


@pytest.mark.parametrize("ties", [False, True])
def test_a_dropped_blob_is_not_derived_from_new_weights(ties):
    net = three_layers(observable=False)
    weights, bias = (blob.data.copy() for blob in net.params["a"])
    net.forward(x=X)
    net.params["a"][0] = net.params["b"][0] if ties else caffe.Blob(3, 3)
    with suppress(caffe.CaffeError):
        net.backward()
    assert_close(net.blobs["a"].data, X @ weights.T + bias)


def test_a_refused_backward_pass_is_refused_again():
    net = three_layers(observable=False)
    net.forward(x=X)
    net.params["a"][0].data[...] = np.eye(3)
    for _ in range(2):
        with pytest.raises(caffe.CaffeError, match="was not kept"):
            net.backward()
