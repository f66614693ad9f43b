"""A net under construction. Its layers have no names yet, and none works in place."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from caffelite.blob import Array, Shape
from caffelite.errors import require

# A stand-in for Power, Scale or Bias until neighbours are merged. Its weights, a factor and a shift, broadcast.
AFFINE = "Affine"


@dataclass(eq=False)
class Top:
    shape: Shape
    layer: Layer

    @property
    def ndim(self) -> int:
        return len(self.shape)


Value = Top | Array


@dataclass(eq=False)
class Layer:
    type: str
    bottoms: list[Top]
    settings: dict[str, Any]
    weights: list[Array]
    learns: bool
    scope: str  # the name of the module that it comes from, if the file tells
    tops: list[Top] = field(default_factory=list)
    role: str = ""  # for its name, where its type would mislead


@dataclass
class Draft:
    prefers_forks: bool
    has_open_size: bool  # whether the model takes other heights and widths, which the net then should too
    layers: list[Layer] = field(default_factory=list)
    scope: str = ""

    def add_many(
        self,
        kind: str,
        bottoms: Sequence[Value],
        shapes: Sequence[Sequence[int]],
        weights: Sequence[Array] = (),
        learns: bool = False,
        **settings: Any,
    ) -> list[Top]:
        """Add a layer. `settings` are NetSpec's keywords; those that are None keep their defaults."""
        for shape in shapes:
            require(all(size > 0 for size in shape), f"it gives the shape {tuple(shape)}, which holds nothing")
        given = {name: value for name, value in settings.items() if value is not None}
        layer = Layer(kind, list(map(self.top, bottoms)), given, list(weights), learns, self.scope)
        layer.tops = [Top(tuple(map(int, shape)), layer) for shape in shapes]
        self.layers.append(layer)
        return layer.tops

    def add(
        self,
        kind: str,
        bottoms: Sequence[Value],
        shape: Sequence[int] | None = None,
        weights: Sequence[Array] = (),
        learns: bool = False,
        **settings: Any,
    ) -> Top:
        """Add a layer with one top, which has the first bottom's shape unless one is given."""
        shapes = [bottoms[0].shape if shape is None else shape]
        return self.add_many(kind, bottoms, shapes, weights, learns, **settings)[0]

    def top(self, value: Value) -> Top:
        if isinstance(value, Top):
            return value
        return self.add_many("Parameter", [], [value.shape], [value], parameter_param=_shaped(value.shape))[0]

    def input(self, shape: Shape) -> Top:
        return self.add_many("Input", [], [shape], input_param=_shaped(shape))[0]

    def affine(self, x: Top, factor: Any = 1.0, shift: Any = 0.0, learns: bool = False) -> Top:
        weights = np.broadcast_arrays(np.asarray(factor, np.float64), np.asarray(shift, np.float64))
        return self.add(AFFINE, [x], weights=weights, learns=learns)


def _shaped(shape: Shape) -> dict[str, Any]:
    return {"shape": {"dim": list(shape)}}


def as_role(role: str, top: Top) -> Top:
    top.layer.role = role
    return top


def unless(default: Any, value: Any) -> Any:
    """A setting that is left out of the prototxt where it has its default."""
    return None if value == default else value


def resized(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])
