"""The forks' schedules, against Intel's rate function (which has SSD's plateau) and NVIDIA's."""

import numpy as np
import pytest
import schedule_cases
from solver_cases import assert_same_weights, logged, make_solver, write_run

import caffelite
from caffelite.errors import CaffeError

pytestmark = pytest.mark.usefixtures("in_empty_folder")
PLATEAU = 'lr_policy: "plateau" gamma: 0.5 plateau_winsize: [2, 3, 2, 4] max_iter: 24 snapshot: 1'


@pytest.mark.parametrize("name", schedule_cases.CASES)
def test_weights_follow_the_forks(name):
    with np.load(schedule_cases.RECORDED) as recorded:
        ours = schedule_cases.weights_over_time(caffelite, schedule_cases.CASES[name])
        np.testing.assert_allclose(ours, recorded[name], rtol=1e-5)


@pytest.mark.parametrize("form", ["BINARYPROTO", "HDF5"])
def test_a_plateau_resumes_exactly_from_any_iteration(form):
    path = write_run(f"{PLATEAU} snapshot_format: {form}")
    whole = caffelite.get_solver(path)
    with logged() as lines:
        whole.solve()
    assert sum(line.startswith("Plateau Status") for line in lines) >= 3
    resumed = caffelite.get_solver(path)
    resumed.param.snapshot = 0
    for iteration in range(1, 24):
        resumed.restore(whole.snapshots.path(iteration, ".solverstate"))
        resumed.step(24 - iteration)
        assert_same_weights(whole.net, resumed.net)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ('lr_policy: "plateau" gamma: 0.1', "plateau_winsize is missing"),
        ('lr_policy: "plateau" gamma: 0.1 plateau_winsize: [5, 0]', "plateau_winsize is 0"),
        ('lr_policy: "multifixed" stagelr: [1, 2] stageiter: 3', "2 stagelr and 1 stageiter"),
        ('lr_policy: "multifixed" stagelr: nan stageiter: 3', "stagelr is nan"),
        ("warmup_iter: -1", "warmup_iter is -1"),
        ("warmup_iter: 3 rampup_interval: 3", "not both"),
        ('lr_policy: "poly" power: 1 max_iter: 9 min_lr: 1', "min_lr is above base_lr"),
    ],
)
def test_a_schedule_that_cannot_work_is_refused(settings, message):
    with pytest.raises(CaffeError, match=message):
        make_solver(settings)


def test_a_cosine_falls_from_the_end_of_the_warm_up_to_the_last_iteration():
    solver = make_solver('lr_policy: "cosine" max_iter: 8 warmup_iter: 2 warmup_start_lr: 0.04 min_lr: 0.02')
    rates = []
    for _ in range(10):
        rates.append(solver.lr)
        solver.step(1)
    swing = 0.02 * 3**0.5
    np.testing.assert_allclose(rates, [0.04, 0.07, 0.1, 0.06 + swing, 0.08, 0.06, 0.04, 0.06 - swing, 0.02, 0.02], 1e-6)
