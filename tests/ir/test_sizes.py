"""Open sizes against plain ints."""

import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_support import seeded

from caffelite.ir.sizes import Binding, Tape, always_equal, ceil_div, deferred, least, most, typical

sizes = st.tuples(st.integers(2, 40), st.integers(2, 40))
STEPS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, least, most, min, ceil_div]
STEPS += [lambda a, b: a if a == b else b + 1, lambda a, b: len(range(a % 5)) + b, deferred(lambda a, b: a ^ b)]
programs = st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 99), st.integers(0, 99)), max_size=8)


def evaluate(program, height, width):
    values = [height, width, 1, 2, 3, 8]
    for step, first, second in program:
        a, b = values[first % len(values)], values[second % len(values)]
        values.append(step(a, b) if b > 0 else a)
    return values


@settings(seeded, max_examples=400)
@given(programs, sizes, st.lists(sizes, min_size=5, max_size=5))
def test_a_tape_gives_what_ints_would_or_refuses_the_size(program, first, others):
    tape = Tape(first, first)
    results = evaluate(program, *tape.inputs())
    slots = list(map(tape.slot, results))
    assert tape.bind(Binding(first))
    for size in (first, *others):
        if tape.bind(binding := Binding(size)):
            assert [binding.values[slot] for slot in slots] == list(map(binding, results)) == evaluate(program, *size)


def test_arithmetic_serves_every_size_and_equal_sizes_look_equal():
    tape = Tape([12, 7], [20, 30])
    height, width = tape.inputs()
    assert always_equal((height + 2 - 3) // 2 + 1, ceil_div(height, 2))
    assert always_equal(16 * height * width // (2 * width), 8 * height)
    assert not always_equal(height // 2 * 2, height)
    area = ceil_div(height, 2) * (width - 1)
    assert typical(area) == 10 * 29
    assert tape.bind(binding := Binding([5, 1]))
    assert (binding(area), f"{(height, width)}") == (0, "(5, 1)")


@pytest.mark.parametrize("use", [range, np.arange, float, hash, lambda size: np.add([size], 1), [0].__mul__])
def test_using_a_size_as_a_number_fixes_it(use):
    tape = Tape([3, 4], [3, 4])
    use(tape.inputs()[0])
    assert tape.bind(Binding([3, 9]))
    assert not tape.bind(Binding([5, 4]))
