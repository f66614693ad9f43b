"""A net cannot be copied, and says so. A blob can, and its copy has no tie to the net."""

import copy
import pickle

import numpy as np
import pytest
from net_support import assert_close, build, dense, layer, noise, source
from solver_cases import make_solver

import caffe
from caffelite import dnn

COPIERS = [copy.deepcopy, lambda original: pickle.loads(pickle.dumps(original))]
MAKERS = {
    "net": lambda: build(source("x", 2, 3), dense("x", "y", 2)),
    "solver": make_solver,
    "dnn": lambda: dnn.readNetFromCaffe((source("x", 2, 3) + dense("x", "y", 2)).encode()),
    "dnn not yet built": lambda: dnn.readNetFromCaffe((layer("Input", "", "x") + dense("x", "y", 2)).encode()),
}


@pytest.mark.parametrize("copier", COPIERS)
@pytest.mark.parametrize("kind", MAKERS)
def test_a_copy_of_a_net_is_refused(kind, copier):
    with pytest.raises(caffe.CaffeError, match="cannot be copied or pickled"):
        copier(MAKERS[kind]())


@pytest.mark.parametrize("copier", COPIERS)
def test_copied_blobs_are_independent(copier):
    net = build("force_backward: true ", source("x", 2, 3), layer("ReLU", "x", "h"), dense("h", "y", 2))
    x, dy = noise((2, 3)), noise((2, 2))
    net.forward(x=x)
    net.backward(y=dy)
    blobs, params = copier(net.blobs), copier(net.params)
    weights = net.params["y"][0].data.copy()
    params["y"][0].data[...] = 0
    assert_close(net.forward(x=-x)["y"], np.maximum(-x, 0) @ weights.T + net.params["y"][1].data)
    net.backward(y=-dy)
    assert_close(blobs["h"].data, np.maximum(x, 0))
    assert_close(blobs["h"].diff, dy @ weights)
    assert_close(params["y"][1].diff, dy.sum(0))
