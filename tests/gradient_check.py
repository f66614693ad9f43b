"""Builds a net around one layer, and checks its gradients against finite differences."""

import net_support
import numpy as np

import caffelite
from caffelite.formats.prototxt import parse_net

STEP = 2**-7
TOLERANCE = 2e-3  # of the gradient's largest magnitude, or of 1 where that is larger
MOST_PROBES = 24  # values tried in each array


def build(layers, phase=caffelite.TRAIN, **inputs):
    """A net of prototxt text under force_backward, whose inputs hold the given arrays."""
    shapes = {name: np.shape(values) for name, values in inputs.items()}
    net = caffelite.Net(parse_net(f"force_backward: true\n{layers}", "net.prototxt"), phase, inputs=shapes)
    for name, values in inputs.items():
        net.blobs[name].data[...] = values
    return net


def layer(kind, bottoms="x", tops="y", settings=""):
    """The text of a layer named "l". Blob names are separated by spaces."""
    return net_support.layer(kind, bottoms, tops, settings, name="l")


def spaced(*shape, seed=0):
    """Shuffled values that lie further from each other and from zero than a step, so that no step crosses a kink."""
    count = int(np.prod(shape))
    values = (np.random.default_rng(seed).permutation(count) - count // 2 + 0.5) * max(3 / max(count, 1), 2.5 * STEP)
    return values.reshape(shape)


def check_gradients(layers, inputs, constant=(), phase=caffelite.TRAIN, seed=0):
    """Check the gradient of a random weighting of the outputs, for the parameters and the inputs not in `constant`.

    Learned parameters get random values. Every pass starts from the same layer state, so random masks stay fixed.
    """
    rng, net = np.random.default_rng(seed), build(layers, phase, **inputs)
    blobs = {name: net.blobs[name] for name in inputs if name not in constant}
    for own in net.layers:
        for index, blob in enumerate(own.blobs if own.learns else ()):
            blob.data[...] = rng.uniform(-0.7, 0.7, blob.shape)
            blobs[f"{own.name}[{index}]"] = blob
    states = [own.get_state() for own in net.layers]

    def forward():
        for own, state in zip(net.layers, states):
            own.set_state(state)
        return net.forward()

    weights = {name: rng.uniform(0.5, 1, y.shape) * rng.choice([-1, 1], y.shape) for name, y in forward().items()}
    for name, weight in weights.items():
        net.blobs[name].diff[...] = weight
    net.backward()
    gradients = {name: blob.diff.copy() for name, blob in blobs.items()}
    assert gradients and weights

    def objective(blob, position, value):
        blob.data.flat[position] = value
        return sum(np.sum(weights[name] * y) for name, y in forward().items())

    for name, blob in blobs.items():
        for position in rng.permutation(blob.count)[:MOST_PROBES]:
            value, gradient = blob.data.flat[position], gradients[name]
            estimate = (objective(blob, position, value + STEP) - objective(blob, position, value - STEP)) / (2 * STEP)
            blob.data.flat[position] = value
            error = abs(gradient.flat[position] - estimate) / max(np.abs(gradient).max(), 1)
            assert error <= TOLERANCE, (
                f"{name} at {position}: {gradient.flat[position]}, but differences give {estimate}"
            )
