"""Replays every case that a fork recorded."""

import numpy as np
import pytest
from forks.harness import all_cases, generator, passes
from reference.test_recordings import TOLERANCE, assert_agree

import caffelite

CASES = all_cases()


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_agrees_with_its_fork(path):
    case = CASES[path]
    if "fork" in case:
        case = {**case, "state": {**case.get("state", {}), "fork": case["fork"]}}
    with np.load(path) as recording:
        assert recording.files
        assert_agree(passes(caffelite, case, generator(path.stem)), recording, case.get("tolerance", TOLERANCE))
