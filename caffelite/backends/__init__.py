"""Each back end compiles the operations of `caffelite.ir` for one kind of processor."""

from __future__ import annotations

from caffelite.backends.cpu.backend import CpuBackend
from caffelite.ir.backend import Backend


def new_backend(caches_weights: bool) -> Backend:
    """A back end for one net. Rearranged weights are worth caching unless each pass has new ones."""
    return CpuBackend(caches_weights)
