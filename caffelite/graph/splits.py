"""Inserts a Split layer, under Caffe's names, wherever a value has several users, so that their gradients add up."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from caffelite.errors import CaffeError, suggestion
from caffelite.proto.caffe_pb2 import LayerParameter


class Entry(NamedTuple):
    message: LayerParameter
    place: str  # file, line and name, for errors


def _unknown_bottom(entry: Entry, name: str, known: list[str]) -> CaffeError:
    remedy = suggestion(name, known) or (
        f' Add an Input layer with top: "{name}", or pass inputs={{"{name}": shape}} to Net'
        f" (--input {name}=N,C,H,W on the command line)."
    )
    error = CaffeError(f'{entry.place} reads "{name}", which no earlier layer writes.{remedy}')
    error.place = entry.place
    return error


def with_splits(entries: list[Entry]) -> list[Entry]:
    """Renames the bottoms of the given messages. A loss weight counts as a user, and moves to the split's first top."""
    writer: dict[str, tuple[int, int]] = {}
    readers: dict[tuple[int, int], list[tuple[LayerParameter, int]]] = defaultdict(list)
    for index, entry in enumerate(entries):
        for slot, name in enumerate(entry.message.bottom):
            if name not in writer:
                raise _unknown_bottom(entry, name, list(writer))
            readers[writer[name]].append((entry.message, slot))
        writer.update({name: (index, slot) for slot, name in enumerate(entry.message.top)})

    result = []
    for index, entry in enumerate(entries):
        result.append(entry)
        layer = entry.message
        for slot, top in enumerate(layer.top):
            weight = layer.loss_weight[slot] if slot < len(layer.loss_weight) else 0
            users = bool(weight) + len(readers[index, slot])
            if users < 2:
                continue
            name = f"{top}_{layer.name}_{slot}_split"
            split = LayerParameter(name=name, type="Split", bottom=[top], top=[f"{name}_{i}" for i in range(users)])
            if weight:
                split.loss_weight[:], layer.loss_weight[slot] = [weight] + [0] * (users - 1), 0
            for (reader, bottom), branch in zip(readers[index, slot], split.top[bool(weight) :]):
                reader.bottom[bottom] = branch
            result.append(Entry(split, entry.place))
    return result
