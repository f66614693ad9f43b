"""The sizes that an exported net leaves open, and the conditions under which it takes them.

Each layer's own `shapes` runs on open sizes (see `caffelite.ir.sizes`). Its arithmetic is noted, so that the graph can
repeat it. Its comparisons become conditions, which tell which axes can vary at all, and which the graph then enforces.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from caffelite.blob import MAX_COUNT, Array
from caffelite.ir.sizes import OPPOSITES, Size, Tape, key, most, present

Axis = tuple[str, int]  # a blob, and one of its axes
Lengths = dict[Axis, Any]
ON_ARRAYS: dict[Callable[..., Any], Callable[..., Any]] = {operator.floordiv: np.floor_divide, min: np.minimum}


class Condition(NamedTuple):
    """`compare(gap, 0)` must hold, for the layer at `place`."""

    compare: Callable[[Any, int], Any]
    gap: int
    place: str

    def breach(self) -> int:
        """A size that is 0 where the condition holds, and above 0 elsewhere."""
        if self.compare in (operator.eq, operator.ne):
            distance = most(self.gap, -self.gap)
            return distance if self.compare is operator.eq else most(1 - distance, 0)
        excess = self.gap if self.compare in (operator.lt, operator.le) else -self.gap
        return most(excess + int(self.compare in (operator.lt, operator.gt)), 0)


class OpenSizes(Tape):
    """A tape over the inputs' `declared` axes, and over `counts` that depend on values, such as that of detections."""

    def __init__(self, declared: Mapping[Axis, int], counts: Iterable[int]) -> None:
        super().__init__([*declared.values(), *counts])
        self.declared, self.place = dict(declared), ""
        self.axes: dict[Axis, int] = dict(zip(declared, self.inputs()))
        self.counts: list[int] = self.inputs()[len(declared) :]
        self.origins: dict[int, tuple[Callable[..., Any], tuple[int, ...]]] = {}  # by slot
        self._conditions: dict[Any, Condition] = {}

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """What a graph cannot repeat in whole numbers holds its arguments to their present values."""
        if function not in ON_ARRAYS or not all(isinstance(own, (Size, int, np.integer)) for own in arguments):
            return function(*(int(own) if isinstance(own, Size) else own for own in arguments))
        result = super().call(function, *arguments)
        self.origins[self.slot(result)] = function, arguments
        return result

    def guard(self, compare: Any, a: Any, b: Any) -> bool:
        holds = bool(compare(present(a), present(b)))
        counts = set(map(self.slot, self.counts))
        # The limit on a blob's values is none of the file's, and no check of an input can know a count.
        if present(b) < MAX_COUNT and all(counts.isdisjoint(slots) for slots, _ in self._terms(a - b)):
            own = Condition(compare if holds else OPPOSITES[compare], a - b, self.place)
            self._conditions.setdefault((own.compare, key(own.gap)), own)
        return holds

    def _terms(self, size: int) -> Iterator[tuple[tuple[int, ...], int]]:
        """A size's terms, and those of the sizes that it is computed from."""
        for slots, factor in size.terms if isinstance(size, Size) else [((), size)]:
            yield slots, factor
            for slot in self.origins.keys() & slots:
                for argument in self.origins[slot][1]:
                    yield from self._terms(argument)

    def is_never_negative(self, size: int) -> bool:
        return all(factor >= 0 for _, factor in self._terms(size))

    def evaluator(self, lengths: Lengths) -> Callable[[int], Any]:
        """Gives a size's value where the axes have these lengths, which may be arrays."""
        known = dict(enumerate([*map(lengths.get, self.declared), *map(present, self.counts)]))

        def value(size: int) -> Any:
            if not isinstance(size, Size):
                return size
            return sum(factor * math.prod(known[slot] for slot in slots) for slots, factor in size.terms)

        with np.errstate(divide="ignore"):  # only at sizes that an earlier condition refuses
            for slot, (function, arguments) in self.origins.items():
                known[slot] = ON_ARRAYS[function](*map(value, arguments))
        return value

    def objection(self, lengths: Lengths) -> Condition | None:
        """The first condition that fails."""
        value = self.evaluator(lengths)
        return next((own for own in self._conditions.values() if not own.compare(value(own.gap), 0)), None)

    def moved(self, start: Lengths, axis: int, choices: Iterable[Callable[[int], int]]) -> Lengths:
        """The lengths with this axis changed by the first choice that the net takes, in as many inputs as it takes."""
        members, choices = [own for own in self.declared if own[1] == axis], list(choices)
        alike = [[other for other in members if start[other] == start[own]] for own in members]
        lengths, waiting = dict(start), set(members)
        for group in (members, *alike, *([own] for own in members)):
            for choice in choices:
                trial = lengths | {own: choice(start[own]) for own in group}
                if waiting.issuperset(group) and not self.objection(trial):
                    lengths, waiting = trial, waiting.difference(group)
        return lengths

    def fixed_axes(self) -> dict[Axis, str]:
        """The axes that cannot grow much, each with the place of a layer that objects.

        A classifier takes a few more pixels than it declares, as long as its poolings round them away. It is fixed.
        """
        fixed = {}
        for axis in sorted({axis for _, axis in self.declared}):
            choices = [lambda n: 2 * n] if axis == 0 else [lambda n: 100 * n, lambda n: n + 3072]
            grown = self.moved(self.declared, axis, choices)
            for own, length in self.declared.items():
                if own[1] == axis and grown[own] == length:
                    objection = self.objection(self.declared | {own: choices[0](length)})
                    fixed[own] = objection.place if objection else ""
        return fixed

    def examples(self) -> list[Lengths]:
        """Two settings of the open axes that the net takes: one with the declared image, and one with an odd size."""
        first = self.moved(self.declared, 0, [lambda n: 2])
        second = self.moved(first, 0, [lambda n: 1, lambda n: 3, lambda n: 2 * n])
        for axis in sorted({axis for _, axis in self.declared} - {0}):
            steps = (6 * axis + 1, *(2**power for power in range(3, 9)))
            second = self.moved(second, axis, [*(step.__add__ for step in steps), lambda n: 2 * n])
        return [first] if first == second else [first, second]

    def binding_conditions(self) -> list[Condition]:
        """The conditions less those that others imply, as far as thousands of sizes show. Most nets keep none."""
        if not self.declared:
            return []
        declared, near = np.array(list(self.declared.values())), np.arange(-1024, 1024)[:, None]
        sweeps = [declared + near * (own == np.arange(len(declared))) for own in range(len(declared))]
        scattered = (4 * declared + 64) ** np.random.default_rng(0).random((4096, len(declared)))
        trials = np.vstack([*sweeps, declared + near, scattered]).clip(1).astype(np.int64)
        value = self.evaluator(dict(zip(self.declared, trials.T)))
        kept: list[tuple[Condition, Array]] = []
        for own in self._conditions.values():
            fails = np.logical_not(own.compare(value(own.gap), 0))
            if fails.any() and not any((fails <= others).all() for _, others in kept):
                kept = [*(pair for pair in kept if not (pair[1] <= fails).all()), (own, fails)]
        return [own for own, _ in kept]
