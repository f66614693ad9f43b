"""Lets threads take turns with one net."""

from __future__ import annotations

import os
import threading
from weakref import WeakSet

_all: WeakSet[Turns] = WeakSet()


class Turns:
    """Hold `lock` for a turn. A forked child gets a new one, since the thread that held the old is not there."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        _all.add(self)


def _renew_locks() -> None:
    for turns in _all:
        turns.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
