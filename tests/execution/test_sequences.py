"""Random nets under random sequences of calls, against a model that keeps every array and defers nothing."""

from collections import Counter

import numpy as np
import pytest
from net_support import assert_close, build, conv, dense, layer, python, source
from plain_layers import SEEDS, apply

import caffe


def random_layers(rng):
    """Every blob has 3 channels of 2 x 2 pixels, up to a head that flattens one of them."""
    layers, blobs = ["force_backward: true\n", source("x", 2, 3, 2, 2)], ["x"]
    for index in range(rng.integers(3, 9)):
        name, last, other = f"l{index}", blobs[-1], rng.choice(blobs)
        kind = rng.choice(["conv", "conv", "sum", "join", "ReLU", "Sigmoid", "Sigmoid", "Dropout", "Squash"])
        top = last if kind[0].isupper() and rng.random() < 0.6 else name
        if kind == "conv":
            layers.append(conv(other, name, 3))
        elif kind == "sum":
            layers.append(layer("Eltwise", f"{last} {other}", name))
        elif kind == "join":
            layers += [layer("Concat", f"{other} {last}", f"{name}_both"), conv(f"{name}_both", name, 3)]
        else:
            layers.append(python(kind, last, top, name=name) if kind == "Squash" else layer(kind, last, top, name=name))
        blobs += [top] * (top != last)
    return [*layers, layer("Flatten", blobs[-1], "flat"), dense("flat", "y", 2)]


class Driver:
    """Each `do_` method acts on the net and on the model. The model has no entry where a value is unspecified."""

    def __init__(self, seed):
        caffe.set_random_seed(seed)
        self.rng = np.random.default_rng(seed)
        self.text = random_layers(self.rng)
        self.net, self.held, self.closures = build(*self.text), [], {}
        self.names, self.bottoms, self.tops = self.net._layer_names, self.net.bottom_names, self.net.top_names
        self.weights = {name: [np.float64(b.data) for b in blobs] for name, blobs in self.net.params.items()}
        self.weight_diffs = {name: [0 * w for w in own] for name, own in self.weights.items()}
        self.data, self.diff = {}, {}
        self.fresh = 1  # the layers before this one ran in order, with no edit since
        self.do_reshape()

    def random(self, shape):
        return self.rng.standard_normal(tuple(shape)).astype(np.float32)

    def pick(self, items):
        return list(items)[self.rng.integers(len(items))]

    def do_reshape(self):
        self.net.blobs["x"].reshape(self.rng.integers(1, 4), 3, 2, 2)
        self.held = [view for view in self.held if view[0] == "weights"]
        self.data, self.diff, self.fresh = {"x": np.float64(self.random(self.net.blobs["x"].shape))}, {}, 1
        self.net.blobs["x"].data[...] = self.data["x"]
        if self.rng.random() < 0.3:
            self.net.reshape()

    def span(self):
        whole = self.rng.random() < 0.4
        return (1, len(self.names) - 1) if whole else sorted(self.rng.integers(1, len(self.names), 2))

    def do_forward(self):
        first, last = self.span()
        if not all(top in self.data for name in self.names[:first] for top in self.tops[name]):
            first = 1
        self.net.forward(start=self.names[first], end=self.names[last])
        writers = Counter(top for tops in self.tops.values() for top in tops)
        for index in range(first, last + 1):
            name, kind = self.names[index], self.net.layers[index].type
            bottoms = [self.data[bottom] for bottom in self.bottoms[name]]
            own = [x.copy() for x in bottoms]
            tops, self.closures[name] = apply(kind, own, self.weights.get(name), len(self.tops[name]))
            for top, y in zip(self.tops[name], tops):
                if kind in ("Split", "Flatten") and writers[top] == 1:
                    self.data[top] = bottoms[0].reshape(y.shape)
                else:
                    self.data.setdefault(top, np.empty(y.shape))[...] = y
        self.fresh = last + 1 if first <= self.fresh else self.fresh

    do_forward_again = do_forward

    def do_backward(self):
        if self.fresh < len(self.names):
            return
        first, last = self.span()
        for top in (top for tops in self.tops.values() for top in tops):
            if top not in self.diff or (top in self.net.outputs and self.rng.random() < 0.5):
                self.net.blobs[top].diff[...] = self.diff[top] = self.random(self.data[top].shape)
        self.net.backward(start=self.names[last], end=self.names[first])
        for name in reversed(self.names[first : last + 1]):
            gradients = self.closures[name](*(self.diff[top] for top in self.tops[name]))
            self.diff.update(zip(self.bottoms[name], gradients))
            for total, gradient in zip(self.weight_diffs.get(name, []), gradients[1:]):
                total += gradient

    def somewhere(self):
        """A kind of array, the net's array, and a function that gives the model's."""
        kind = self.pick(["data"] * 4 + ["diff"] * 2 * bool(self.diff) + ["weights", "weight_diffs"])
        name = self.pick(getattr(self, kind))
        if kind in ("data", "diff"):
            return kind, getattr(self.net.blobs[name], kind), lambda: getattr(self, kind)[name], name
        slot, part = self.rng.integers(2), "data" if kind == "weights" else "diff"
        return kind, getattr(self.net.params[name][slot], part), lambda: getattr(self, kind)[name][slot], name

    def do_read(self):
        kind, array, expected, name = self.somewhere()
        assert array.dtype == np.float32 and array.flags.c_contiguous and array.flags.writeable
        assert_close(array, expected(), f"{kind} of {name}")

    def do_write(self):
        kind, array, expected, name = (
            self.pick(self.held) if self.held and self.rng.random() < 0.7 else self.somewhere()
        )
        values = self.random(expected().shape) / 2
        array.reshape(values.shape)[...] = values
        if kind == "diff":
            self.diff[name] = values
        else:
            expected()[...] = values
        self.fresh = 1 if kind == "data" else self.fresh

    def do_hold(self):
        kind, array, expected, name = self.somewhere()
        self.held.append((kind, array.ravel()[:], expected, name))

    def do_release(self):
        self.held = self.held[1:]

    def do_clear(self):
        self.net.clear_param_diffs()
        self.weight_diffs = {name: [0 * w for w in own] for name, own in self.weights.items()}

    def do_share(self):
        other = build(*self.text)
        self.net.share_with(other)
        self.held, self.fresh = [view for view in self.held if view[0] != "weights"], 1
        self.weights = {name: [np.float64(b.data) for b in blobs] for name, blobs in other.params.items()}

    def step(self):
        getattr(self, self.pick([name for name in dir(self) if name.startswith("do_")] + ["do_forward"] * 3))()
        for kind, view, expected, name in self.held:
            assert_close(view, expected().ravel(), f"the view of the {kind} of {name}")


@pytest.mark.parametrize("seed", SEEDS)
def test_net_agrees_with_the_model(seed):
    driver = Driver(seed)
    for _ in range(driver.rng.integers(5, 120)):
        driver.step()
    for kind in ("data", "diff"):
        for name, expected in getattr(driver, kind).items():
            assert_close(getattr(driver.net.blobs[name], kind), expected, f"{kind} of {name}")
    for name, totals in driver.weight_diffs.items():
        for blob, total in zip(driver.net.params[name], totals):
            assert_close(blob.diff, total, f"the gradient of {name}")
