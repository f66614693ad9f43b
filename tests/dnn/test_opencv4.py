"""OpenCV 5 with `install()` gives the answers that were recorded from OpenCV 4.14."""

import json

import pytest
from opencv_cases import CASES, RECORDING, described

from caffelite import dnn

RECORDED = json.loads(RECORDING.read_text())


def assert_same(got, expected):
    assert type(got) is type(expected)
    if isinstance(got, dict):
        assert list(got) == list(expected)
        for own, theirs in zip(*got.values(), *expected.values(), strict=True):
            assert_same(own, theirs)
    else:
        assert got == (pytest.approx(expected, rel=2e-5, abs=2e-5) if isinstance(got, float) else expected)


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_opencv_4(name):
    dnn.install()
    assert_same(described(CASES[name]()), RECORDED[name])
