"""The rules against float64 references, on the fused route and on the separate one."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from solver_cases import FILLER, INPUTS, LOSS, assert_same_weights, dense, make_solver, two_layers, weights_of

import caffelite
from caffelite.errors import CaffeError

TYPES = {
    "SGD": "momentum: 0.9",
    "Nesterov": "momentum: 0.9",
    "AdaGrad": "delta: 0.01",
    "RMSProp": "rms_decay: 0.9 delta: 0.01",
    "AdaDelta": "momentum: 0.9 delta: 0.01",
    "Adam": "momentum: 0.9 momentum2: 0.99 delta: 0.01",
}


def reference(kind, g, h, rate, t):
    """The update. `h` is the two histories."""
    if kind in ("SGD", "Nesterov"):
        old, h[0] = h[0], 0.9 * h[0] + rate * g
        return h[0] if kind == "SGD" else 1.9 * h[0] - 0.9 * old
    if kind == "Adam":
        h[:] = 0.9 * h[0] + 0.1 * g, 0.99 * h[1] + 0.01 * g * g
        return rate * np.sqrt(1 - 0.99**t) / (1 - 0.9**t) * h[0] / (np.sqrt(h[1]) + 0.01)
    h[0] = h[0] + g * g if kind == "AdaGrad" else 0.9 * h[0] + 0.1 * g * g
    if kind == "AdaDelta":
        step = g * np.sqrt((h[1] + 0.01) / (h[0] + 0.01))
        h[1] = 0.9 * h[1] + 0.1 * step * step
        return rate * step
    return rate * g / (np.sqrt(h[0]) + 0.01)


def blobs_of(net):
    return [blob for blobs in net.params.values() for blob in blobs]


def gradients(net):
    net.clear_param_diffs()
    net.forward()
    net.backward()
    return [blob.diff.astype(float) for blob in blobs_of(net)]


@pytest.mark.parametrize("extra", ["", "iter_size: 2"])
@pytest.mark.parametrize("kind", TYPES)
def test_rule_and_last_update(kind, extra):
    net = two_layers("param { lr_mult: 2 decay_mult: 3 }")
    solver = make_solver(f'type: "{kind}" {TYPES[kind]} weight_decay: 0.01 {extra}', net)
    assert type(solver) is getattr(caffelite, f"{kind}Solver")
    histories = [[0, 0] for _ in range(4)]
    for t in (1, 2, 3):
        before = weights_of(solver.net)
        parts = zip(gradients(solver.net), before, histories, (0.2, 0.1, 0.1, 0.1), (0.03, 0.01, 0.01, 0.01))
        updates = [reference(kind, g + decay * w, h, rate, t) for g, w, h, rate, decay in parts]
        solver.step(1)
        for blob, old, update in zip(blobs_of(solver.net), before, updates):
            assert_allclose(blob.diff, update, rtol=1e-4, atol=1e-6)
            assert_allclose(blob.data, old - update, rtol=1e-4, atol=1e-6)


def test_clipping_counts_all_passes_and_precedes_l1_decay():
    net = INPUTS + dense("hidden", "data", 23) + dense("out", "hidden", 3) + LOSS
    solver = make_solver('clip_gradients: 0.5 iter_size: 2 weight_decay: 0.01 regularization_type: "L1"', net)
    before, grads = weights_of(solver.net), gradients(solver.net)
    norm = 2 * np.sqrt(sum((g * g).sum() for g in grads))
    assert norm > 0.5
    solver.step(1)
    for old, g, new in zip(before, grads, weights_of(solver.net)):
        assert_allclose(new, old - 0.1 * (g * 0.5 / norm + 0.01 * np.sign(old)), atol=1e-6)


def test_shared_parameter_gets_one_update_from_both_users():
    shared = 'param { name: "w" } param { name: "b" }'
    net = INPUTS + dense("a", "data", 3) + dense("b", "a", 3, shared) + dense("out", "b", 3, shared) + LOSS
    solver = make_solver("", net)
    before, grads = weights_of(solver.net), gradients(solver.net)
    solver.step(1)
    for old, g, new in zip(before, grads, weights_of(solver.net)):
        assert_allclose(new, old - 0.1 * g, atol=1e-6)


@pytest.mark.parametrize("extra", ["", "iter_size: 2"])
@pytest.mark.parametrize("force", ["", "force_backward: true"])
def test_frozen_stays_and_unused_decays(extra, force):
    net = force + two_layers("param { lr_mult: 0 } param { lr_mult: 0 }") + dense("unused", "data", 2)
    solver = make_solver(f"weight_decay: 0.5 {extra}", net)
    before = weights_of(solver.net)
    solver.step(2)
    after = weights_of(solver.net)
    assert_array_equal(after[0], before[0])
    assert not solver.net.params["hidden"][0].diff.any()
    assert_allclose(after[4], before[4] * 0.95**2, rtol=1e-6)


def test_unobserved_solver_agrees_and_writes_no_diff():
    plain, lean = (make_solver('type: "Adam" momentum: 0.9', observable=each) for each in (True, False))
    plain.step(3)
    lean.step(3)
    assert_same_weights(plain.net, lean.net)
    for blob in blobs_of(lean.net):
        with pytest.raises(CaffeError, match="not kept"):
            blob.diff.any()
        assert not blob.gradient.room(blob.shape).any()


def test_callbacks_see_and_change_gradients():
    solver, seen = make_solver(), []
    before, grads = weights_of(solver.net), gradients(solver.net)

    def freeze_first():
        seen.append(solver.net.params["hidden"][0].diff.copy())
        solver.net.params["hidden"][0].diff[...] = 0

    solver.add_callback(lambda: seen.append(solver.iter), freeze_first)
    solver.step(1)
    assert seen[0] == 0
    assert_allclose(seen[1], grads[0], atol=1e-6)
    assert_array_equal(weights_of(solver.net)[0], before[0])


def test_apply_update_uses_the_diffs_and_edited_settings():
    solver = make_solver()
    solver.step(1)
    blob = solver.net.params["out"][0]
    view = blob.data
    view[...], blob.diff[...] = 2, 1
    solver.param.base_lr, solver.param.weight_decay = 0.25, 0.5
    solver.apply_update()
    assert_array_equal(view, 1.5)
    assert solver.iter == 2


@pytest.mark.parametrize("extra", ["", "iter_size: 2"])
def test_training_follows_weights_that_were_shared_later(extra):
    solver, other = make_solver(f"test_iter: 1 test_interval: 1 {extra}"), make_solver("random_seed: 2")
    solver.step(1)
    solver.net.share_with(other.net)
    before, grads = weights_of(other.net), gradients(other.net)
    solver.step(1)
    assert_allclose(weights_of(other.net)[0], before[0] - 0.1 * grads[0], atol=1e-6)
    assert_same_weights(solver.test_nets[0], other.net)


def sliding(kind):
    return (
        f'layer {{ name: "hidden" type: "{kind}" bottom: "data" top: "hidden" LIMIT '
        f"convolution_param {{ num_output: 6 kernel_size: 2 group: 2 {FILLER} }} }}"
    )


class Gain(caffelite.Layer):
    def setup(self, bottom, top):
        self.blobs.add_blob(1)
        self.blobs[0].data[...] = 0.5

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data * self.blobs[0].data

    def backward(self, top, propagate_down, bottom):
        self.blobs[0].diff[...] += (top[0].diff * bottom[0].data).sum()
        bottom[0].diff[...] = top[0].diff * self.blobs[0].data


@pytest.mark.parametrize(
    "middle",
    [
        'type: "Python" python_param { module: "gain" layer: "Gain" }',
        'type: "Scale" scale_param { bias_term: true }',
        'type: "Scale" scale_param { num_axes: 0 }',
        'type: "Scale" scale_param { axis: 0 num_axes: -1 bias_term: true }',
        'type: "Bias" bias_param { axis: 0 num_axes: -1 }',
        'type: "PReLU"',
        'type: "BatchNorm"',
    ],
)
def test_each_kind_of_parameter_descends_its_gradient(middle, monkeypatch):
    monkeypatch.setitem(sys.modules, "gain", SimpleNamespace(Gain=Gain))
    layer = f'layer {{ name: "middle" bottom: "hidden" top: "middle" {middle} }}'
    solver = make_solver(
        "", INPUTS + sliding("Convolution").replace("LIMIT", "") + layer + dense("out", "middle", 3) + LOSS
    )
    learning = [blob for each in solver.net.layers if each.type != "BatchNorm" for blob in each.blobs]
    for _ in range(2):
        gradients(solver.net)
        expected = [blob.data - 0.1 * blob.diff for blob in learning]
        solver.step(1)
        for blob, values in zip(learning, expected):
            assert_allclose(blob.data, values, atol=1e-6)


def test_net_trains_in_the_test_phase_too():
    net = INPUTS + sliding("Convolution").replace("LIMIT", "") + dense("out", "hidden", 3) + LOSS
    usual, other = make_solver("", net), make_solver("train_state { phase: TEST }", net)
    usual.step(3)
    other.step(3)
    assert_allclose(weights_of(other.net)[0], weights_of(usual.net)[0], atol=1e-5)


UNITS = {  # a layer, and its weights with one unit in each row
    "dense": (dense("hidden", "data", 85, "LIMIT"), lambda w: w),
    "long rows": (dense("wide", "data", 85) + dense("hidden", "wide", 9, "LIMIT"), lambda w: w),
    "transposed": (dense("hidden", "data", 7, "LIMIT", "transpose: true"), lambda w: w.T),
    "convolution": (sliding("Convolution"), lambda w: w.reshape(6, -1)),
    "deconvolution": (sliding("Deconvolution"), lambda w: w.reshape(2, 2, 3, 4).swapaxes(1, 2).reshape(6, -1)),
    "depthwise deconvolution": (
        sliding("Deconvolution").replace("group: 2", "group: 4").replace("num_output: 6", "num_output: 8"),
        lambda w: w.reshape(8, -1),
    ),
}


def stepped_weights(layer, limit, settings):
    solver = make_solver(settings, INPUTS + layer.replace("LIMIT", limit) + dense("out", "hidden", 3) + LOSS)
    solver.step(1)
    return solver.net.params["hidden"][0].data


@pytest.mark.parametrize("settings", ["", "iter_size: 2"])
@pytest.mark.parametrize("kind", UNITS)
def test_max_norm_shrinks_only_long_units(kind, settings):
    layer, rows = UNITS[kind]
    free = rows(stepped_weights(layer, "", settings))
    norms = np.linalg.norm(free, axis=1, keepdims=True)
    limit = norms.mean()
    held = rows(stepped_weights(layer, f"param {{ max_norm: {limit} }}", settings))
    assert_allclose(held, free * np.minimum(1, limit / norms), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("settings", ["", 'type: "Adam" iter_size: 2'])
def test_max_abs_caps_each_weight(settings):
    free, held = (stepped_weights(UNITS["dense"][0], limit, settings) for limit in ("", "param { max_abs: 0.25 }"))
    assert_allclose(held, free.clip(-0.25, 0.25), atol=1e-6)


@pytest.mark.parametrize("spec", ["param { max_norm: -1 }", "param { max_abs: 0 }", "param { } param { max_norm: 1 }"])
def test_meaningless_limit_is_refused(spec):
    with pytest.raises(CaffeError, match=r'layer "hidden": max_'):
        make_solver("", two_layers(spec))


@pytest.mark.parametrize("observable", [True, False])
def test_a_parameter_layer_accumulates_over_iter_size(observable):
    offset = """
    layer { name: "offset" type: "Parameter" top: "offset" parameter_param { shape { dim: 5 dim: 3 } } }
    layer { name: "out" type: "Eltwise" bottom: "hidden" bottom: "offset" top: "out" }
    """
    net = INPUTS + dense("hidden", "data", 3) + offset + LOSS
    once, thrice = (make_solver(f"iter_size: {count}", net, observable=observable) for count in (1, 3))
    once.step(2)
    thrice.step(2)
    assert weights_of(once.net)[-1].all()
    assert_allclose(weights_of(thrice.net)[-1], weights_of(once.net)[-1], rtol=1e-5)


@pytest.mark.parametrize("extra", ["", "iter_size: 2"])
def test_adamw_decays_the_weights_outside_its_averages(extra):
    net = two_layers("param { lr_mult: 2 decay_mult: 3 } param { decay_mult: 0 }")
    solver = make_solver(f'type: "AdamW" momentum2: 0.99 delta: 0.01 weight_decay: 0.1 {extra}', net)
    means, squares = [0] * 4, [0] * 4
    for t in (1, 2, 3):
        before, grads = weights_of(solver.net), gradients(solver.net)
        solver.step(1)
        for i, (blob, rate, decay) in enumerate(zip(blobs_of(solver.net), (0.2, 0.1, 0.1, 0.1), (0.3, 0, 0.1, 0.1))):
            means[i], squares[i] = 0.9 * means[i] + 0.1 * grads[i], 0.99 * squares[i] + 0.01 * grads[i] ** 2
            step = means[i] / (1 - 0.9**t) / (np.sqrt(squares[i] / (1 - 0.99**t)) + 0.01)
            update = rate * (step + decay * before[i])
            assert_allclose(blob.diff, update, rtol=1e-4, atol=1e-6)
            assert_allclose(blob.data, before[i] - update, rtol=1e-4, atol=1e-6)
