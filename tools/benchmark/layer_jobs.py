"""One layer's own forward and backward time within a net, which is what `caffe time` reports for it."""

import importlib

import numpy as np
from worker import seconds_of

NAME = "timed"


def _prepared(net, inputs):
    """Fill the inputs and the layer's top diffs, and return the layer's index."""
    rng = np.random.default_rng(0)
    for name, (low, high, whole) in inputs.items():
        blob = net.params[name][0] if name in net.params else net.blobs[name]
        blob.data[...] = (rng.integers if whole else rng.uniform)(low, high, blob.data.shape)
    net.forward()
    for name in net.top_names[NAME]:
        net.blobs[name].diff[...] = rng.uniform(0.5, 1, net.blobs[name].diff.shape)
    return list(net._layer_names).index(NAME)


def caffe(net_file, inputs, has_backward):
    module = importlib.import_module("caffe")
    net = module.Net(net_file, module.TRAIN)
    index = _prepared(net, inputs)
    passes = [net._forward, net._backward][: 1 + has_backward]
    return lambda: [seconds_of(lambda run=run: run(index, index)) for run in passes]


def caffelite(net_file, inputs, has_backward):
    """The profile leaves out copying between the blobs and the net's own memory, which layers inside a net never do."""
    from caffelite import TRAIN, Net

    net = Net(net_file, TRAIN, observable=False)
    index, last = _prepared(net, inputs), len(net.layers) - 1
    passes = [lambda: net._forward(0, last), lambda: net._backward(last, 0)][: 1 + has_backward]

    def job():
        return [sum(each.seconds for each in net.engine.profile(run) if index in each.layers) for run in passes]

    job()
    return job
