"""The forks' schedules. Run as a script, it records the weights that a build with their rate functions gives."""

import os
import tempfile
from pathlib import Path

import numpy as np

RECORDED = Path(__file__).resolve().parent / "solvers" / "schedules.npz"
STEPS = 40
NET = """layer { name: "in" type: "Input" top: "x" top: "t" input_param { shape { dim: 1 dim: 1 } } }
layer { name: "y" type: "InnerProduct" bottom: "x" top: "y" inner_product_param { num_output: 1 bias_term: false } }
layer { name: "loss" type: "EuclideanLoss" bottom: "y" bottom: "t" top: "loss" }"""
PLATEAU = 'base_lr: 0.1 lr_policy: "plateau" gamma: 0.5 plateau_winsize: [3, 2, 6]'
CASES = {
    "warmup": 'base_lr: 0.1 lr_policy: "multistep" gamma: .3 stepvalue: [3, 4, 9] warmup_iter: 7 warmup_start_lr: 0.01',
    "warmup, poly": 'base_lr: 0.1 lr_policy: "poly" power: 1 max_iter: 40 warmup_iter: 5 type: "Nesterov"',
    "rampup": 'base_lr: 0.1 lr_policy: "poly" power: 2 max_iter: 40 rampup_interval: 9 rampup_lr: 0.01 min_lr: 0.02',
    "min_lr": 'base_lr: 0.1 lr_policy: "step" gamma: 0.3 stepsize: 9 min_lr: 0.02',
    "multifixed": 'lr_policy: "multifixed" stagelr: [0.01, 0.1, 0.03] stageiter: [4, 15, 30]',
    "plateau": PLATEAU,
    "plateau, warmup": PLATEAU + " warmup_iter: 6",
}


def weights_over_time(caffe, settings):
    """One weight chases a noisy target."""
    Path("solver.prototxt").write_text(f"net_param {{ {NET} }} momentum: 0.5 solver_mode: CPU {settings}")
    solver, weights = caffe.get_solver("solver.prototxt"), []
    for target in np.random.RandomState(0).normal(5, 1, STEPS):
        solver.net.blobs["x"].data[...], solver.net.blobs["t"].data[...] = 1, target
        solver.step(1)
        weights.append(solver.net.params["y"][0].data.item())
    return weights


if __name__ == "__main__":
    import caffe

    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        np.savez_compressed(RECORDED, **{name: weights_over_time(caffe, text) for name, text in CASES.items()})
