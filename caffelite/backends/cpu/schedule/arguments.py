"""Lays out the arguments of a program's calls as one array of 64-bit words, which is all that changes with the size."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from caffelite.backends.cpu.compiler.jit import Address
from caffelite.backends.cpu.schedule.calls import Call, Table, value_bytes
from caffelite.ir.sizes import Binding, Tape, is_open, key
from caffelite.ir.tensor import Buffer, Tensor


class Arguments:
    """Its life has three stages: `add` the calls, `close`, and then `link` and `resize` as often as needed."""

    def __init__(self) -> None:
        self.values: list[int] = []  # of the words, without the addresses
        self.buffers: list[tuple[int, Buffer]] = []  # the words that point into each
        self.tables: dict[Any, tuple[Tensor, Call]] = {}  # with the call that fills each
        self._kernels: list[tuple[int, Address]] = []  # the words that point to each
        self._inner: list[int] = []  # the words that point to other words

    def add(self, fields: Sequence[Any]) -> int:
        """Append the fields, and return the position of the first."""
        start, lists = len(self.values), self._flatten(fields)
        for position, inner in lists:
            self.values[position] = 8 * (inner.start if isinstance(inner, slice) else self.add(inner))
            self._inner.append(position)
        return start

    def _flatten(self, fields: Sequence[Any]) -> list[tuple[int, Any]]:
        """A slice stands for the address of the word at its start."""
        values, lists = self.values, []
        for field in fields:
            if isinstance(field, Table):
                field = self._table(field)
            if isinstance(field, Tensor):
                self.buffers.append((len(values), field.buffer))
                values.append(value_bytes(field) * field.offset)
            elif isinstance(field, Address):
                self._kernels.append((len(values), field))
                values.append(0)
            elif isinstance(field, tuple):
                lists += self._flatten(field)
            elif isinstance(field, (list, slice)):
                lists.append((len(values), field))
                values.append(0)
            else:
                values.append(field)
        return lists

    def _table(self, table: Table) -> Tensor:
        content = key((table.function, table.arguments))
        if content not in self.tables:
            tensor = Tensor.empty([table.size], dtype=np.int64)
            self.tables[content] = tensor, Call(table.function, (tensor, *table.arguments), 1)
        return self.tables[content][0]

    def close(self, tape: Tape, arena_offsets: Mapping[Buffer, int]) -> None:
        for position, buffer in self.buffers:
            self.values[position] += arena_offsets.get(buffer, 0)
        slots = {position: tape.slot(value) for position, value in enumerate(self.values) if is_open(value)}
        self._slots = sorted(set(slots.values()))
        self._open, self._choice = np.array(list(slots), np.intp), np.searchsorted(self._slots, list(slots.values()))
        self._fixed = np.array([0 if is_open(value) else value for value in self.values], np.int64)
        self.words = np.empty_like(self._fixed)
        self.address = self.words.ctypes.data
        self._fixed[self._inner] += self.address
        self._name = object()  # of our note in each binding
        del self.values, self._inner

    def link(self, address_of: Callable[[Buffer], int]) -> None:
        for position, kernel in self._kernels:
            self._fixed[position] = int(kernel)
        self._kernels.clear()
        self.words[:] = self._fixed
        self.words[[position for position, _ in self.buffers]] += np.array(
            [address_of(buffer) for _, buffer in self.buffers], np.int64
        )
        self._addresses = self.words[self._open]

    def resize(self, binding: Binding) -> None:
        if self._slots:
            sizes = binding.notes.get(self._name)
            if sizes is None:
                sizes = binding.notes[self._name] = np.array([binding.values[slot] for slot in self._slots], np.int64)
            self.words[self._open] = self._addresses + sizes[self._choice]
