"""Where every random stream starts."""

from __future__ import annotations

import numpy as np

_source = np.random.default_rng()


def set_random_seed(seed: int) -> None:
    """Make the weights, dropout masks and data order of the nets built from now on repeatable."""
    global _source
    _source = np.random.default_rng(int(seed) % 2**64)


def new_seed() -> int:
    """The seed of one more independent stream."""
    return int(_source.integers(2**63))
