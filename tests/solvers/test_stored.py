"""Snapshots that released versions wrote keep resuming, to the weights that those versions reached."""

from pathlib import Path

import numpy as np
import pytest
from solver_cases import weights_of, write_run

import caffelite

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize(
    ("folder", "settings", "suffix"),
    [("0.1.0-binary", 'type: "Adam" iter_size: 2', ""), ("0.1.0-hdf5", "snapshot_format: HDF5", ".h5")],
)
def test_a_released_snapshot_resumes(folder, settings, suffix):
    solver = caffelite.get_solver(write_run(f"{settings} random_seed: 99"))
    solver.solve(STORED / folder / f"tiny_iter_4.solverstate{suffix}")
    final = caffelite.Net("net.prototxt", STORED / folder / f"tiny_iter_12.caffemodel{suffix}", caffelite.TEST)
    for ours, stored in zip(weights_of(solver.net), weights_of(final), strict=True):
        np.testing.assert_allclose(ours, stored, atol=1e-5)
