"""Layers in plain NumPy, for the models that random sequences of calls are compared with."""

import os

import numpy as np

SEEDS = range(int(os.environ.get("CAFFELITE_SEQUENCES", 40)))
AXES = (0, 2, 3)
EPS, DECAY = 0.25, 0.5  # of BatchNorm; a large eps keeps it from magnifying rounding errors


def apply(kind, xs, weights, count):
    """The tops, and a function from their diffs and the present weights to all the gradients."""
    x = xs[0]
    if kind == "Convolution":
        y = np.einsum("nchw,oc->nohw", x, weights[0][..., 0, 0]) + weights[1][:, None, None]
        return [y], lambda dy: [
            np.einsum("nohw,oc->nchw", dy, weights[0][..., 0, 0]),
            np.einsum("nohw,nchw->oc", dy, x)[..., None, None],
            dy.sum(AXES),
        ]
    if kind == "InnerProduct":
        rows = x.reshape(len(x), -1)
        y = rows @ weights[0].T + weights[1]
        return [y], lambda dy: [(dy @ weights[0]).reshape(x.shape), dy.T @ rows, dy.sum(0)]
    if kind == "Scale":
        y = x * weights[0][:, None, None] + weights[1][:, None, None]
        return [y], lambda dy: [dy * weights[0][:, None, None], (dy * x).sum(AXES), dy.sum(AXES)]
    sigmoid = (1 + np.tanh(x / 2)) / 2
    return {
        "Split": lambda: ([x] * count, lambda *dys: [sum(dys)]),
        "Eltwise": lambda: ([x + xs[1]], lambda dy: [dy, dy]),
        "Concat": lambda: ([np.concatenate(xs, 1)], lambda dy: np.split(dy, 2, 1)),
        "Flatten": lambda: ([x.reshape(len(x), -1)], lambda dy: [dy.reshape(x.shape)]),
        "Pooling": lambda: ([x.mean((2, 3), keepdims=True)], lambda dy: [dy / x[0, 0].size + 0 * x]),
        "EuclideanLoss": lambda: ([((x - xs[1]) ** 2).sum() / 2 / len(x)], lambda dy: [dy * (x - xs[1]) / len(x)]),
        "Dropout": lambda: ([x], lambda dy: [dy]),
        "ReLU": lambda: ([np.maximum(x, 0)], lambda dy: [dy * (x > 0)]),
        "Sigmoid": lambda: ([sigmoid], lambda dy: [dy * sigmoid * (1 - sigmoid)]),
        "Python": lambda: ([np.tanh(x)], lambda dy: [dy * (1 - np.tanh(x) ** 2)]),
    }[kind]()


def batch_norm(x, sums, uses_stored):
    """Like `apply`. Unless it uses the stored sums, it adds this batch to them."""
    if uses_stored:
        share = 1 / sums[2][0] if sums[2][0] else 0
        mean, variance = sums[0] * share, sums[1] * share
    else:
        mean, variance, count = x.mean(AXES), x.var(AXES), x[:, 0].size
        for total, new in zip(sums, (mean, variance * count / (count - 1), 1)):
            total[...] = DECAY * total + new
    deviation = np.sqrt(variance + EPS)[:, None, None]
    y = (x - mean[:, None, None]) / deviation

    def backward(dy):
        through_moments = dy.mean(AXES, keepdims=True) + y * (dy * y).mean(AXES, keepdims=True)
        return [(dy if uses_stored else dy - through_moments) / deviation]

    return [y], backward
