"""Threads that share a `caffelite.dnn` net each have their own inputs and answers."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from net_support import layer, source
from solver_cases import logged

from caffelite import dnn
from caffelite.support.log import log

SUM = layer("Eltwise", "a b", "y")
SIZED, UNSIZED = (
    (source("a", 1, 2, 3, 3) + source("b", 1, 2, 3, 3) + SUM).encode(),
    (layer("Input", "", "a b") + SUM).encode(),
)


@pytest.mark.parametrize("text", [SIZED, UNSIZED], ids=["sized", "unsized"])
def test_each_thread_gets_the_answer_to_its_own_inputs(text, in_threads):
    net = dnn.readNetFromCaffe(text)

    def is_right(number):
        ones = np.ones((1 + number % 2, 2, 3 + number % 7, 4), "f")
        net.setInput(ones * number, "a")
        net.setInput(ones, "b", scalefactor=2)
        first = net.forward()
        net.getPerfProfile()
        return all(np.array_equal(y, ones * (number + 2)) for y in (first, net.forward("y")))

    assert all(in_threads(is_right, 400))


def test_a_thread_sees_the_latest_of_an_input_that_it_did_not_set():
    net, ones = dnn.readNetFromCaffe(SIZED), np.ones((1, 2, 3, 3), "f")
    with ThreadPoolExecutor(1) as other:
        other.submit(net.setInput, ones, "a").result()
        for value in (2, 3):
            net.setInput(ones * value, "b")
            assert (other.submit(net.forward).result() == 1 + value).all()
            assert (net.forward() == 1 + value).all()


def test_reading_nets_hides_their_log_lines_and_no_others(in_threads):
    with logged() as lines:
        in_threads(lambda number: (dnn.readNetFromCaffe(SIZED), log.info("mine")), 60)
    assert lines == ["mine"] * 60
