"""A script may change `solver.param` while it trains."""

import numpy as np
import pytest
from net_support import assert_close
from solver_cases import make_solver, weights_of

from caffelite.backends.cpu.backend import CpuBackend

NUMBERS = [
    ("SGD", "momentum", 0.5),
    ("Nesterov", "weight_decay", 0.5),
    ("Adam", "momentum", 0.5),
    ("Adam", "momentum2", 0.5),
    ("RMSProp", "rms_decay", 0.5),
    ("AdaDelta", "delta", 0.5),
    ("AdaGrad", "delta", 0.5),
]
FORMS = [("SGD", "clip_gradients", 0.01), ("SGD", "iter_size", 3), ("SGD", "regularization_type", "L1")]


def started(kind, settings=""):
    solver = make_solver(f'type: "{kind}" weight_decay: 0.1 {settings}')
    solver.step(2)
    return solver


def distance(first, second):
    return max(np.abs(a - b).max() for a, b in zip(weights_of(first.net), weights_of(second.net)))


@pytest.fixture
def plans(monkeypatch):
    made, compile = [], CpuBackend.compile
    monkeypatch.setattr(CpuBackend, "compile", lambda *arguments: made.append(1) or compile(*arguments))
    return made


@pytest.mark.parametrize("in_a_callback", [False, True])
@pytest.mark.parametrize(("kind", "name", "value"), [*NUMBERS, FORMS[0], FORMS[2]])
def test_a_change_takes_effect_at_once(kind, name, value, in_a_callback):
    changed, unchanged = started(kind), started(kind)
    changed.snapshot()
    resumed = make_solver(f'type: "{kind}" weight_decay: 0.1 {name}: {value!r}')
    resumed.restore("latest")
    if in_a_callback:
        changed.add_callback(int, int)
        changed.step(1)
        changed.restore("latest")
        changed.add_callback(int, lambda: setattr(changed.param, name, value))
    else:
        setattr(changed.param, name, value)
    for solver in (changed, unchanged, resumed):
        solver.step(1)
    assert distance(changed, resumed) < 1e-6 < 1e-4 < distance(changed, unchanged)


def test_a_new_iter_size_takes_effect():
    changed, unchanged = started("SGD"), started("SGD")
    passes = []
    changed.net.before_forward(lambda index: index or passes.append(index))
    for changed.param.iter_size in (2, 3, 1):
        changed.step(1)
    unchanged.step(3)
    assert len(passes) == 6
    for ours, theirs in zip(weights_of(changed.net), weights_of(unchanged.net)):  # every pass has the same batch
        assert_close(ours, theirs)


@pytest.mark.parametrize(("kind", "name", "value"), NUMBERS + FORMS)
def test_a_schedule_plans_nothing_twice(kind, name, value, plans):
    solver = started(kind)
    first = getattr(solver.param, name)
    if (kind, name, value) in FORMS:
        setattr(solver.param, name, value)
        solver.step(1)
    plans.clear()
    for each in (first, value, first, value if name == "regularization_type" else type(value)(value / 1.5)):
        setattr(solver.param, name, each)
        solver.step(1)
    assert not plans


@pytest.mark.parametrize(("changed", "end"), [(8, 8), (30, 30), (2, 5)])
def test_solve_follows_max_iter(changed, end):
    solver = make_solver("max_iter: 20")
    solver.after_iteration.append(lambda: solver.iter == 5 and setattr(solver.param, "max_iter", changed))
    solver.solve()
    assert solver.iter == solver.snapshots.newest == end
