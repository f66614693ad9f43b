"""Small nets from text, and Python layers for them."""

import numpy as np

import caffe
from caffelite.formats.prototxt import parse_net


def layer(kind, bottoms, tops, extra="", name=None):
    wires = [f'bottom: "{blob}"' for blob in bottoms.split()] + [f'top: "{blob}"' for blob in tops.split()]
    return f'layer {{ name: "{name or tops.split()[0]}" type: "{kind}" {" ".join(wires)} {extra} }}\n'


def source(name, *shape):
    return layer("Input", "", name, f"input_param {{ shape {{ dim: {list(shape)} }} }}")


FILLERS = 'weight_filler { type: "xavier" } bias_filler { type: "gaussian" std: 0.3 }'


def dense(bottom, top, outputs, extra="", name=None):
    return layer(
        "InnerProduct", bottom, top, f"inner_product_param {{ num_output: {outputs} {FILLERS} }} {extra}", name
    )


def conv(bottom, top, outputs, kernel=1, name=None):
    settings = f"convolution_param {{ num_output: {outputs} kernel_size: {kernel} {FILLERS} }}"
    return layer("Convolution", bottom, top, settings, name)


def python(class_name, bottoms, tops, extra="", name=None, module="net_support", param=""):
    settings = f'python_param {{ module: "{module}" layer: "{class_name}" param_str: "{param}" }} {extra}'
    return layer("Python", bottoms, tops, settings, name)


def build(*layers, phase=caffe.TEST, **settings):
    return caffe.Net(parse_net("".join(layers), "net.prototxt"), phase, **settings)


def noise(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(tuple(shape)).astype(np.float32)


def assert_close(actual, expected, message=""):
    assert np.shape(actual) == np.shape(expected), message
    scale = max(1, np.abs(expected).max(initial=0))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5 * scale, err_msg=message)


class Squash(caffe.Layer):
    """tanh, whose backward pass reads its top."""

    def forward(self, bottom, top):
        values = np.tanh(bottom[0].data)
        top[0].reshape(*values.shape)
        top[0].data[...] = values

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = top[0].diff * (1 - top[0].data ** 2)


class TwoClouds(caffe.Layer):
    """Points around -1 and around 1, and their labels."""

    def setup(self, bottom, top):
        self.size, self.random = int(self.param_str), np.random.default_rng(0)
        top[0].reshape(self.size, 4)
        top[1].reshape(self.size, 1)

    def forward(self, bottom, top):
        top[1].data[...] = self.random.integers(2, size=(self.size, 1))
        top[0].data[...] = 2 * top[1].data - 1 + 0.3 * self.random.standard_normal((self.size, 4))


class SquaredError(caffe.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(1)

    def forward(self, bottom, top):
        self.diff = bottom[0].data - bottom[1].data
        top[0].data[...] = np.sum(self.diff**2) / bottom[0].num / 2

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = self.diff / bottom[0].num
