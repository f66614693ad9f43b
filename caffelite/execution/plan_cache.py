"""Finds the plans for an input size, and traces the layers again only if none of them serves it.

The size that the net was built with gets a plan of its own, tuned to it. Other sizes fall into families. In a family,
the same axes differ from the built size, and their volume is the same within a factor of 4. Those axes stay open while
planning, and algorithms are chosen for the family's typical size. So what a size computes, bit for bit, does not depend
on the sizes that came before it.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

from caffelite.blob import Blob, Shape
from caffelite.execution.context import Context
from caffelite.execution.last_pass import LastPass
from caffelite.execution.passes import Passes
from caffelite.execution.trace import Trace
from caffelite.ir.sizes import Binding, Tape

MOST_IDLE_BYTES = 1 << 26  # that the plans for other sizes may hold
MOST_RECENT_SIZES = 32  # which need no arithmetic when they come again, as a pyramid of scales does

Family = tuple[tuple[int, ...], ...]  # a shape for each input, with minus its typical size for each open axis

_shape_of = operator.attrgetter("shape")


def _family_shape(shape: Shape, built: Shape) -> Shape:
    """Channels stay fixed, since weights depend on them, and so do 0 and 1, which need less work than other sizes."""
    dims = list(shape)
    for group in ([0], range(2, len(shape))) if len(shape) == len(built) > 0 else ():
        axes = [axis for axis in group if shape[axis] > 1 and shape[axis] != built[axis]]
        volume = 2 * 4 ** ((math.prod([shape[axis] for axis in axes]).bit_length() - 1) // 2)
        for axis in axes:
            dims[axis] = -max(2, round(volume ** (1 / len(axes))))
    return tuple(dims)


class PlanCache:
    def __init__(self, context: Context, start: int, end: int, inputs: Sequence[Blob], last: LastPass) -> None:
        self._context, self._range, self._inputs, self._last = context, (start, end), inputs, last
        self._plans: list[tuple[Family, Passes]] = []  # the last used comes last
        self._recent: dict[tuple[Shape, ...], tuple[Passes, Binding]] = {}

    def find(self) -> tuple[Passes, Binding]:
        """The plan for the inputs' present shapes, with its tape bound to them."""
        shapes = tuple(map(_shape_of, self._inputs))
        found = self._recent.get(shapes)
        if found is None or not found[0].tape.bind(found[1]):
            if len(self._recent) >= MOST_RECENT_SIZES:
                del self._recent[next(iter(self._recent))]
            found = self._recent[shapes] = self._find_in_family(shapes)
        return found

    def _find_in_family(self, shapes: tuple[Shape, ...]) -> tuple[Passes, Binding]:
        family = tuple(map(_family_shape, shapes, map(self._context.first_shapes.__getitem__, self._inputs)))
        sizes = [size for shape, own in zip(shapes, family) for size, marked in zip(shape, own) if marked < 0]
        for index in reversed(range(len(self._plans))):
            own, passes = self._plans[index]
            if own == family and passes.tape.bind(binding := Binding(sizes)):
                self._plans.append(self._plans.pop(index))
                return passes, binding
        self._drop_idle_plans()
        tape = Tape(sizes, [-marked for own in family for marked in own if marked < 0])
        opened = iter(tape.inputs())
        inputs = {
            blob: tuple(next(opened) if size < 0 else size for size in own) for blob, own in zip(self._inputs, family)
        }
        passes = Passes(self._context, Trace(self._context, *self._range, inputs, tape), self._last)
        self._plans.append((family, passes))
        return passes, tape.binding

    def _drop_idle_plans(self) -> None:
        idle = 0
        for index, (_, passes) in reversed(list(enumerate(self._plans))):
            idle += passes.held_bytes
            if idle > MOST_IDLE_BYTES:
                dropped, self._plans = [each for _, each in self._plans[: index + 1]], self._plans[index + 1 :]
                self._recent = {shapes: found for shapes, found in self._recent.items() if found[0] not in dropped}
                return
