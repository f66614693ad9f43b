"""How many threads nets run on."""

from __future__ import annotations

import os
from numbers import Integral

from caffelite.errors import require
from caffelite.support.host import allowed_cores, usable_cores
from caffelite.support.launch import take_share_of_host
from caffelite.support.processor import thread_speeds, worthwhile_threads

MOST_THREADS = 4096


def whole_setting(name: str) -> int | None:
    """One of our own environment variables, or None if it is not set."""
    text = os.environ.get(name, "").strip()
    require(not text or (text.isdecimal() and int(text) > 0), f'{name} is "{text}"; it must be a whole number above 0')
    return int(text) if text else None


def _default_threads() -> int:
    """OMP_NUM_THREADS may be meant for another program, so a value that sets no cap is passed over."""
    cap = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    count = min(CORES, worthwhile_threads(thread_speeds(allowed_cores())))
    return min(count, int(cap) or count) if cap.isdecimal() else count


take_share_of_host()
CORES = share = usable_cores()  # ranks that may run on the same cores each have a smaller share
threads = _DEFAULT = whole_setting("CAFFELITE_THREADS") or _default_threads()


def set_threads(count: int | None) -> None:
    """Run every net on this many threads, from its next forward pass on. None restores the number at the start."""
    global threads
    is_valid = count is None or (isinstance(count, Integral) and 0 <= count <= MOST_THREADS)
    require(is_valid, f"set_threads takes a whole number from 0 to {MOST_THREADS}, or None, not {count!r}")
    threads = _DEFAULT if count is None else max(1, int(count))
