"""Sizes that are left open while planning, so that one plan serves many input sizes.

A `Size` stands in for an int. Planning code runs once, on the sizes of the first input, and whatever it does with a
`Size` is noted on a `Tape`: arithmetic as a step that can be repeated for another input, and each comparison as a
guard that must come out the same. Using one as a real int, in `range`, in NumPy or as a key, is a guard on its very
value. So any code is right with open sizes, and code that keeps to arithmetic is also reused.

Builtin `min` and `max` compare their arguments. Use `least` and `most`, or put the whole calculation under `@deferred`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from typing import Any, TypeVar

import numpy as np

# A polynomial, as a sorted tuple of terms. A term is the tape's slots that it multiplies, and a whole factor.
Terms = tuple[tuple[tuple[int, ...], int], ...]
_Function = TypeVar("_Function", bound=Callable[..., Any])

OPPOSITES = {operator.lt: operator.ge, operator.le: operator.gt, operator.eq: operator.ne}
OPPOSITES |= {second: first for first, second in OPPOSITES.items()}
LARGE = 1009  # what `rank` takes every open size to be


class Binding:
    """The value in each of a tape's slots, for one input size."""

    __slots__ = ("notes", "steps_done", "values")

    def __init__(self, values: Iterable[Any]) -> None:
        self.values, self.steps_done = list(values), 0
        self.notes: dict[object, Any] = {}  # whatever others have worked out for this size

    def __call__(self, size: Any) -> Any:
        """The number that a `Size` is here. Other values stay as they are."""
        return _evaluate(size.terms, self.values.__getitem__) if isinstance(size, Size) else size


class Tape:
    """The steps that lead from the open sizes of the inputs, which fill the first slots, to every other open size."""

    def __init__(self, values: Sequence[int] = (), typical: Sequence[int] = ()) -> None:
        self._input_count, self.binding = len(values), Binding(values)
        self._blank: list[Any] = [None] * len(values)  # the constants, and None in the slots that vary
        self._steps: list[tuple[int, Callable[..., Any], Callable[[list[Any]], Any]]] = []
        self._origins: dict[int, tuple[Callable[..., Any], tuple[int, ...]]] = {}
        self._slots: dict[Any, int] = {}
        self._typical = dict(enumerate(typical))

    def inputs(self) -> list[Any]:
        return [self._atom(slot) for slot in range(self._input_count)]

    def bind(self, binding: Binding) -> bool:
        """Take the steps that the binding lacks. If no guard fails, it becomes the one that sizes stand for."""
        if binding is self.binding:  # it took each step as that was recorded
            return True
        values = binding.values
        if len(values) < len(self._blank) or binding.steps_done < len(self._steps):
            values += self._blank[len(values) :]
            for slot, function, operands in self._steps[binding.steps_done :]:
                values[slot] = result = function(*operands(values))
                if result is False:
                    return False
            binding.steps_done = len(self._steps)
        self.binding = binding
        return True

    def slot(self, value: Any) -> int:
        """Where each binding holds this size or constant."""
        key = value.terms if isinstance(value, Size) else (type(value), value)
        slot = self._slots.get(key)
        if slot is None:
            slot = self._slots[key] = self._sum(value.terms) if isinstance(value, Size) else self._new(value, value)
        return slot

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The function's result as a `Size`, or as a tuple of them."""
        slot = self._step(function, *map(self.slot, arguments))
        result = self.binding.values[slot]
        if isinstance(result, tuple):
            return tuple(self._atom(self._step(operator.getitem, slot, self.slot(i))) for i in range(len(result)))
        return self._atom(slot)

    def guard(self, compare: Any, a: Any, b: Any) -> bool:
        holds = bool(compare(self.binding(a), self.binding(b)))
        self._step(compare if holds else OPPOSITES[compare], self.slot(a), self.slot(b))
        return holds

    def typical(self, slot: int) -> Any:
        if slot not in self._typical:
            function, operands = self._origins.get(slot, (lambda: self._blank[slot], ()))
            self._typical[slot] = function(*map(self.typical, operands))
        return self._typical[slot]

    def _atom(self, slot: int) -> Size:
        return Size(self, (((slot,), 1),))

    def _new(self, value: Any, blank: Any = None) -> int:
        self._blank.append(blank)
        self.binding.values.append(value)
        return len(self._blank) - 1

    def _step(self, function: Callable[..., Any], *slots: int) -> int:
        slot = self._slots.get((function, slots))
        if slot is None:
            operands = operator.itemgetter(*slots) if slots[1:] else operator.itemgetter(slice(slots[0], slots[0] + 1))
            slot = self._slots[function, slots] = self._new(function(*operands(self.binding.values)))
            self._origins[slot] = function, slots
            self._steps.append((slot, function, operands))
            self.binding.steps_done += 1
        return slot

    def _sum(self, terms: Terms) -> int:
        total = None
        for atoms, factor in terms:
            product, *rest = atoms if atoms and factor == 1 else (*atoms, self.slot(factor))
            for slot in rest:
                product = self._step(operator.mul, product, slot)
            total = product if total is None else self._step(operator.add, total, product)
        assert total is not None
        return total


def _evaluate(terms: Terms, value_of: Callable[[int], Any]) -> Any:
    total = 0
    for atoms, product in terms:
        for atom in atoms:
            product *= value_of(atom)
        total += product
    return total


def _terms(value: Any) -> Terms | None:
    if isinstance(value, Size):
        return value.terms
    return (((), int(value)),) if isinstance(value, (int, np.integer)) else None


def _comparison(compare: Any) -> Callable[[Size, Any], bool]:
    def method(self: Size, other: Any) -> bool:
        if not isinstance(other, (Size, int, float, np.number)):
            return NotImplemented  # type: ignore[no-any-return]
        if isinstance(other, Size) and isinstance(difference := self - other, int):
            return bool(compare(difference, 0))
        return self.tape.guard(compare, self, other)

    return method


def _step(function: Any, reflected: bool = False) -> Callable[[Size, Any], Any]:
    def method(self: Size, other: Any) -> Any:
        if not isinstance(other, (Size, int, float, np.number)):
            return NotImplemented
        return self.tape.call(function, other, self) if reflected else self.tape.call(function, self, other)

    return method


class Size:
    """A polynomial over a tape's slots, in one canonical form, so that equal sizes look the same. Typed as `int`."""

    __slots__ = ("tape", "terms")

    def __init__(self, tape: Tape, terms: Terms) -> None:
        self.tape, self.terms = tape, terms

    def _collected(self, terms: Iterable[tuple[tuple[int, ...], int]]) -> Any:
        factors: dict[tuple[int, ...], int] = {}
        for atoms, factor in terms:
            factors[atoms] = factors.get(atoms, 0) + factor
        left = tuple(sorted([term for term in factors.items() if term[1]]))
        return Size(self.tape, left) if left and left[-1][0] else factors.get((), 0)

    def __add__(self, other: Any) -> Any:
        terms = _terms(other)
        return _step(operator.add)(self, other) if terms is None else self._collected(self.terms + terms)

    def __mul__(self, other: Any) -> Any:
        if type(other) is int:
            return other and Size(self.tape, tuple([(atoms, factor * other) for atoms, factor in self.terms]))
        terms = _terms(other)
        if terms is None:
            return _step(operator.mul)(self, other)
        return self._collected([(tuple(sorted(a + b)), f * g) for a, f in self.terms for b, g in terms])

    def __floordiv__(self, other: Any) -> Any:
        (divisors, step), *more = _terms(other) or (((), 0),)
        if more or step <= 0:
            return _step(operator.floordiv)(self, other)
        whole, rest = [], []  # the terms that divide exactly come out, so only the rest needs a step
        for atoms, factor in self.terms:
            if not (atoms or divisors):
                whole.append((atoms, factor // step))
                rest.append((atoms, factor % step))
            elif factor % step == 0 and all(atoms.count(each) >= divisors.count(each) for each in divisors):
                others = list(atoms)
                for each in divisors:
                    others.remove(each)
                whole.append((tuple(others), factor // step))
            else:
                rest.append((atoms, factor))
        remainder = self._collected(rest)
        if isinstance(remainder, int) and not (remainder and divisors):
            return self._collected(whole)
        return self._collected(whole) + self.tape.call(operator.floordiv, remainder, other)

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __pow__(self, exponent: int) -> Any:
        return math.prod([self] * exponent)

    __radd__, __rmul__ = __add__, __mul__
    __rfloordiv__, __rmod__ = _step(operator.floordiv, True), _step(operator.mod, True)
    __truediv__, __rtruediv__ = _step(operator.truediv), _step(operator.truediv, True)
    __lt__, __le__, __gt__, __ge__ = map(_comparison, (operator.lt, operator.le, operator.gt, operator.ge))
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)  # type: ignore[assignment]

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> Any:
        value = self.tape.binding(self)
        self.tape.guard(operator.eq, self, value)
        return value

    def __float__(self) -> float:
        return float(self.__index__())

    def __hash__(self) -> int:
        return hash(self.__index__())

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self.__index__(), dtype)

    def __repr__(self) -> str:
        """Its present value, so that a message reads the same as with a fixed size."""
        return repr(self.tape.binding(self))

    def __format__(self, spec: str) -> str:
        return format(self.tape.binding(self), spec)


def deferred(function: _Function) -> _Function:
    """For a function from numbers to a number or a tuple of them: with open sizes, run it anew for each input size."""

    @wraps(function)
    def call(*arguments: Any) -> Any:
        for argument in arguments:
            if isinstance(argument, Size):
                return argument.tape.call(function, *arguments)
        return function(*arguments)

    return call  # type: ignore[return-value]


def least(a: int, b: int) -> int:
    gap = a - b
    return b + min(gap, 0) if not isinstance(gap, Size) else gap.tape.call(min, a, b)


def most(a: int, b: int) -> int:
    return a + b - least(a, b)


def is_open(size: object) -> bool:
    return isinstance(size, Size)


def key(value: Any) -> Any:
    """A size, or a sequence that holds some, in a form that hashes and compares with no guard."""
    if isinstance(value, (tuple, list)):
        return tuple([item if type(item) is int else key(item) for item in value])
    return frozenset(value.terms) if isinstance(value, Size) else value


def always_equal(a: Any, b: Any) -> bool:
    """Whether two sizes, or tuples of them, are equal for every input. Ask this where "no" only loses a shortcut."""
    return bool(key(a) == key(b))


def present(size: int) -> int:
    """Its value for the input at hand, with no guard. No result may depend on it."""
    return size.tape.binding(size) if isinstance(size, Size) else size


def typical(size: int) -> int:
    """Its value for a typical one of the inputs that the plan serves. Cost models ask this."""
    return _evaluate(size.terms, size.tape.typical) if isinstance(size, Size) else size


def rank(size: int) -> int:
    """Its value for a large input, by which strides and extents sort the same for every input."""
    return _evaluate(size.terms, lambda atom: LARGE) if isinstance(size, Size) else size


def ceil_div(total: int, size: int) -> int:
    return (total + size - 1) // size


def round_up(total: int, size: int) -> int:
    return ceil_div(total, size) * size
