"""Where every random stream starts. Unless the script has set a seed, a forked process draws other numbers."""

from __future__ import annotations

import os
from typing import Any
from weakref import WeakSet

import numpy as np

_source = np.random.default_rng()
_is_repeatable = False
_renewable: WeakSet[Any] = WeakSet()


def set_random_seed(seed: int) -> None:
    """Make the weights, dropout masks and data order of the nets built from now on repeatable."""
    global _source, _is_repeatable
    _source, _is_repeatable = np.random.default_rng(int(seed) % 2**64), True


def new_seed() -> int:
    """The seed of one more independent stream."""
    return int(_source.integers(2**63))


def renew_when_forked(owner: Any) -> None:
    """Have a forked process replace the `seed` attribute, which came from `new_seed`."""
    if not _is_repeatable:
        _renewable.add(owner)


def keep_when_forked(owner: Any) -> None:
    """Undo that, for a seed that a snapshot has restored."""
    _renewable.discard(owner)


def _renew() -> None:
    global _source
    fresh = np.random.default_rng()
    for owner in _renewable:
        owner.seed = int(fresh.integers(2**63))
    if not _is_repeatable:
        _source = fresh


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew)
