"""The features as users call them. The first argument names the module to call: caffelite's, or a peer's."""

import os
import subprocess
import sys
import tempfile
from importlib import import_module

import numpy as np
from worker import seconds_of, timed

PREFETCHED = 4  # batches


def _fill(net):
    rng = np.random.default_rng(0)
    for name in net.inputs:
        blob = net.blobs[name]
        blob.data[...] = rng.integers(0, 10, blob.data.shape) if name == "label" else rng.normal(size=blob.data.shape)
    return net


def _net(module, net_file, *weights):
    caffe = import_module(module)
    return caffe.Net(net_file, *weights, caffe.TEST)


def build(module, net_file, *weights):
    import_module(module)
    return timed(lambda: _net(module, net_file, *weights))


def save(module, net_file, weights):
    net = _net(module, net_file, weights)

    def job():
        with tempfile.TemporaryDirectory() as folder:
            return [seconds_of(lambda: net.save(os.path.join(folder, "saved.caffemodel")))]

    return job


def read_batches(module, net_file, batches, samples_in_memory=0):
    caffe = import_module(module)
    net = caffe.Net(net_file, caffe.TRAIN)
    if samples_in_memory:
        shape = (samples_in_memory, *net.blobs["data"].data.shape[1:])
        net.set_input_arrays(np.ones(shape, np.float32), np.ones(samples_in_memory, np.float32))
    for _ in range(PREFETCHED):  # what was read while the net was built would count as free
        net.forward()
    return timed(lambda: [net.forward() for _ in range(batches)])


def step(module, solver_file, steps):
    solver = import_module(module).get_solver(solver_file)
    for net in (solver.net, *solver.test_nets):
        _fill(net)
    solver.step(1)
    return timed(lambda: solver.step(steps))


def read_blobs(module, net_file):
    net = _fill(_net(module, net_file))

    def work():
        net.forward()
        return [blob.data.item(0) for blob in net.blobs.values()]

    return timed(work)


def forward_backward(module, net_file):
    net = _fill(_net(module, net_file))
    return timed(lambda: (net.forward(), net.backward()))


def transformer(module, side):
    tool = import_module(module).io.Transformer({"data": (1, 3, 227, 227)})
    tool.set_transpose("data", (2, 0, 1))
    tool.set_channel_swap("data", (2, 1, 0))
    tool.set_raw_scale("data", 255)
    tool.set_mean("data", np.array([104.0, 117.0, 123.0]))
    image = np.random.default_rng(0).random((side, side, 3), np.float32)
    return timed(lambda: tool.preprocess("data", image))


def dnn_load(module, net_file, weights):
    dnn = import_module(module).dnn
    return timed(lambda: dnn.readNetFromCaffe(net_file, weights))


def dnn_forward(module, net_file, weights, shape):
    net = import_module(module).dnn.readNetFromCaffe(net_file, weights)
    batch = np.random.default_rng(0).random(shape, np.float32)
    return timed(lambda: (net.setInput(batch), net.forward()))


def command(words, cold=False):
    """Run it in an empty folder. If `cold`, caffelite finds no compiled kernel."""

    def job():
        with tempfile.TemporaryDirectory() as folder:
            variables = {**os.environ, **({"CAFFELITE_CACHE": os.path.join(folder, "cache")} if cold else {})}
            return [seconds_of(lambda: _run(words, folder, variables))]

    return job


def _run(words, folder, variables):
    if status := subprocess.run(words, cwd=folder, env=variables, stdout=subprocess.DEVNULL).returncode:
        sys.exit(status)
