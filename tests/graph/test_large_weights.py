"""Large blobs keep the memory that their values were read into."""

import tracemalloc

import numpy as np

from caffelite import TEST, Net
from caffelite.proto.caffe_pb2 import NetParameter

INPUT = {"name": "x", "type": "Input", "top": ["x"], "input_param": {"shape": [{"dim": [1, 1000]}]}}
DENSE = {
    "name": "fc",
    "type": "InnerProduct",
    "bottom": ["x"],
    "top": ["y"],
    "inner_product_param": {"num_output": 500},
}
MODEL = NetParameter(layer=[INPUT, DENSE])


def saved(path, value):
    net = Net(MODEL, TEST)
    net.params["fc"][0].data[...] = value
    net.save(path)
    return path


def test_loading_makes_one_copy(tmp_path):
    path = saved(tmp_path / "w", 1)
    tracemalloc.start()
    net = Net(MODEL, TEST, weights=path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * path.stat().st_size
    assert not net.params["fc"][0].values.held


def test_views_and_passes_follow_a_second_load(tmp_path):
    net, x = Net(MODEL, TEST, weights=saved(tmp_path / "a", 1)), np.ones((1, 1000))
    view = net.params["fc"][0].data
    assert (net.forward(x=x)["y"] == 1000).all()
    net.copy_from(saved(tmp_path / "b", 2))
    assert (view == 2).all()
    view += 1
    assert (net.forward(x=x)["y"] == 3000).all()
