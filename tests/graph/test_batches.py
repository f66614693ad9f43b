import numpy as np
from net_support import build, layer, source


def test_pycaffes_batch_pads_the_last_one():
    net = build(source("x", 2, 1), layer("ReLU", "x", "y"))
    parts = net._batch({"x": np.array([[1], [2], [3]])})
    assert [part["x"].tolist() for part in parts] == [[[1], [2]], [[3], [0]]]
