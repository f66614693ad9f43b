"""Each step of a recurrent layer is planned on its own, so the cost must follow the length, which has a limit."""

import cProfile
import tracemalloc

import pytest
from net_support import build, layer, source

import caffe


def recurrent(kind, steps):
    unrolled = layer(kind, "x cont", "y", "recurrent_param { num_output: 4 }")
    return build("force_backward: true ", source("x", steps, 1, 4), source("cont", steps, 1), unrolled)


@pytest.mark.parametrize("kind", ["LSTM", "RNN"])
def test_a_million_steps_are_refused(kind):
    with pytest.raises(caffe.CaffeError, match=r"1,000,000 steps.*Feed it in pieces"):
        recurrent(kind, 10**6)
    net = recurrent(kind, 2)
    net.blobs["x"].reshape(10**6, 1, 4)
    net.blobs["cont"].reshape(10**6, 1)
    with pytest.raises(caffe.CaffeError, match="Feed it in pieces"):
        net.forward()


def calls_and_bytes(steps):
    net = recurrent("LSTM", steps)
    tracemalloc.start()
    try:
        with cProfile.Profile() as profile:
            net.forward()
            net.backward()
        return sum(entry.callcount for entry in profile.getstats()), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_planning_grows_in_proportion_to_the_steps():
    for steps in (40, 160):  # which compiles the kernels
        net = recurrent("LSTM", steps)
        net.forward()
        net.backward()
    for short, long in zip(calls_and_bytes(40), calls_and_bytes(160)):
        assert long < 4.4 * short
