"""A net that was given no weights never predicts from its fillers."""

from pathlib import Path

import numpy as np
import pytest
from net_support import dense, layer, source

from caffelite import CaffeError, dnn

TEXT = source("x", 1, 3) + dense("x", "h", 2) + layer("InnerProduct", "h", "y", "inner_product_param { num_output: 2 }")


def read(*weights):
    Path("deploy.prototxt").write_text(TEXT)
    net = dnn.readNetFromCaffe("deploy.prototxt", *weights)
    net.setInput(np.ones((1, 3), "f"))
    return net


@pytest.mark.parametrize("weights", [(), (None,), ("",), (b"",), (np.zeros(0, "u1"),)])
def test_forward_is_refused_each_time(weights):
    net = read(*weights)
    for _ in range(2):
        with pytest.raises(CaffeError, match=r'"h" has no weights, since no weights file was given\. Load or assign'):
            net.forward()


def test_an_empty_file_is_refused():
    Path("w.caffemodel").touch()
    with pytest.raises(CaffeError, match=r"w\.caffemodel.* empty"):
        read("w.caffemodel")


@pytest.mark.parametrize("value", [0, 2])
def test_assigned_weights_count_even_if_they_equal_the_filler(value):
    net = read()
    net.getLayer("h").blobs = [np.ones((2, 3))]
    assert (net.forward("h") == 3).all()
    with pytest.raises(CaffeError, match='"y" has no weights'):
        net.forward()
    net.getLayer("y").blobs = [np.full((2, 2), value)]
    assert (net.forward() == 6 * value).all()
