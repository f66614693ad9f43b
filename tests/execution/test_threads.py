"""Threads that share one net take turns, and forked workers draw numbers of their own."""

import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from net_support import assert_close, build, conv, layer, noise, source
from solver_cases import assert_same_weights, make_solver

import caffe

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

WORKERS = """
import multiprocessing, sys
import caffe
from net_support import build, dense, layer, source
if sys.argv[1:]:
    caffe.set_random_seed(1)
text = source("x", 1, 64), layer("Dropout", "x", "thinned"), dense("x", "y", 2)
inherited = build(*text, phase=caffe.TRAIN)
inherited.forward(x=[[1] * 64])
def draw(_):
    own = build(*text, phase=caffe.TRAIN)
    masks = [net.forward(x=[[1] * 64])["thinned"] for net in (inherited, own)]
    return [array.tobytes() for array in (*masks, own.params["y"][0].data, inherited.params["y"][0].data)]
with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
    print(*(len(set(drawn)) for drawn in zip(*pool.map(draw, range(3), 1))))
"""


@needs_fork
@pytest.mark.parametrize(("arguments", "distinct"), [([], "3 3 3 1"), (["seeded"], "1 1 1 1")])
def test_forked_workers_draw_their_own_numbers_unless_seeded(arguments, distinct):
    command = [sys.executable, "-c", WORKERS, *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=120)
    assert done.stdout.strip() == distinct, done.stderr


def test_passes_over_one_net_take_turns(in_threads):
    net = build("force_backward: true ", source("x", 2, 8, 12, 12), conv("x", "y", 8, 3))
    net.forward(x=noise((2, 8, 12, 12)))
    dy = np.ones((2, 8, 10, 10))
    in_threads(lambda _: (net.forward(), net.backward(y=dy)), 200)
    assert (net.params["y"][1].diff == 200 * 200).all()


def test_reshaping_and_reading_during_passes_leaves_the_net_sound(in_threads):
    text = source("x", 2, 8, 12, 12), conv("x", "h", 32, 1), layer("ReLU", "h", "r"), conv("r", "y", 8, 1)
    net, twin = build(*text), build(*text)
    twin.share_with(net)

    def use(number):
        with suppress(caffe.CaffeError, ValueError):  # unlike passes, looks at a blob do not wait for their turn
            net.blobs["x"].reshape(1 + number % 3, 8, 4 + number % 5 * 20, 40)
            net.forward()
            return net.blobs["h"].data, net.blobs["r"].data

    in_threads(use, 300)
    for each in (net, twin):
        each.blobs["x"].reshape(2, 8, 24, 40)
    x = noise((2, 8, 24, 40))
    assert_close(net.forward(x=x)["y"], twin.forward(x=x)["y"])


def test_steps_from_several_threads_add_up(in_threads):
    shared, alone = (make_solver("momentum: 0.9 test_iter: 1 test_interval: 7") for _ in range(2))
    in_threads(lambda number: (shared.step(10), shared.snapshot(), shared.test_all()), 12)
    alone.step(120)
    assert shared.iter == 120
    assert_same_weights(shared.net, alone.net)


@needs_fork
def test_a_fork_while_another_thread_is_in_a_pass():
    net, x = build(source("x", 2, 3), layer("ReLU", "x", "y")), noise((2, 3))
    inside, may_leave, parent = threading.Event(), threading.Event(), os.getpid()
    net.after_forward(lambda _: os.getpid() != parent or (inside.set(), may_leave.wait(60)))
    child = multiprocessing.get_context("fork").Process(
        target=lambda: assert_close(net.forward(x=x)["y"], np.maximum(x, 0)), daemon=True
    )
    with ThreadPoolExecutor(1) as pool:
        pool.submit(net.forward)
        inside.wait(60)
        child.start()
        may_leave.set()
    child.join(60)
    assert child.exitcode == 0
