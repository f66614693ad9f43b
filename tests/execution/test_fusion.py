"""Which layers run as one pass over memory, and that nothing is compiled once a net has run or been warmed up."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from net_support import build, layer, source
from solver_cases import make_solver

import caffe
from caffelite.execution.profiling import profile


def passes(net, work):
    """The names of the layers in each pass, as `caffelite time` shows them."""
    work()
    names = net._layer_names
    return [
        (direction, " ".join(names[index] for index in (first, *time.fused)))
        for (first, direction), time in profile(net.engine, work, 1).items()
    ]


def block(bottom, top, kernel=1, rectified=True):
    settings = f"convolution_param {{ num_output: 32 kernel_size: {kernel} pad: {kernel // 2} bias_term: false }}"
    return (
        layer("Convolution", bottom, top, settings)
        + layer("BatchNorm", top, top, name=f"{top}/bn")
        + layer("Scale", top, top, "scale_param { bias_term: true }", name=f"{top}/scale")
        + layer("ReLU", top, top, name=f"{top}/relu") * rectified
    )


RESIDUAL = (
    source("x", 2, 32, 12, 12)
    + block("x", "a")
    + block("a", "b", 3)
    + block("b", "c", rectified=False)
    + layer("Eltwise", "a c", "sum")
    + layer("ReLU", "sum", "sum", name="relu")
)


def steps(net, work):
    work()
    return net.engine.profile(work)


@pytest.mark.parametrize("size", [(2, 32, 12, 12), (3, 32, 17, 23)])
def test_a_residual_block_predicts_in_one_pass_for_each_convolution(size):
    net = build(RESIDUAL)
    net.blobs["x"].reshape(*size)
    assert [names for _, names in passes(net, net.forward)] == [
        "a a/bn a/scale a/relu",
        "b b/bn b/scale b/relu",
        "c c/bn c/scale sum relu",
    ]
    assert len(steps(net, net.forward)) == 4  # the first changes the input's layout


def test_batch_norm_scale_and_relu_train_inside_their_neighbours_passes():
    loss = layer("Reduction", "b", "loss", "loss_weight: 1")
    net = build(source("x", 2, 32, 12, 12), block("x", "a"), block("a", "b"), loss, phase=caffe.TRAIN)
    groups = [(each.direction, each.layers) for each in steps(net, lambda: (net.forward(), net.backward()))]
    assert [layers for _, layers in groups if len(layers) > 2] == [(2, 3, 4), (6, 7, 8), (9, 8, 7, 6), (5, 4, 3, 2)]
    assert {("forward", (1, 2)), ("forward", (5, 6))} <= set(groups)  # the moments are taken in the convolution
    # Most work on a value for each channel. A convolution's own groups vary with the number of threads.
    assert len([layers for _, layers in groups if layers not in [(1,), (5,)]]) <= 22


def test_an_update_runs_inside_the_product_that_gives_its_gradient():
    solver = make_solver("momentum: 0.9 weight_decay: 0.01")
    backward = [each.layers for each in steps(solver.net, lambda: solver.step(1)) if each.direction == "backward"]
    assert backward == [(3, 2), (2, 1), (2,), (2,), (1,), (1,)]  # for each layer, its weights' product and its bias


SIZES = """
import caffe
net = caffe.Net("net.prototxt", caffe.TEST)
for size in (2, 32, 12, 12), (1, 32, 9, 40), (2, 32, 61, 47), (5, 32, 23, 7):
    net.blobs["x"].reshape(*size)
    net.forward()
"""


def run(*arguments):
    settings = os.environ | {"CAFFELITE_CACHE": "cache", "GLOG_minloglevel": "0"}
    done = subprocess.run([sys.executable, *arguments], env=settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


def test_after_warmup_no_size_compiles():
    Path("net.prototxt").write_text(
        RESIDUAL + layer("Pooling", "sum", "y", "pooling_param { kernel_size: 3 stride: 2 }")
    )
    run("-m", "caffelite", "warmup", "--model", "net.prototxt")
    log = run("-c", SIZES)
    assert "Network initialization done" in log
    assert "Compiling" not in log
