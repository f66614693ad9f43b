"""A solver's net and a second net under random calls, against a model that keeps every array and defers nothing."""

import copy
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pytest
from google.protobuf import text_format
from net_support import FILLERS, assert_close, build, dense, layer, python, source
from plain_layers import DECAY, EPS, SEEDS, apply, batch_norm

import caffe

RATE, DELTA, MOMENTUM2 = 0.01, 0.5, 0.75


def random_net(rng):
    """Up to the head, every blob has 3 channels. Only the convolutions called "tied" share their weights."""

    def conv(bottom, top, sharing=""):
        settings = f"convolution_param {{ num_output: 3 kernel_size: 1 {FILLERS} }} {sharing}"
        return layer("Convolution", bottom, top, settings)

    layers = ["force_backward: true\n" * rng.integers(2), source("x", 2, 3, 2, 2), source("t", 2, 2), conv("x", "c")]
    blobs = ["c"]
    for index in range(rng.integers(1, 5)):
        for kind in rng.choice(
            ["conv", "tied", "sum", "Squash", "BatchNorm", *["conv BatchNorm Scale ReLU"] * 2, "BatchNorm Scale ReLU"]
        ).split():
            name, last = f"{kind}{index}", blobs[-1]
            top = last if kind[0].isupper() and rng.random() < 0.7 else name
            stored = rng.choice(["", "", "use_global_stats: true", "use_global_stats: false"])
            settings = {
                "BatchNorm": f"batch_norm_param {{ eps: {EPS} moving_average_fraction: {DECAY} {stored} }}",
                "Scale": 'scale_param { bias_term: true bias_filler { type: "gaussian" std: 0.3 } }',
            }
            if kind in ("conv", "tied"):
                layers.append(conv(last, name, 'param { name: "w" } param { name: "b" }' * (kind == "tied")))
            elif kind == "sum":
                layers.append(layer("Eltwise", f"{last} {rng.choice(blobs)}", name))
            elif kind == "Squash":
                layers.append(python(kind, last, top, name=name))
            else:
                layers.append(layer(kind, last, top, settings.get(kind, ""), name))
            blobs += [top] * (top != last)
    pool = layer("Pooling", blobs[-1], "mean", "pooling_param { pool: AVE global_pooling: true }")
    return "".join([*layers, pool, dense("mean", "y", 2), layer("EuclideanLoss", "y t", "loss")])


@dataclass(eq=False)
class Parameter:
    data: np.ndarray  # which another net's parameter may have too
    diff: np.ndarray


class Present:
    """A layer's weights as they are when they are asked for, since backward uses those."""

    def __init__(self, parameters):
        self.parameters = parameters

    def __getitem__(self, slot):
        return self.parameters[slot].data


class Model:
    """Of one net. It has no entry where a value is unspecified."""

    def __init__(self, net, observable):
        self.net, self.observable, self.params = net, observable, {}
        for name, blobs in net.params.items():
            tied = [own for key, own in self.params.items() if key[:4] == name[:4] == "tied"]
            fresh = [Parameter(np.float64(blob.values.read(blob.shape)), np.zeros(blob.shape)) for blob in blobs]
            self.params[name] = list(tied[0]) if tied else fresh
        self.learning = [name for name in self.params if not name.startswith("BatchNorm")]
        self.data, self.diff, self.closures = {}, {}, {}
        self.is_rewired = False  # since the last forward pass

    def forward(self):
        net, self.is_rewired = self.net, False
        for (name, own), bottoms, tops in zip(
            net.layer_dict.items(), net.bottom_names.values(), net.top_names.values()
        ):
            xs, weights = [self.data[bottom] for bottom in bottoms], self.params.get(name)
            if own.type == "BatchNorm":
                settings = own.message.batch_norm_param
                stored = settings.use_global_stats if settings.HasField("use_global_stats") else net.phase == caffe.TEST
                ys, self.closures[name] = batch_norm(xs[0], [each.data for each in weights], stored)
            elif own.type != "Input":
                ys, self.closures[name] = apply(own.type, xs, Present(weights), len(tops))
            self.data.update(zip(tops, ys) if xs else ())

    def backward(self):
        bottoms, tops, self.diff = self.net.bottom_names, self.net.top_names, {"loss": np.ones(())}
        for name, closure in reversed(self.closures.items()):
            gradients = closure(*(self.diff[top] for top in tops[name]))
            self.diff.update(zip(bottoms[name], gradients))
            for parameter, gradient in zip(self.params.get(name, []), gradients[1:]):
                parameter.diff += gradient
        del self.diff["x"]

    def clear(self):
        for parameter in (each for own in self.params.values() for each in own):
            parameter.diff[...] = 0


class Driver:
    """Each `do_` method acts on the solver or on one of the nets, and on the models."""

    def __init__(self, seed, observable):
        caffe.set_random_seed(seed)
        self.rng = rng = np.random.default_rng(seed)
        text = random_net(rng)
        settings = caffe.SolverParameter(type=self.pick(["SGD", "Adam"]), base_lr=RATE, lr_policy="fixed")
        settings.delta, settings.momentum2, settings.snapshot_diff = DELTA, MOMENTUM2, rng.random() < 0.3
        text_format.Merge(f'net_param {{ {text} }} snapshot_prefix: "run" solver_mode: CPU', settings)
        self.solver = caffe.get_solver(settings, observable=observable)
        self.trained = Model(self.solver.net, observable)
        self.other = Model(build(text, phase=self.pick([0, 1, 1]), observable=observable), observable)
        self.owners = [name for name in self.trained.learning if name[:4] != "tied"]
        self.owners += [name for name in self.trained.learning if name[:4] == "tied"][:1]
        self.history = {
            (name, slot): np.zeros((2, *each.data.shape))
            for name in self.owners
            for slot, each in enumerate(self.trained.params[name])
        }
        self.iter, self.saved, self.held = 0, None, []
        for model in (self.trained, self.other):
            self.model = model
            self.do_reshape()

    def random(self, shape):
        return self.rng.standard_normal(tuple(shape)).astype(np.float32)

    def pick(self, items):
        return list(items)[self.rng.integers(len(items))]

    def do_reshape(self):
        model, shape = self.model, (self.rng.integers(1, 4), 3, *self.rng.integers(2, 5, 2))
        model.data, model.diff, model.closures = {}, {}, {}
        for name, own in (("x", shape), ("t", (shape[0], 2))):
            model.net.blobs[name].reshape(*own)
            model.net.blobs[name].data[...] = values = self.random(own)
            model.data[name] = np.float64(values)

    def do_forward(self):
        self.model.net.forward()
        self.model.forward()

    def do_backward(self):
        if self.model.closures:
            try:
                self.model.net.backward()
                self.model.backward()
            except caffe.CaffeError as error:
                assert not self.model.observable or (self.model.is_rewired and "were replaced" in str(error))
                self.model.diff = {}
                self.do_clear()

    def do_clear(self):
        self.model.net.clear_param_diffs()
        self.model.clear()

    def update(self):
        settings, done = self.solver.param, set()
        self.iter += 1
        learning = {self.trained.params[name][slot] for name, slot in self.history}
        norm = np.sqrt(sum((each.diff**2).sum() for each in learning))
        scale = (settings.clip_gradients / norm if 0 <= settings.clip_gradients < norm else 1) / settings.iter_size
        for name, slot in sorted(self.history, key=lambda key: list(self.trained.params).index(key[0])):
            each, (mean, squares) = self.trained.params[name][slot], self.history[name, slot]
            if each not in done:
                done.add(each)
                gradient = each.diff * scale + settings.weight_decay * each.data
                if settings.type == "SGD":
                    each.diff[...] = mean[...] = settings.momentum * mean + RATE * gradient
                else:
                    mean += (1 - settings.momentum) * (gradient - mean)
                    squares += (1 - MOMENTUM2) * (gradient**2 - squares)
                    correction = np.sqrt(1 - MOMENTUM2**self.iter) / (1 - settings.momentum**self.iter)
                    each.diff[...] = RATE * correction * mean / (np.sqrt(squares) + DELTA)
                each.data -= each.diff

    def do_step(self):
        self.solver.step(1)
        self.trained.clear()
        for _ in range(self.solver.param.iter_size):
            self.trained.forward()
            self.trained.backward()
        self.update()

    def do_apply_update(self):
        with self.may_refuse():
            self.solver.apply_update()
            self.update()

    def do_change_a_setting(self):
        choices = {
            "momentum": (0, 0.5),
            "weight_decay": (0, 0.25),
            "iter_size": (1, 1, 2),
            "clip_gradients": (-1, -1, 1),
        }
        name = self.pick(choices)
        setattr(self.solver.param, name, self.pick(choices[name]))

    def do_snapshot(self):
        with self.may_refuse():
            self.solver.snapshot()
            params = {name: list(map(copy.deepcopy, own)) for name, own in self.trained.params.items()}
            self.saved = self.iter, copy.deepcopy(self.history), params

    def do_restore(self):
        if self.saved:
            self.iter, history, params = self.saved
            self.solver.restore("latest")
            self.history = copy.deepcopy(history)
            for name, own in params.items():
                for each, stored in zip(self.trained.params[name], own):
                    each.data[...] = stored.data
                    each.diff[...] = stored.diff if self.solver.param.snapshot_diff else each.diff

    def do_share(self):
        self.other.net.share_with(self.trained.net)
        self.other.is_rewired = True
        for name, own in self.other.params.items():
            for each, theirs in zip(own, self.trained.params[name]):
                each.data = theirs.data

    def do_replace(self):
        """With a new blob, or with another layer's, which ties the two."""
        model, slot = self.model, self.rng.integers(2)
        name, donor = (self.pick([name for name in model.learning if name[0] == "c"]) for _ in range(2))
        model.is_rewired = True
        if name == donor:
            blob = caffe.Blob(model.params[name][slot].data.shape)
            blob.data[...] = values = self.random(blob.shape) / 2
            model.net.params[name][slot], model.params[name][slot] = (
                blob,
                Parameter(np.float64(values), 0.0 * np.float64(values)),
            )
        elif model is self.trained:  # a tied pair in the other net could not share two different arrays
            model.net.params[name][slot], model.params[name][slot] = (
                model.net.params[donor][slot],
                model.params[donor][slot],
            )

    def do_write(self):
        name, slot = self.pick(self.model.learning), self.rng.integers(2)
        view, expected = self.model.net.params[name][slot].data, self.model.params[name][slot].data
        if self.held and self.rng.random() < 0.5:
            view, expected = self.pick(self.held)
        view[...] = expected[...] = self.random(view.shape) / 2

    def do_hold_or_release(self):
        name, slot = self.pick(self.model.learning), self.rng.integers(2)
        pair = self.model.net.params[name][slot].data, self.model.params[name][slot].data
        self.held = [] if self.held else [pair]

    def may_refuse(self):
        return suppress(*[caffe.CaffeError] * (not self.model.observable))

    def check(self, blob, part, expected, name):
        with self.may_refuse():
            assert_close(getattr(blob, part), expected, f"{part} of {name}")

    def do_read(self):
        part = self.pick(["data", "data"] + ["diff"] * bool(self.model.diff))
        name = self.pick(known := getattr(self.model, part))
        self.check(self.model.net.blobs[name], part, known[name], name)

    def do_read_a_parameter(self):
        name, slot, part = self.pick(self.model.params), self.rng.integers(2), self.pick(["data", "diff"])
        self.check(self.model.net.params[name][slot], part, getattr(self.model.params[name][slot], part), name)

    def step(self):
        self.model = self.pick([self.trained, self.other])
        common = ["do_forward", "do_backward", "do_read", "do_step"] * 2
        getattr(self, self.pick([name for name in dir(self) if name.startswith("do_")] + common))()
        for view, expected in self.held:
            assert_close(view, expected, "a held view")


@pytest.mark.parametrize("observable", [True, False])
@pytest.mark.parametrize("seed", SEEDS)
def test_training_agrees_with_the_model(seed, observable):
    driver = Driver(seed, observable)
    for _ in range(driver.rng.integers(5, 60)):
        driver.step()
    assert driver.solver.iter == driver.iter
    for model in (driver.trained, driver.other):
        for part in ("data", "diff"):
            for name, expected in getattr(model, part).items():
                driver.check(model.net.blobs[name], part, expected, name)
        for name, own in model.params.items():
            for blob, each in zip(model.net.params[name], own):
                assert_close(blob.data, each.data, f"the weights of {name}")
                driver.check(blob, "diff", each.diff, name)
