"""The transforms of Winograd's F(m x m, r x r), derived from interpolation points and applied to vectors of channels.

A tile of m x m outputs is  A^T [(G w G^T) * (B^T x B)] A,  with (m + r - 1)^2 multiplications in place of (m r)^2.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from caffelite.backends.cpu.compiler import dsl
from caffelite.backends.cpu.compiler.dsl import Value, loop
from caffelite.backends.cpu.target import LANES
from caffelite.blob import Array

# Points near 1 and their inverses keep rounding errors small. Each has its negative. Infinity is always used too,
# and zero where the side is even.
POINTS = {4: (1,), 5: (0.375, 1.25), 6: (0.75, 1.5), 7: (0.25, 0.875, 1.75), 8: (1, 0.5, 2)}


class Scheme(NamedTuple):
    outputs: int  # along each side of a tile
    kernel: int
    paired: bool = False  # whether the products take their transformed operands as pairs of bfloat16

    @property
    def side(self) -> int:
        return self.outputs + self.kernel - 1

    @property
    def area(self) -> int:
        return self.side**2

    def steps(self, depth: Any) -> Any:
        """Of the tile, for a product of this depth."""
        return (depth + 1) // 2 if self.paired else depth


class Transforms(NamedTuple):
    outputs: Array  # A^T
    weights: Array  # G
    inputs: Array  # B^T


@cache
def transforms(scheme: Scheme) -> Transforms:
    points = np.array(
        [0.0] * (1 - scheme.side % 2) + [sign * point for point in POINTS[scheme.side] for sign in (1, -1)]
    )

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    inputs = np.linalg.inv(evaluation(scheme.side)).T
    scales = np.append(inputs[:-1, -2], 1)[:, None]  # moving them into G leaves B^T with ones
    return Transforms(evaluation(scheme.outputs).T, evaluation(scheme.kernel) * scales, (inputs / scales).round(12))


def _combination(coefficients: Sequence[float], vectors: Sequence[Value]) -> Any:
    total = None
    terms = [(float(c), vector) for c, vector in zip(coefficients, vectors) if abs(c) > 1e-9]
    for coefficient, vector in sorted(terms, key=lambda term: term[0] != 1):
        if total is None:
            total = vector if coefficient == 1 else vector * coefficient
        elif abs(coefficient) == 1:
            total = total + vector if coefficient > 0 else total - vector
        else:
            total = dsl.fma(vector, coefficient, total)
    return total


def _apply(matrix: Array, vectors: list[Value], paired_rows: bool) -> list[Value]:
    """matrix @ vectors. The points come in pairs +p, -p, whose rows or columns share their even and odd halves."""
    first = 1 - max(matrix.shape) % 2
    if paired_rows:
        results = [_combination(row, vectors) for row in matrix[:first]]
        for plus, minus in zip(matrix[first:-1:2], matrix[first + 1 : -1 : 2]):
            even, odd = _combination((plus + minus) / 2, vectors), _combination((plus - minus) / 2, vectors)
            results += [even + odd, even - odd]
        return [*results, _combination(matrix[-1], vectors)]
    matrix, vectors = matrix.copy(), list(vectors)
    for i in range(first, len(vectors) - 1, 2):
        vectors[i : i + 2] = vectors[i] + vectors[i + 1], vectors[i] - vectors[i + 1]
        matrix[:, i], matrix[:, i + 1] = (matrix[:, i] + matrix[:, i + 1]) / 2, (matrix[:, i] - matrix[:, i + 1]) / 2
    return [_combination(row, vectors) for row in matrix]


def transform(matrix: Array, load: Callable[[int, Value], Value], store: Callable[[Value, int, Value], None]) -> None:
    """Store matrix @ X @ matrix^T, for the square of vectors X that `load(row, column)` gives."""
    rows, columns = matrix.shape
    half = dsl.local_array(rows * columns * LANES)
    for j in loop(columns):
        for i, vector in enumerate(_apply(matrix, [load(i, j) for i in range(columns)], rows >= columns)):
            (half + (j + i * columns) * LANES).store(vector)
    for row in loop(rows):
        vectors = [(half + (row * columns + j) * LANES).load() for j in range(columns)]
        for column, vector in enumerate(_apply(matrix, vectors, rows >= columns)):
            store(row, column, vector)
