"""Settings, schedules, test nets, log lines, and what stops a run."""

import math
import re
import signal
from pathlib import Path

import numpy as np
import pytest
from solver_cases import INPUTS, LOSS, assert_same_weights, dense, logged, make_solver, two_layers, write_run

import caffelite
from caffelite.errors import CaffeError


@pytest.mark.parametrize(
    ("settings", "factor"),
    [
        ('lr_policy: "fixed"', 1),
        ('lr_policy: "step" stepsize: 2 gamma: 0.5', 0.25),
        ('lr_policy: "multistep" stepvalue: [1, 5, 9] gamma: 0.5', 0.25),
        ('lr_policy: "exp" gamma: 0.5', 1 / 32),
        ('lr_policy: "inv" gamma: 0.2 power: 2', 0.25),
        ('lr_policy: "poly" max_iter: 10 power: 2', 0.25),
        ('lr_policy: "poly" max_iter: 3 power: 0.5', 0),
        ('lr_policy: "sigmoid" gamma: -1 stepsize: 4', 1 / (1 + math.e)),
    ],
)
def test_rate_after_five_iterations(settings, factor):
    solver = make_solver(settings)
    solver.step(5)
    assert solver.lr == pytest.approx(0.1 * factor)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ('lr_policy: ""', "lr_policy is missing"),
        ('lr_policy: "steps"', 'Did you mean "step"'),
        ('lr_policy: "step" gamma: 0.1', "stepsize is missing"),
        ('lr_policy: "step" gamma: 0.1 stepsize: 0', "stepsize is 0"),
        ('lr_policy: "step" stepsize: 5', "gamma is missing"),
        ('lr_policy: "poly" power: 1', "max_iter is missing"),
        ('type: "adam"', 'Did you mean "Adam"'),
        ('type: "RMSProp" momentum: 0.9', "takes no momentum"),
        ('type: "Adam" momentum: 1', "momentum is 1"),
        ("base_lr: nan", "base_lr is nan"),
        ("iter_size: 0", "iter_size is 0"),
        ("average_loss: 0", "average_loss is 0"),
        ('weight_decay: 1 regularization_type: "L3"', "regularization_type"),
        ('net: "other.prototxt"', "it has net and net_param"),
        ("test_iter: 1", "test_interval is missing"),
        ('test_net: "other.prototxt"', "test_iter is given 0 times"),
        ('test_net: "other.prototxt" test_iter: 1 test_interval: 1', "does not exist"),
        ("test_iter: 1 test_interval: 1 test_state { } test_state { }", "test_state is given 2 times"),
    ],
)
def test_bad_settings_are_refused_at_load(settings, message):
    with pytest.raises(CaffeError, match=f"the solver: .*{message}"):
        make_solver(settings)


def test_class_overrides_the_type_in_the_file():
    assert caffelite.AdamSolver(Path(write_run())).param.type == "Adam"


def test_test_nets_follow_their_states_and_share_weights():
    net = two_layers() + dense("extra", "data", 2, 'include { stage: "b" min_level: 1 }')
    states = 'test_state { stage: "a" } test_state { stage: "b" level: 1 }'
    solver = make_solver(f"test_iter: [1, 2] test_interval: 2 test_compute_loss: true {states}", net)
    assert [list(each.params) for each in solver.test_nets] == [["hidden", "out"], ["hidden", "out", "extra"]]
    with logged() as lines:
        solver.step(3)
    loss = float(solver.net.blobs["loss"].data)
    assert [scores["loss"][0] for scores in solver.test_scores] == [pytest.approx(loss)] * 2
    assert lines.count("Iteration 2, Testing net (#1)") == 1
    assert f"Test loss: {loss:g}" in lines


def test_weights_reach_every_net_and_missing_layers_are_listed():
    donor = make_solver("random_seed: 9", two_layers() + dense("extra", "data", 2) + dense("fc8", "data", 2))
    donor.net.save("donor.caffemodel")
    net = two_layers() + dense("extra", "data", 2, "include { phase: TEST }") + dense("fc8_new", "data", 2)
    with logged() as lines:
        solver = make_solver('weights: "donor.caffemodel" test_iter: 1 test_interval: 1', net)
    for name in ("hidden", "extra"):
        assert np.array_equal(solver.test_nets[0].params[name][0].data, donor.net.params[name][0].data)
    assert sum('"fc8_new" has no weights' in line and 'Did you mean "fc8"' in line for line in lines) == 1
    solver.step(1)


def test_log_lines_come_in_the_order_of_caffe():
    solver = caffelite.get_solver(write_run("max_iter: 4 display: 4"))
    with logged() as lines:
        solver.solve()
    test = ["Iteration N, Testing net (#N)", "    Test net output #N: accuracy = N"]
    test.append("    Test net output #N: loss = N (* N = N loss)")
    assert [re.sub(r"\d[\d.e+-]*(?<!\.)", "N", line) for line in lines if "Compiling" not in line] == [
        "Solving tiny",
        "Learning Rate Policy: multistep",
        *test,
        "Iteration N (N iter/s, Ns/N iters), loss = N",
        "    Train net output #N: loss = N (* N = N loss)",
        "Iteration N, lr = N",
        "MultiStep Status: Iteration N, step = N",
        "Snapshotting to binary proto file saved/tiny_iter_N.caffemodel",
        "Snapshotting solver state to binary proto file saved/tiny_iter_N.solverstate",
        "Iteration N, loss = N",
        *test,
        "Optimization Done.",
    ]


def test_average_loss():
    solver, losses = make_solver("average_loss: 3"), []
    solver.after_iteration.append(lambda: losses.append(float(solver.net.blobs["loss"].data)))
    solver.step(5)
    assert solver.smoothed_loss == pytest.approx(np.mean(losses[-3:]))


def test_debug_info_reports_gradients_and_changes_no_result():
    solver, quiet = make_solver("debug_info: true display: 1", observable=False), make_solver()
    with logged() as lines:
        solver.step(1)
    quiet.step(1)
    blob = quiet.net.params["hidden"][0]
    (line,) = (line for line in lines if "[Backward] Layer hidden, param blob 0 diff" in line)
    assert float(line.split()[-1]) == pytest.approx(np.abs(blob.diff).mean() / 0.1, rel=1e-4)
    assert f"    [Forward] Layer loss, top blob loss data: {quiet.net.blobs['loss'].data:g}" in lines
    np.testing.assert_allclose(solver.net.params["hidden"][0].data, blob.data, atol=1e-6)


@pytest.mark.parametrize("observable", [True, False])
@pytest.mark.parametrize(("value", "culprit"), [(np.nan, '"in".*Check the data'), (3e38, '"hidden".*base_lr')])
def test_nan_stops_before_the_update(observable, value, culprit):
    solver, twin = make_solver(observable=observable), make_solver(observable=observable)
    solver.step(2)
    twin.step(2)
    solver.net.blobs["data"].data[...] = value * np.sign(solver.net.params["hidden"][0].data[0]).reshape(4, 3, 3)
    with pytest.raises(CaffeError, match=f"at iteration 2. The first at fault .*layer {culprit}"):
        solver.step(1)
    assert solver.iter == 2
    assert_same_weights(solver.net, twin.net)


def test_global_statistics_from_scratch_are_mentioned_once():
    norm = 'layer { name: "bn" type: "BatchNorm" bottom: "data" top: "bn" batch_norm_param { use_global_stats: true } }'
    solver = make_solver("base_lr: 0", INPUTS + norm + dense("out", "bn", 3) + LOSS)
    with logged() as lines:
        solver.step(1)
        solver.step(1)
    assert sum("use_global_stats" in line for line in lines) == 1


@pytest.fixture
def in_the_foreground():
    """A shell starts its background jobs with Ctrl-C ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def test_ctrl_c_waits_for_the_end_of_the_iteration(in_the_foreground):
    solver, twin = make_solver("momentum: 0.9"), make_solver("momentum: 0.9")
    solver.add_callback(lambda: None, lambda: solver.iter == 2 and signal.raise_signal(signal.SIGINT))
    twin.add_callback(lambda: None, lambda: None)
    with pytest.raises(KeyboardInterrupt):
        solver.step(100)
    assert solver.iter == 3
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    solver.step(2)
    twin.step(5)
    assert_same_weights(solver.net, twin.net)


def test_second_ctrl_c_does_not_wait(in_the_foreground):
    solver = make_solver()
    solver.add_callback(lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)], lambda: None)
    with pytest.raises(KeyboardInterrupt):
        solver.step(1)
    assert solver.iter == 0
