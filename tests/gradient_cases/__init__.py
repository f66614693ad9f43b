"""Nets of one layer for the gradient checks. Each module here adds its own, and names the types that need none."""

import numpy as np
import pytest
from gradient_check import layer, spaced

import caffelite

X = spaced(2, 3, 4, 5)
OTHER = spaced(2, 3, 4, 5, seed=1) + 0.012
POSITIVE = np.abs(X) + 0.5
ROWS, LABELS, PIXEL_LABELS = spaced(4, 3), np.array([0, 2, 1, 2]), np.arange(40).reshape(2, 4, 5) % 3
SEQUENCE, CONT = spaced(3, 2, 5), np.array([[1, 0], [1, 1], [0, 1]])
STATE, STATIC = spaced(1, 2, 3, seed=2), spaced(2, 2, 2)
CASES = []
WITHOUT_GRADIENT = set()


def case(kind, field="", *settings, tops="y", constant="", phase=caffelite.TRAIN, **inputs):
    for setting in settings or [""]:
        text = layer(kind, " ".join(inputs or "x"), tops, f"{field} {{ {setting} }}" if field else "")
        CASES.append(pytest.param(text, inputs or {"x": X}, constant.split(), phase, id=f"{kind} {setting}".strip()))
