import sys

import numpy as np
import pytest
from net_support import build, python, source

import caffe
from caffe import CaffeError

USERS_MODULE = """
import caffe

class Gain(caffe.Layer):
    learns = is_loss = top_count = "the user's own"

    def __init__(self, message):
        self.name, self.message = 1, None

    def get_state(self, required):
        raise AssertionError

    def setup(self, bottom, top):
        self.blobs.add_blob(1)
        self.blobs[0].data[...] = float(self.param_str)

    def forward(self, bottom, top):
        positive = bottom[0].data[bottom[0].data > 0]
        top[0].reshape(len(positive))
        top[0].data[...] = positive * self.blobs[0].data

    def backward(self, top, propagate_down, bottom):
        self.blobs[0].diff[...] += top[0].diff @ bottom[0].data[bottom[0].data > 0]

class Broken(caffe.Layer):
    def forward(self, bottom, top):
        raise KeyError("mine")

class Plain:
    pass
"""


@pytest.fixture
def make(tmp_path, monkeypatch):
    (tmp_path / "users_layers.py").write_text(USERS_MODULE)
    (tmp_path / "needs_more.py").write_text("import a_package_that_is_missing")
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda name, module="users_layers", phase=caffe.TEST: build(
        source("x", 3), python(name, "x", "y", "loss_weight: 1", module=module, param="2"), phase=phase
    )
    sys.modules.pop("users_layers", None)


@pytest.mark.parametrize(("phase", "name"), [(caffe.TRAIN, "TRAIN"), (caffe.TEST, "TEST")])
def test_the_net_shows_the_users_own_object(make, phase, name):
    own = make("Gain", phase=phase).layers[1]
    assert type(own) is sys.modules["users_layers"].Gain and own.type == "Python" and own.name == 1
    assert own.param_str == own.param_str_ == "2"
    assert own.phase == phase and str(own.phase) == name


def test_parameters_and_tops_that_change_shape(make):
    net = make("Gain")
    assert net.forward(x=[1, -1, -1])["y"].tolist() == [2]
    assert net.forward(x=[1, -1, 3])["y"].tolist() == [2, 6]
    net.backward()
    assert np.array_equal(net.params["y"][0].diff, [4])


def test_the_users_exception_keeps_its_traceback(make):
    with pytest.raises(KeyError, match="mine") as caught:
        make("Broken").forward()
    assert caught.traceback[-1].path.name == "users_layers.py"
    with pytest.raises(ModuleNotFoundError, match="a_package_that_is_missing"):
        make("Any", "needs_more")


@pytest.mark.parametrize(
    ("name", "module", "message"),
    [
        ("Gain", "nowhere.layers", "not found.*PYTHONPATH"),
        ("Gian", "users_layers", 'Did you mean "Gain"'),
        ("Plain", "users_layers", "subclass of caffe.Layer"),
        ("Gain", ".relative", "needs a module"),
    ],
)
def test_import_errors(make, name, module, message):
    with pytest.raises(CaffeError, match=f'layer "y".*{message}'):
        make(name, module)
