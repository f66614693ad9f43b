"""A step that raises an error leaves the model as it was, and the run can go on."""

from pathlib import Path

import numpy as np
import pytest
from net_support import Squash, layer, python
from solver_cases import INPUTS, LOSS, assert_same_weights, dense, make_solver

import caffe

BODY = INPUTS + dense("hidden", "data", 7) + layer("BatchNorm", "hidden", "hidden", name="bn")
PLAIN = BODY + dense("out", "hidden", 3) + LOSS
WITH_PYTHON = BODY + python("Squash", "hidden", "squashed") + dense("out", "squashed", 3) + LOSS


def snapshot_of(solver):
    """It has the weights, the statistics, the history, the count of iterations and the recent losses."""
    solver.snapshot()
    return [Path(f"solver_iter_{solver.iter}.{kind}").read_bytes() for kind in ("caffemodel", "solverstate")]


def failing(function, calls):
    """The function, but for the last of this many calls."""
    outcomes = iter([True] * (calls - 1) + [False])

    def call(*arguments):
        if not next(outcomes, True):
            raise ValueError("bad batch")
        return function(*arguments)

    return call


@pytest.mark.parametrize("observable", [True, False])
@pytest.mark.parametrize(("kind", "passes"), [("SGD", 1), ("Adam", 1), ("SGD", 2)])
@pytest.mark.parametrize("fault", ["forward", "backward", "on_start", "on_gradients_ready", "layer", "label", "NaN"])
def test_a_failed_step_changes_nothing(fault, kind, passes, observable, monkeypatch):
    settings = f'type: "{kind}" momentum: 0.9 weight_decay: 0.1 iter_size: {passes} average_loss: 9'
    net = WITH_PYTHON if fault in ("forward", "backward") else PLAIN
    solver, undisturbed = (make_solver(settings, net, observable=observable) for _ in range(2))
    solver.step(2)
    before, blob = snapshot_of(solver), solver.net.blobs["label" if fault == "label" else "data"]
    sound = blob.data.copy()
    if fault in ("forward", "backward"):
        monkeypatch.setattr(Squash, fault, failing(getattr(Squash, fault), passes))
    elif fault == "layer":
        solver.net.after_backward(failing(int, passes * len(solver.net.layers)))
    elif fault.startswith("on_"):
        solver.add_callback(**{"on_start": int, "on_gradients_ready": int, fault: failing(int, 1)})
    else:
        blob.data.flat[-1] = 99 if fault == "label" else np.nan
    with pytest.raises((ValueError, caffe.CaffeError)):
        solver.step(1)
    assert snapshot_of(solver) == before

    blob.data[...] = sound
    solver.step(2)
    undisturbed.step(2)
    if fault == "layer":
        undisturbed.net.after_backward(int)
    elif fault.startswith("on_"):
        undisturbed.add_callback(int, int)
    undisturbed.step(2)
    assert_same_weights(solver.net, undisturbed.net)


def test_a_missing_gradient_changes_nothing():
    solver = make_solver(
        "momentum: 0.9", BODY + layer("Threshold", "hidden", "signs") + dense("out", "signs", 3) + LOSS
    )
    before = snapshot_of(solver)
    for _ in range(2):
        with pytest.raises(caffe.CaffeError, match="Threshold has no gradient"):
            solver.step(1)
        assert snapshot_of(solver) == before
