import numpy as np
import pytest
from net_support import Squash, assert_close, build, dense, layer, noise, python, source

import caffe
from caffelite.methods.dropout.averaging import average_thinned


@pytest.mark.parametrize("top", ["a", "thin"])
def test_mean_and_spread_of_a_linear_head(top, monkeypatch):
    caffe.set_random_seed(0)
    dropout = layer("Dropout", "a", top, "dropout_param { dropout_ratio: 0.2 }", name="drop")
    net, x = build(source("x", 1, 30), python("Squash", "x", "a"), dropout, dense(top, "y", 3)), noise([2, 30])
    calls, forward = [], Squash.forward
    monkeypatch.setattr(Squash, "forward", lambda *arguments: calls.append(forward(*arguments)))
    mean, spread = average_thinned(net, 2000, x=x)["y"]
    assert len(calls) == 1
    weights, bias = (blob.data for blob in net.params["y"])
    expected = np.sqrt(np.tanh(x) ** 2 @ (weights**2).T * 0.2 / 0.8)
    assert (abs(mean - (np.tanh(x) @ weights.T + bias)) < 4 * expected / 2000**0.5).all()
    np.testing.assert_allclose(spread, expected, rtol=4 / 4000**0.5)
    assert_close(net.forward(x=x[:1])["y"], np.tanh(x[:1]) @ weights.T + bias)


def test_a_net_without_dropout():
    with pytest.raises(caffe.CaffeError, match="no Dropout"):
        average_thinned(build(source("x", 1)), 5)
