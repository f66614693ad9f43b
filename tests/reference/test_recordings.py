"""Replays every case that BVLC Caffe recorded."""

import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
from reference import layer_cases, net_cases, scenarios  # noqa: F401 (the first two fill CASES)
from reference.cases import CASES

import caffelite

HERE = Path(__file__).parent
TOLERANCE = 1e-4  # of the largest expected magnitude, or of 0.1 where that is larger


@pytest.fixture
def replay(tmp_path):
    def run(name):
        case = CASES[name]
        if "leveldb" in str(case):
            pytest.importorskip("plyvel")
        if "files/" in str(case):
            shutil.copytree(HERE.parent / "files", tmp_path / "files")
        got = getattr(scenarios, case["scenario"])(caffelite, case, np.random.RandomState(zlib.crc32(name.encode())))
        with np.load(HERE / "recorded" / f"{name}.npz") as recording:
            return got, dict(recording)

    return run


def assert_agree(got, recorded, tolerance=TOLERANCE):
    for key, want in recorded.items():
        assert got[key].shape == want.shape, key
        if want.dtype.kind == "U":
            assert got[key].tolist() == want.tolist(), key
        else:
            assert np.abs(got[key] - want).max(initial=0) <= tolerance * np.abs(want).max(initial=0.1), key


@pytest.mark.parametrize("name", [name for name in CASES if name != "Scale-5"])
def test_agrees_with_caffe(name, replay):
    assert_agree(*replay(name), CASES[name].get("tolerance", TOLERANCE))


def test_an_elementwise_scale_accumulates_its_diff(replay):
    """Caffe overwrites it, so the recording holds the second pass's gradient alone."""
    got, recorded = replay("Scale-5")
    first, second = (
        recorded[f"pass {turn}: diff of a"] / recorded["data of l[0]"] * recorded[f"pass {turn}: a"] for turn in (1, 2)
    )
    assert_agree(recorded, {"diff of l[0]": second})
    assert_agree(got, {**recorded, "diff of l[0]": first + second})
