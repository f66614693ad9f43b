"""Runs what a plan records, and float64 references to compare it with."""

import itertools

import numpy as np
from hypothesis import HealthCheck, settings

from caffelite.backends import new_backend
from caffelite.blob import SLACK
from caffelite.ir import Plan, Tensor
from caffelite.ir.sizes import Tape

seeded = settings(
    derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def compiled(backend, plan, results):
    program = backend.compile(plan.ops, {tensor.buffer for tensor in results}, tape := Tape(), ["the test"])
    program.resize(tape.binding)
    return program


def run(record, *arrays):
    """The values of what `record(plan, *tensors)` returns. Temporaries start as NaN, to expose stale reads."""
    plan, backend = Plan(), new_backend(caches_weights=False)
    results = record(plan, *map(Tensor.of, arrays))
    tensors = [results] if isinstance(results, Tensor) else results
    program, arena = compiled(backend, plan, tensors), backend.shared.memory.arena.memory
    program.run()
    arena.fill(0xFF)
    program.run()
    assert (arena[program.arena_bytes - 4 * SLACK :] == 0xFF).all(), "a kernel wrote past its scratch memory"
    values = [tensor.array().copy() for tensor in tensors]
    return values[0] if isinstance(results, Tensor) else values


def assert_close(got, want, tolerance=1e-5):
    assert got.shape == np.shape(want)
    assert np.abs(got - want).max(initial=0) <= tolerance * max(np.abs(want).max(initial=0), 0.1)


def tap_slices(window, size):
    """Each tap, with the slice of the padded input that it sees over an output of this size."""
    for tap in itertools.product(*map(range, window.kernel)):
        axes = zip(tap, window.dilation, window.stride, size)
        yield tap, (..., *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in axes))


def convolution_reference(x, w, dy, window, groups):
    """The output, the input's gradient and the weights' gradient."""
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), *((p, p) for p in window.pad)])
    padded = padded.reshape(len(x), groups, -1, *padded.shape[2:])
    size = dy.shape[2:]
    filters = w.astype(float).reshape(groups, -1, *w.shape[1:])
    gradient = dy.astype(float).reshape(len(x), groups, -1, int(np.prod(size)))
    y, dx, dw = np.zeros_like(gradient), np.zeros_like(padded), np.zeros_like(filters)
    for tap, seen in tap_slices(window, size):
        patch = padded[seen].reshape(*padded.shape[:3], -1)
        y += filters[(..., *tap)] @ patch
        dx[seen] += (filters[(..., *tap)].swapaxes(1, 2) @ gradient).reshape(*padded.shape[:3], *size)
        dw[(..., *tap)] = (gradient @ patch.swapaxes(2, 3)).sum(0)
    inside = (..., *(slice(p, p + n) for p, n in zip(window.pad, x.shape[2:])))
    return y.reshape(dy.shape), dx[inside].reshape(x.shape), dw.reshape(w.shape)
